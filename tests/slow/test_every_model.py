"""Every causal and image-text type of model in transformers is quantized with no options, and loaded again.

`pytest -s` shows the counts, and the types that cannot be built small.
"""

import shutil
from collections import defaultdict
from contextlib import suppress

import pytest

pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")
pytest.importorskip("garfish.torch")

from model_trials import CAUSAL, IMAGE_TEXT, RefusedError, Trial
from transformers.models.auto import modeling_auto

TYPES = [
    *((CAUSAL, name) for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    *((IMAGE_TEXT, name) for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
]
NOT_BUILT, MATCHES, REFUSED = "not built", "matches", "is refused by name"


@pytest.fixture(scope="module")
def outcomes():
    """The types by what transformers' own loader does with them."""
    return defaultdict(list)


def outcome_in_transformers(trial):
    try:
        trial.check_transformers()
    except RefusedError as error:
        if "transformers cannot load" not in str(error):
            raise
        return REFUSED
    return MATCHES


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("auto_class", "model_type"), TYPES, ids=[f"{c.__name__}-{t}" for c, t in TYPES])
def test_garfish_matches_and_transformers_is_never_wrong(
    garfish, tmp_path, request, outcomes, auto_class, model_type
):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    try:
        trial = Trial.of(auto_class, model_type, tmp_path)
    except Exception as error:
        outcomes[NOT_BUILT].append(model_type)
        pytest.skip(f"cannot build and run it dense: {error!r:.100}")
    trial.quantize(garfish)
    trial.check_garfish()
    outcomes[outcome_in_transformers(trial)].append(model_type)
    # With rounded activations, it is mostly left to find the layers by their names.
    trial.quantize(garfish, "--scheme", "w4a8")
    with suppress(RefusedError):
        trial.load_in_transformers()


def test_most_types_were_tried_and_load_in_transformers(outcomes):
    if sum(map(len, outcomes.values())) < len(TYPES):
        pytest.skip("not every type has been through the test above")
    for outcome, types in outcomes.items():
        print(f"\n{outcome}: {len(types)} of {len(TYPES)}", *(() if outcome == MATCHES else types))
    built = len(TYPES) - len(outcomes[NOT_BUILT])
    assert built > 0.85 * len(TYPES)
    assert len(outcomes[MATCHES]) >= 0.9 * built
