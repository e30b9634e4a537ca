"""Mixtures of experts as their producers store them, and what they compute, without any of Garfish's code."""

import json
import math
from dataclasses import dataclass, field, replace

import numpy as np
from stored_layers import E2M1, Stored, Typed, compressed_tensors, e4m3, group, nibbles, save, spread, words

USUAL_NAMES = ("gate_proj", "up_proj", "down_proj")
NUMBERED_NAMES = ("w1", "w3", "w2")
MODULE = "model.layers.0.mlp.experts"
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
INT4 = {"num_bits": 4, "group_size": 32, "symmetric": False}
PACKED = compressed_tensors("pack-quantized", group(INT4))


def sigmoid(values, slope=1.0):
    return (1 + np.tanh(slope * values / 2)) / 2


def swiglu(g, u):
    return g * sigmoid(g) * u


def geglu_tanh(g, u):
    return g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2 * u


def relu2(_, u):
    return np.maximum(u, 0) ** 2


def clamped(limit, slope=1.0, offset=0):
    def formula(g, u):
        g = np.minimum(g, limit)
        return g * sigmoid(g, slope) * (np.clip(u, -limit, limit) + offset)

    return formula


GPT_OSS = {"model_type": "gpt_oss", "hidden_act": "silu", "formula": clamped(7, 1.702, 1)}


# Each of these makes a matrix whose weights are about 1/8.


def dense(random, shape):
    values = random.normal(0, 1 / 8, shape).astype(np.float16)
    return Stored({"weight": values}, values.astype(np.float64))


