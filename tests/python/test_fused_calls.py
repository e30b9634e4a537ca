"""The options of a call, in the core and in PyTorch, against PyTorch's own functions."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn import functional

import garfish
import garfish.torch
from garfish import Gate
from garfish.torch import RmsNorm

INPUTS, OUTPUTS = 256, 48


def random(*shape, seed=0, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).half().to(device)


def weights_of(seed):
    return garfish.quantize(random(OUTPUTS, INPUTS, seed=seed) / 16, "w4a16")


def product(x, weights):
    return x.double().cpu() @ torch.from_dlpack(weights.dequantize()).double().T


def norm_of(x, weight, epsilon, offset=0):
    return functional.rms_norm(x.double().cpu(), x.shape[-1:], weight.double().cpu() + offset, epsilon)


def assert_near(y, exact):
    assert (torch.from_dlpack(y).double().cpu() - exact).norm() <= 2**-9 * exact.norm()


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", functional.silu),
        ("gelu", functional.gelu),
        ("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
        ("relu", functional.relu),
        ("relu2", lambda x: x.relu().square()),
    ],
)
def test_gates_and_activations(device, name, function):
    x, gate, up = random(2, 3, INPUTS, device=device), weights_of(1), weights_of(2)
    assert_near(garfish.Linear(gate, "f16", device)(x, activation=name), function(product(x, gate)))
    layer = garfish.Linear(garfish.gated(gate, up, Gate(name)), "f16", device)
    assert_near(layer(x), function(product(x, gate)) * product(x, up))
    assert_near(layer(x, ungated=True), torch.cat([product(x, gate), product(x, up)], -1))


def test_a_whole_step_of_a_block_in_numpy():
    x, h, weight = (
        random(*shape, seed=seed).numpy() for seed, shape in enumerate([(5, INPUTS), (5, INPUTS), (INPUTS,)])
    )
    y, next_weight = random(5, OUTPUTS, seed=4).numpy(), random(OUTPUTS, seed=5).numpy()
    weights, total, before, normed = weights_of(1), x + h, y.copy(), np.empty_like(y)
    norm, next_norm = garfish.RmsNorm(weight, 1e-5, weight_offset=1), garfish.RmsNorm(next_weight)
    garfish.Linear(weights, "f16")(
        x, out=y, norm=norm, input_residual=h, input_sum=h, residual=y, next_norm=next_norm, normed=normed
    )
    assert np.array_equal(h, total)
    exact = product(norm_of(torch.tensor(total), torch.tensor(weight), 1e-5, 1), weights) + torch.tensor(
        before
    )
    assert_near(y, exact)
    assert np.array_equal(normed, np.from_dlpack(garfish.rms_norm(y, next_norm)))
    assert_near(normed, norm_of(exact, torch.tensor(next_weight), 1e-6))


def test_ranks_add_a_residual_once():
    weights, x, h = weights_of(1), random(3, INPUTS), random(3, OUTPUTS, seed=2)

    def run(group):
        layer = garfish.Linear(weights.shard("inputs", group.rank, 2), "f16")
        return garfish.Communicator(group, "cpu", 3, OUTPUTS).forward(
            layer, x.chunk(2, 1)[group.rank], residual=h
        )

    with ThreadPoolExecutor(2) as threads:
        for y in threads.map(run, garfish.Group.of_threads(2)):
            assert_near(y, product(x, weights) + h)


def test_a_gate_is_a_value_that_specs_and_weights_carry():
    gate = Gate(limit=7, slope=1.702, up_offset=1)
    assert pickle.loads(pickle.dumps(gate)) == gate != Gate()
    weights = weights_of(1).with_gate(gate)
    spec = garfish.LayerSpec.of(weights, "f16")
    assert garfish.LayerSpec.from_text(spec.to_text()) == spec != spec.with_gate(Gate())
    assert (spec.gate, spec.outputs, spec.y_columns) == (gate, OUTPUTS, OUTPUTS // 2)
    assert garfish.Linear(weights, "f16").weights().gate == gate
    assert not garfish.can_fuse([weights, weights])
    assert garfish.can_fuse([weights.with_gate(None)] * 2)
    with pytest.raises(ValueError, match="activation is 'swish' but must be one of none, silu"):
        Gate("swish")
    with pytest.raises(ValueError, match="limit must be positive"):
        weights.with_gate(Gate(limit=-1))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_module_takes_the_options(device, compiled):
    gate, up = weights_of(1), weights_of(2)
    layer = garfish.torch.Linear(garfish.gated(gate, up), torch.float16, device)
    x, h, weight = (
        random(2, 3, INPUTS, device=device),
        random(2, 3, INPUTS, seed=1, device=device),
        random(INPUTS, seed=2, device=device),
    )
    residual = random(OUTPUTS, 2, 3, seed=3, device=device).permute(1, 2, 0)

    def run(x):
        y, total = layer.add_norm(x, h, RmsNorm(weight))
        return (
            y,
            total,
            layer(total, norm=RmsNorm(weight), residual=residual),
            layer(x, out_dtype=torch.float32),
        )

    y, total, with_residual, in_f32 = (torch.compile(run, fullgraph=True) if compiled else run)(x)
    normed = norm_of(x + h, weight, 1e-6)
    assert torch.equal(total, x + h)
    assert_near(y, functional.silu(product(normed, gate)) * product(normed, up))
    assert torch.equal(with_residual, y + residual)
    assert (in_f32.dtype, layer.out_features) == (torch.float32, OUTPUTS)
    assert_near(in_f32, functional.silu(product(x, gate)) * product(x, up))


def test_the_operators_pass_opcheck_and_refuse_what_would_be_wrong():
    layer = garfish.torch.Linear(garfish.gated(weights_of(1), weights_of(2)), torch.float16)
    x, weight, operator = random(3, INPUTS), random(INPUTS), layer._operator
    arguments = (x, layer.packed, operator.description, None, False, "none", x + 1, weight, 1e-6, 0.0)
    torch.library.opcheck(torch.ops.garfish.add_norm_linear.default, arguments)
    with pytest.raises(ValueError, match="a call's bias cannot precede a gate"):
        operator(x, layer.packed, random(OUTPUTS))
    with pytest.raises(ValueError, match=r"residual is \[1, 3, \d+\] but must be \[3, 1, \d+\]"):
        layer(x[:, None], residual=random(1, 3, OUTPUTS))
    with pytest.raises(TypeError, match=r"must be a garfish\.torch\.RmsNorm"):
        layer(x, norm=garfish.RmsNorm(weight))
    with pytest.raises(RuntimeError, match="have no gradients"):
        layer(x, norm=RmsNorm(weight.requires_grad_()))
