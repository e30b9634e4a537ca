"""Every causal and image-text type of model in transformers is calibrated, or refused for a stated reason.

A scale that is folded wrongly must stand out, so the weights get 8 bits, and scales are folded wherever the
probe allows it. `pytest -s` shows the counts.
"""

import shutil
from collections import defaultdict

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("garfish.torch")

from model_trials import Trial, error_of, logits_of  # noqa: E402
from test_every_model import TYPES  # noqa: E402

import garfish.torch  # noqa: E402
from garfish.torch import calibration  # noqa: E402
from garfish.torch.calibration import _folding  # noqa: E402

# PhiMoE gives its second expert the full weight of its first. So a near tie that rounding decides otherwise
# changes a token by a quarter, and through attention all later ones. Here every token goes to both experts.
CHANGES = {"phimoe": {"num_local_experts": 2, "router_jitter_noise": 0.0}}


@pytest.fixture(scope="module")
def outcomes():
    return defaultdict(list)


@pytest.fixture
def text_file(monkeypatch, tmp_path):
    """These models have no tokenizers, so random tokens stand for any text."""
    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr(calibration, "tokenizer_in", lambda _: None)
    monkeypatch.setattr(
        calibration, "samples_of", lambda *_: torch.randint(5, 200, (16, 32), generator=generator)
    )
    monkeypatch.setattr(_folding, "_WITH_STEPS_TO_SPARE", ())
    monkeypatch.setattr(
        _folding, "_best_scales", lambda *given: 0.6 + torch.rand(len(given[-1].weight), generator=generator)
    )
    (tmp_path / "text.txt").write_text("Any text.")
    yield tmp_path / "text.txt"
    shutil.rmtree(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("auto_class", "model_type"), TYPES, ids=[f"{c.__name__}-{t}" for c, t in TYPES])
def test_the_result_is_the_dense_model(tmp_path, text_file, outcomes, auto_class, model_type):
    try:
        trial = Trial.of(auto_class, model_type, tmp_path, **CHANGES.get(model_type, {}))
    except Exception as error:
        pytest.skip(f"cannot build and run it dense: {error!r:.100}")

    # On their 4-bit grid the weights would lose nothing without data, which would be no yardstick.
    dense, generator = auto_class.from_pretrained(tmp_path / "dense", dtype=torch.float32), torch.Generator()
    for matrix in (each for each in dense.parameters() if each.ndim > 1):
        matrix.data = matrix * (0.5 + torch.rand(matrix.shape, generator=generator))
    dense.save_pretrained(tmp_path / "dense")
    expected = logits_of(dense)

    def error_with(calibrate):
        report = garfish.torch.quantize_model(
            tmp_path / "dense",
            trial.output,
            "w8a16",
            calibrate=calibrate,
            device="cpu",
            force=True,
            progress=False,
        )
        model = garfish.torch.from_pretrained(
            trial.output, model_class=auto_class, device="cpu", dtype=trial.dtype
        )
        return error_of(logits_of(model), expected), report

    try:
        error, report = error_with(text_file)
    except ValueError as refusal:
        if "takes no text" not in str(refusal):
            raise
        outcomes["takes no text"].append(model_type)
        return
    # A few of these models magnify even the error of 8 bits.
    assert error < 0.03 or error < 3 * error_with(False)[0]
    is_whole = not any("no text reaches" in layer.note for layer in report.layers)
    outcomes["calibrated" if is_whole else "calibrated in part"].append(model_type)


def test_nearly_all_types_are_calibrated(outcomes):
    if (tried := sum(map(len, outcomes.values()))) < 0.85 * len(TYPES):
        pytest.skip("not every type has been through the test above")
    for outcome, types in outcomes.items():
        print(f"\n{outcome}: {len(types)} of {tried}", *(() if outcome == "calibrated" else types))
    assert len(outcomes["calibrated"]) > 0.8 * tried