def fp8(random, shape, block=None, name="weight_scale"):
    """With one scale for the tensor, unless there is a block."""
    codes = (random.integers(40, 64, shape) | random.integers(0, 2, shape) << 7).astype(np.uint8)
    grid = (-(-shape[0] // block[0]), -(-shape[1] // block[1])) if block else ()
    scales = np.array(random.uniform(1 / 16, 1 / 4, grid), np.float32)
    weights = e4m3(codes) * spread(scales, block or shape, shape)
    return Stored({"weight": Typed("F8_E4M3", codes), name: scales}, weights)


def nvfp4(random, shape, global_scale=1 / 16):
    """As ModelOpt has it."""
    codes = random.integers(0, 16, shape)
    scales = random.integers(44, 60, (shape[0], shape[1] // 16)).astype(np.uint8)
    parts = {
        "weight": nibbles(codes),
        "weight_scale": Typed("F8_E4M3", scales),
        "weight_scale_2": np.array(global_scale, np.float32),
    }
    return Stored(parts, E2M1[codes] * spread(e4m3(scales), (1, 16), shape) * global_scale)


def mxfp4(random, shape):
    codes = random.integers(0, 16, shape)
    scales = random.integers(121, 124, (shape[0], shape[1] // 32)).astype(np.uint8)
    parts = {"blocks": nibbles(codes).reshape(shape[0], -1, 16), "scales": scales}
    return Stored(parts, E2M1[codes] * spread(2.0 ** (scales - 127.0), (1, 32), shape))


def random_integers(random, shape, bits, group_of, symmetric):
    grid = (shape[0], group_of.max() + 1)
    codes = random.integers(0, 2**bits, shape)
    zeros = np.full(grid, 2 ** (bits - 1)) if symmetric else random.integers(1, 2**bits, grid)
    scales = (random.uniform(0.25, 0.5, grid) / 2**bits).astype(np.float16)
    return codes, zeros, scales, (codes - zeros[:, group_of]) * scales[:, group_of].astype(np.float64)


def gptq(random, shape, bits=4, symmetric=True, group_of=None):
    """Version 2, in groups of 32 unless `group_of` says otherwise."""
    group_of = np.arange(shape[1]) // 32 if group_of is None else group_of
    codes, zeros, scales, weights = random_integers(random, shape, bits, group_of, symmetric)
    parts = {
        "qweight": words(codes, bits).T,
        "qzeros": words(zeros.T, bits),
        "g_idx": group_of.astype(np.uint32),
    }
    return Stored({name: part.view(np.int32) for name, part in parts.items()} | {"scales": scales.T}, weights)


def awq(random, shape):
    codes, zeros, scales, weights = random_integers(random, shape, 4, np.arange(shape[1]) // 32, False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    parts = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
    return Stored({name: part.view(np.int32) for name, part in parts.items()} | {"scales": scales.T}, weights)


def ct_integers(random, shape, bits=4):
    """With zero points, in groups of 32."""
    codes, zeros, scales, weights = random_integers(random, shape, bits, np.arange(shape[1]) // 32, False)
    parts = {
        "weight_packed": words(codes, bits).view(np.int32),
        "weight_zero_point": words(zeros.T, bits).T.view(np.int32),
        "weight_scale": scales,
        "weight_shape": np.array(shape),
    }
    return Stored(parts, weights)


def combined(combine, parts):
    """Applies a function to the arrays of these parts, which keep their type."""
    if isinstance(parts[0], Typed):
        return Typed(parts[0].type, combine([part.values for part in parts]))
    return combine(parts)


def in_halves(pair):
    return np.concatenate([np.atleast_1d(half) for half in pair])


def alternating(pair):
    return np.stack(pair, 1).reshape(-1, *pair[0].shape[1:])


def transposed_stack(shares):
    return np.stack([share.T for share in shares])


@dataclass
class Mixture:
    """One module of experts. Each expert is a list of its gate, which may be None, up and down."""

    experts: list
    config: dict = field(default_factory=dict)
    formula: object = swiglu
    weights_on_input: bool = False
    module: str = MODULE

    @staticmethod
    def of(make, count=3, hidden=64, width=96, gated=True, bias=False):
        random = np.random.default_rng(count)

        def matrix(*shape):
            made = make(random, shape)
            return made.changed(bias=random.normal(0, 1, shape[0]).astype(np.float16)) if bias else made

        experts = [
            [matrix(width, hidden) if gated else None, matrix(width, hidden), matrix(hidden, width)]
            for _ in range(count)
        ]
        config = {
            "model_type": "qwen3_moe",
            "hidden_size": hidden,
            "num_experts": count,
            "num_experts_per_tok": 2,
        }
        return Mixture(experts, config)

    def with_config(self, formula=None, **settings):
        return replace(self, config=self.config | settings, formula=formula or self.formula)

    def per_expert(self, names=USUAL_NAMES):
        return {
            f"{self.module}.{index}.{name}.{part}": values
            for index, expert in enumerate(self.experts)
            for name, matrix in zip(names, expert, strict=True)
            for part, values in (matrix.parts if matrix else {}).items()
        }

    def stacked(self, suffixes, join=in_halves, stack=np.stack, names=("gate_up_proj", "down_proj")):
        """`suffixes` has what follows a stack's name for each part. Those that it lacks are left out."""
        tensors = {}
        for part, suffix in suffixes.items():
            ups = [
                combined(join, [gate.parts[part], up.parts[part]]) if gate else up.parts[part]
                for gate, up, _ in self.experts
            ]
            tensors[f"{self.module}.{names[0]}{suffix}"] = combined(stack, ups)
            tensors[f"{self.module}.{names[1]}{suffix}"] = combined(
                stack, [down.parts[part] for *_, down in self.experts]
            )
        return tensors

    def write(self, folder, tensors=None):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        save(self.per_expert() if tensors is None else tensors, folder / "model.safetensors")
        return folder

    def inputs(self):
        """Every expert gets tokens, and some of those are large enough to meet any clamp."""
        count, hidden = len(self.experts), self.experts[0][1].weights.shape[1]
        random = np.random.default_rng(0)
        x = random.normal(0, 1, (2 * count, hidden)) * np.resize([1, 6], 2 * count)[:, None]
        ids = np.arange(2 * count)[:, None] // 2 + [1, 0]
        weights = random.uniform(0.25, 1.5, ids.shape).astype(np.float32)
        return x.astype(np.float16), (ids % count).astype(np.int32), weights

    def outputs(self, x, ids, weights):
        def linear(matrix, values):
            if matrix is None:
                return None
            return matrix.weights @ (values * matrix.parts.get("pre_quant_scale", 1)) + matrix.parts.get(
                "bias", 0
            )

        y = np.zeros(x.shape)
        for (token, choice), index in np.ndenumerate(ids):
            if 0 <= index < len(self.experts):
                gate, up, down = self.experts[index]
                before, after = (
                    (weights[token, choice], 1) if self.weights_on_input else (1, weights[token, choice])
                )
                row = x[token].astype(np.float64) * before
                y[token] += after * linear(down, self.formula(linear(gate, row), linear(up, row)))
        return y


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **settings}


def quantized(matrix, settings, **sizes):
    return Mixture.of(matrix, **sizes).with_config(quantization_config=settings)


def assert_outputs(y, exact):
    """Within one rounding to f16 each of the input, the two products' weights, their link and the result."""
    assert y.shape == exact.shape
    assert np.linalg.norm(y - exact) <= 5 * 2.0**-11 * np.linalg.norm(exact)
