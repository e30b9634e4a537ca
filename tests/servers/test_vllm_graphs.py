"""What the pass takes and leaves in small graphs, which then must give what they gave before."""

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import gelu, silu
from vllm import ir  # noqa: F401 It defines the norms.

import garfish
from garfish.torch import Operator
from garfish.vllm._fusion import fuse

WIDTH = 128


def norm(x, weight, variance_size=None):
    return torch.ops.vllm_ir.rms_norm.default(x, weight, 1e-5, variance_size)


def add_norm(x, h, weight):
    return torch.ops.vllm_ir.fused_add_rms_norm.default(x, h, weight, 1e-5, None)


def halves(y):
    return y[..., :WIDTH], y[..., WIDTH:]


def native_block(layer, x, h, w):
    normed, h = add_norm(x, h, w.float() + 1.0)
    gate, up = halves(layer(normed))
    return gelu(gate, approximate="tanh") * up + h


def transformers_block(layer, x, h, w):
    h = h[None] + x.view(1, -1, WIDTH)
    gate, up = layer(norm(h, w).view(-1, WIDTH)).view(1, -1, 2 * WIDTH).chunk(2, -1)
    return h + up * silu(gate)


def sum_read_early(layer, x, h, w):
    h = x + h
    early = h.sum(-1, keepdim=True)
    return layer(norm(h, w)) + early


def adapter(layer, x, h, w):
    normed, h = add_norm(x, h, w)
    gate, up = halves(layer(normed) + normed.repeat(1, 2))
    return silu(gate) * up + h


def gate_read_twice(layer, x, h, w):
    gate, up = halves(layer(x))
    return torch.cat([silu(gate) * up, gate])


CASES = [
    (native_block, {"gates", "norms", "residuals"}),
    (transformers_block, {"gates", "norms", "residuals"}),
    (sum_read_early, {"norms"}),
    (adapter, set()),
    (gate_read_twice, set()),
    (lambda layer, x, h, w: layer(norm(x + h[:1], w)), {"norms"}),
    (lambda layer, x, h, w: layer(norm(torch.add(x, h, alpha=2), w), w.repeat(2)), {"norms"}),
    (lambda layer, x, h, w: layer(norm(x, w, WIDTH // 2)), set()),
    (lambda layer, x, h, w: layer(norm(x.view(-1, 2, WIDTH // 2), w[: WIDTH // 2]).flatten(1)), set()),
    (lambda layer, x, h, w: layer(2 * norm(x, w)), set()),
    (lambda layer, x, h, w: silu((y := layer(x))[:, WIDTH:]) * y[:, :WIDTH], set()),
    (lambda layer, x, h, w: silu((y := layer(x))[:, ::2]) * y[:, 1::2], set()),
    (lambda layer, x, h, w: silu((y := layer(x, w.repeat(2)))[:, :WIDTH]) * y[:, WIDTH:], set()),
    (lambda layer, x, h, w: 3 * (silu((y := layer(x))[:, :WIDTH]) * y[:, WIDTH:]), {"gates"}),
]


@pytest.mark.parametrize(("function", "kinds"), CASES)
def test_a_graph_keeps_its_result(function, kinds):
    torch.manual_seed(0)
    weights = garfish.quantize(torch.randn(2 * WIDTH, WIDTH).half() / 11, "w4a16").with_gate(garfish.Gate())
    operator = Operator(garfish.LayerSpec.of(weights, "f16"))
    packed = torch.empty(operator.spec.packed_size, dtype=torch.uint8)
    operator.pack(weights, packed)

    def run(packed, *inputs):
        return function(lambda x, bias=None: operator(x, packed, bias, ungated=True), *inputs)

    inputs = (packed, torch.randn(5, WIDTH).half(), torch.randn(5, WIDTH).half(), torch.randn(WIDTH).half())
    module = make_fx(run, select_decomp_table(), tracing_mode="fake")(*inputs)
    assert set(fuse(module.graph)) == kinds
    module.graph.lint()
    module.recompile()
    expected = run(*inputs).float()
    assert (module(*inputs).float() - expected).norm() <= 2**-9 * expected.norm()
