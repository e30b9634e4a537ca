"""Packs a layer's parameters, and keeps the result where vLLM manages it: in the parameter of its codes."""

import itertools
from collections.abc import Sequence

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.utils import replace_parameter, retire_parameter

from garfish import Gate, LayerSpec, Scheme, Weights
from garfish.torch import Operator
from garfish.vllm import _internals, _policy

_ALIGNMENT = 16


def weights_from(
    scheme: Scheme, codes: torch.Tensor, inputs: int, input_scale: float = 1, **parts: torch.Tensor
) -> Weights:
    """`codes` has a row for each output, in elements of any width. This does not wait for the GPU."""
    row_bytes = -(-inputs * (8 if scheme.name in ("w8a16", "fp8", "fp8a16") else 4) // 8)
    code_bytes = codes.detach().contiguous().view(torch.uint8)[:, :row_bytes]
    arrays = {name: part.detach() for name, part in parts.items()}
    stream = torch.cuda.current_stream(codes.device).cuda_stream if codes.is_cuda else 0
    return Weights(scheme, code_bytes, **arrays, input_scale=input_scale, inputs=inputs, stream=stream)


def unpack_fields(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` fields in each row of int32, low bits first, as uint8."""
    fields = words.contiguous().view(torch.uint8)
    if bits == 4:
        fields = torch.stack((fields & 15, fields >> 4), dim=-1).flatten(1)
    return fields[:, :count]


def store(layer: torch.nn.Module, weights: Weights, dtype: torch.dtype, names: Sequence[str]) -> Operator:
    """Puts the packed weights in the first parameter of `names`, and makes the others views into it.

    vLLM reloads weights into a layer's parameters, so each must keep room for its part of a checkpoint. The
    packed bytes are dead by then, and so the room costs nothing. A reload also keeps their address, which
    CUDA graphs hold.
    """
    # vLLM may reload weights with no current config, and the compiled graphs then need the same packing.
    if not hasattr(layer, "garfish_expects_gate"):
        layer.garfish_expects_gate = _policy.expects_gate(layer)
        layer.garfish_fuses = _policy.fuses(get_current_vllm_config_or_none())
    if layer.garfish_expects_gate:
        weights = weights.with_gate(Gate())
    spec = LayerSpec.of(weights, _policy.DTYPE_NAMES[dtype])
    operator = Operator(spec, batch_invariant=envs.VLLM_BATCH_INVARIANT, settled=True)
    parameters = [getattr(layer, name) for name in names]
    *offsets, end = itertools.accumulate((_aligned(each.nbytes) for each in parameters), initial=0)
    # Of int32, since vLLM takes a weight of bytes for one whose layer accepts FP8 inputs.
    size = max(_aligned(spec.packed_size), end)
    packed = torch.zeros(size // torch.int32.itemsize, dtype=torch.int32, device=parameters[0].device)
    operator.pack(weights, packed)
    replace_parameter(layer, names[0], packed)
    memory = getattr(layer, names[0]).data.view(torch.uint8)
    for name, parameter, offset in zip(names[1:], parameters[1:], offsets[1:], strict=True):
        room = memory[offset : offset + parameter.nbytes]
        parameter.data = room.view(parameter.dtype).view(parameter.shape)
        retire_parameter(layer, name)

    name = getattr(layer, "prefix", "") or type(layer).__name__
    _internals.add_to_compile_key(f"{name} {operator.description} {layer.garfish_fuses}")
    _policy.report_taken(name, spec)
    return operator


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
