"""Small layers of experts, routings for them, and the check of their results, for NumPy arrays."""

import numpy as np
from samples import as_floats

import garfish

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 5, 2, 128, 256
GPT_OSS = garfish.Gate(limit=1.5, slope=1.702, up_offset=1)


def random_experts(scheme="w4a16", gate=GPT_OSS, seed=0, experts=EXPERTS, **mixture):
    random = np.random.default_rng(seed)

    def layer(outputs, inputs):
        dense = random.normal(0, 2 / inputs**0.5, (outputs, inputs)).astype("f2")
        bias = random.normal(0, 0.5, outputs).astype("f2")
        return garfish.quantize(dense, scheme, bias=bias, input_scale=random.uniform(0.02, 0.04))

    ups = (layer(INTERMEDIATE * (2 if gate else 1), HIDDEN).with_gate(gate) for _ in range(experts))
    return garfish.ExpertWeights(
        garfish.Mixture(experts, TOP_K, **mixture),
        [garfish.Expert(up, layer(HIDDEN, INTERMEDIATE)) for up in ups],
    )


def random_call(*rows, seed=0):
    """x, ids and weights, whose values every 16-bit type holds. Some of the ids are of no expert."""
    random = np.random.default_rng([seed, *rows])
    x = (random.integers(-64, 64, (*rows, HIDDEN)) / 64).astype("f2")
    weights = (random.integers(1, 96, (*rows, TOP_K)) / 64).astype("f4")
    return x, random.integers(-1, EXPERTS + 1, (*rows, TOP_K)), weights


def _multiply(x, weights):
    weights = weights.to("cpu")
    return x @ np.asarray(weights.dequantize(), "f8").T + as_floats(weights.bias)


def _activate(outputs, gate):
    """SiLU's gates, or else squared ReLU."""
    if gate is None:
        return np.maximum(outputs, 0) ** 2
    g, u = np.split(outputs, 2, -1)
    g = np.minimum(g, gate.limit)
    return g / (1 + np.exp(-gate.slope * g)) * (np.clip(u, -gate.limit, gate.limit) + gate.up_offset)


def assert_mixed(y, experts, x, ids, weights, unit=2.0**-11):
    """y is the weighted sum of the experts, to within the roundings of two products to `unit`."""
    x, ids, weights = np.asarray(x, "f8"), np.asarray(ids), np.asarray(weights, "f8")
    mixture, exact = experts.mixture, np.zeros_like(x)
    for index in range(mixture.experts):
        expert = experts.expert(index)
        for route in range(mixture.top_k):
            weight = weights[..., route, None]
            before, after = (weight, 1) if mixture.weights_on_input else (1, weight)
            inner = _activate(_multiply(x * before, expert.up), expert.up.gate)
            exact += (
                (ids[..., route, None] == mixture.first_expert + index)
                * after
                * _multiply(inner, expert.down)
            )
    assert np.shape(y) == exact.shape
    assert np.linalg.norm(np.asarray(y, "f8") - exact) <= 6 * unit * np.linalg.norm(exact)
