"""The core's experts and their router, on NumPy arrays."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sample_experts import EXPERTS, HIDDEN, INTERMEDIATE, TOP_K, assert_mixed, random_call, random_experts
from samples import SCHEMES, gaussian

import garfish


@pytest.fixture(scope="module")
def experts():
    return random_experts()


@pytest.fixture(scope="module")
def layer(experts):
    return garfish.Experts(experts, "f16", "cpu")


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
def test_mixes_and_unpacks(scheme):
    experts, call = random_experts(scheme), random_call(2, 7)
    layer = garfish.Experts(experts, "f16", "cpu")
    assert_mixed(layer(*call), experts, *call)
    unpacked = garfish.ExpertWeights(layer.spec.mixture, layer.expert)
    np.testing.assert_array_equal(garfish.Experts(unpacked, "f16", "cpu")(*call), layer(*call))


@pytest.mark.parametrize(
    "settings",
    [{"gate": None, "activation": "relu2"}, {"weights_on_input": True}, {"first_expert": 2}],
    ids=str,
)
def test_every_setting_means_what_it_says(settings):
    experts, call = random_experts(**settings), random_call(9)
    assert_mixed(garfish.Experts(experts, "f16", "cpu")(*call), experts, *call)


def test_takes_any_routing_and_writes_in_place(layer):
    x, ids, weights = random_call(9)
    expected = np.asarray(layer(x, ids, weights))
    workspace = np.empty(layer.workspace_size(9), "u1")
    assert layer(x, np.asfortranarray(ids, "i4"), weights.astype("f2"), out=x, workspace=workspace) is x
    np.testing.assert_array_equal(x, expected)
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, HIDDEN)


def test_adds_a_residual_and_normalizes(experts, layer):
    call, residual, normed = random_call(9), gaussian(9, HIDDEN), np.empty((9, HIDDEN), "f2")
    norm = garfish.RmsNorm(gaussian(HIDDEN))
    y = np.asarray(layer(*call, residual=residual, next_norm=norm, normed=normed))
    assert_mixed(y.astype("f8") - residual, experts, *call)
    np.testing.assert_array_equal(normed, garfish.rms_norm(y, norm))
    wide = layer(*call, out_dtype="f32")
    assert wide.dtype == "f32"
    assert_mixed(wide, experts, *call)


def test_runs_over_a_buffer_that_is_packed_one_expert_at_a_time(experts, layer):
    up, down = (garfish.LayerSpec.of(each, "f16") for each in (experts.expert(0).up, experts.expert(0).down))
    spec, call = garfish.ExpertsSpec(experts.mixture, up, down), random_call(9)
    assert {
        layer.spec,
        garfish.ExpertsSpec.of(experts, "f16"),
        garfish.ExpertsSpec.from_text(spec.to_text()),
    } == {spec}
    assert (spec.hidden_size, spec.intermediate_size, spec.dtype) == (HIDDEN, INTERMEDIATE, "f16")
    assert spec.packed_size == EXPERTS * spec.expert_size
    packed = np.empty(spec.packed_size, "u1")
    over = garfish.Experts.of_spec(spec, "cpu").with_buffer(packed)
    for index in reversed(range(EXPERTS)):
        garfish.pack_expert(experts.expert(index), spec, index, packed)
    np.testing.assert_array_equal(over(*call), layer(*call))


def test_a_readers_exception_comes_through(experts):
    def read(index):
        return experts.expert(index) if index < 3 else {}[index]

    with pytest.raises(KeyError, match="3"):
        garfish.Experts(garfish.ExpertWeights(experts.mixture, read), "f16", "cpu")
    with pytest.raises(TypeError, match=r"expert 0 must be a garfish\.Expert, which this int is not"):
        garfish.Experts(garfish.ExpertWeights(experts.mixture, abs), "f16", "cpu")


def test_errors(experts, layer):
    (x, ids, weights), spec = random_call(9), layer.spec
    packed, other = np.empty(spec.packed_size, "u1"), random_experts("w8a16").expert(0)
    attempts = {
        r"ids.*\[9, 2\]": lambda: layer(x, ids[:, :1], weights),
        "ids.*int32 or int64": lambda: layer(x, weights, weights),
        r"x is \[9, 64\]": lambda: layer(x[:, :64], ids, weights),
        "no expert 5 among 5": lambda: experts.expert(EXPERTS),
        "there are 1 experts but the mixture has 5": lambda: garfish.ExpertWeights(spec.mixture, [other]),
        "w8a16": lambda: garfish.pack_expert(other, spec, 0, packed),
        "has 64 bytes": lambda: layer.with_buffer(packed[:64]),
        "axis is 'inputs' but must be one of experts, intermediate": lambda: experts.shard("inputs", 0, 2),
        "not packed by Garfish": lambda: garfish.ExpertsSpec.from_text(spec.up.to_text()),
        "no tactic 'fastest'": lambda: layer.with_tactic("fastest"),
        "top_k is 0": lambda: garfish.choose_experts(x, 0),
        "scoring is 'tanh'": lambda: garfish.choose_experts(x, 2, scoring="tanh"),
        r"ids is \[9, 2\] of int64": lambda: garfish.choose_experts(x, 2, ids=ids),
    }
    for message, attempt in attempts.items():
        with pytest.raises(ValueError, match=message):
            attempt()


def test_mixtures_are_values():
    mixture = garfish.Mixture(4, 2, activation="relu2", weights_on_input=True, first_expert=4, all_experts=8)
    assert {pickle.loads(pickle.dumps(mixture)), eval(repr(mixture), vars(garfish))} == {mixture}
    assert mixture != garfish.Mixture(4, 2)


def test_every_tactic_is_verified_against_the_given_weights(experts, layer):
    up = experts.expert(0).up
    for each, weights, others in (
        (layer, experts, random_experts(seed=1)),
        (garfish.Linear(up, "f16"), up, experts.expert(1).up),
    ):
        assert each.tactic(3) in each.tactics(3)
        for name in each.tactics(3):
            held = each.with_tactic(name)
            assert held.tactic(300) == name
            assert garfish.verify(held, weights, 3).passed
        assert not garfish.verify(each, others, 3).passed


def test_tuning_reaches_later_layers(experts, tmp_path):
    def make():
        return garfish.Experts(experts, "f16", "cpu", cache=tmp_path / "cache.json")

    (tuned,) = garfish.tune(make(), max_tokens=1, budget_seconds=60).ranges
    assert (tmp_path / "cache.json").exists()
    assert make().tactic(1) == tuned.tactic


def test_a_row_may_be_kept_from_depending_on_its_batch(experts):
    layer, call = garfish.Experts(experts, "f16", "cpu", batch_invariant=True), random_call(70)
    np.testing.assert_array_equal(layer(*(each[41] for each in call)), np.asarray(layer(*call))[41])


@pytest.mark.parametrize("axis", ["experts", "intermediate"])
def test_ranks_sum_their_shards(experts, axis):
    call, residual = random_call(9), gaussian(9, HIDDEN)

    def body(group):
        layer = garfish.Experts(experts.shard(axis, group.rank, group.ranks), "f16", "cpu")
        return np.asarray(
            garfish.Communicator(group, "cpu", 9, HIDDEN).forward(layer, *call, residual=residual)
        )

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(body, garfish.Group.of_threads(2))
    np.testing.assert_array_equal(first, second)
    assert_mixed(first.astype("f8") - residual, experts, *call)


def test_chooses_experts():
    logits, bias = gaussian(2, 3, 40).astype("f4"), gaussian(40)
    ids, weights = garfish.choose_experts(logits, TOP_K)
    scores = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    np.testing.assert_array_equal(ids, np.argsort(-scores, kind="stable")[..., :TOP_K])
    np.testing.assert_allclose(weights, np.take_along_axis(scores, np.asarray(ids), -1), rtol=1e-5)

    ids, weights = np.empty((2, 3, 4), "i4"), np.empty((2, 3, 4), "f4")
    options = {"scoring": "sigmoid", "renormalize": True, "scale": 2.5, "choice_bias": bias}
    assert garfish.choose_experts(logits, 4, **options, ids=ids, weights=weights)[1] is weights
    scores = 1 / (1 + np.exp(-logits))
    np.testing.assert_array_equal(ids, np.argsort(-scores - bias, kind="stable")[..., :4])
    chosen = np.take_along_axis(scores, ids, -1)
    np.testing.assert_allclose(weights, 2.5 * chosen / chosen.sum(-1, keepdims=True), rtol=1e-5)
