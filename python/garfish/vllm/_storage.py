"""Packs a layer's parameters, and keeps the result where vLLM manages it: in the parameter of its codes."""

from collections.abc import Iterator, Sequence

import torch
from vllm import envs
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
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


def fp8_group_rounding() -> str:
    """How the model that is being built rounds groups of activations."""
    scale_format = getattr(get_current_vllm_config().quant_config, "scale_fmt", None)
    return "fp8_per_group_pow2" if scale_format == "ue8m0" else "fp8_per_group"


def store(layer: torch.nn.Module, weights: Weights, dtype: torch.dtype, names: Sequence[str]) -> Operator:
    """Packs a linear layer, and has it `keep` the result."""
    # vLLM may reload weights with no current config, and the compiled graphs then need the same packing.
    if not hasattr(layer, "garfish_expects_gate"):
        layer.garfish_expects_gate = _policy.expects_gate(layer)
        layer.garfish_fuses = _policy.fuses(get_current_vllm_config_or_none())
    if layer.garfish_expects_gate:
        weights = weights.with_gate(Gate())
    spec = LayerSpec.of(weights, _policy.DTYPE_NAMES[dtype])
    operator = Operator(spec, batch_invariant=envs.VLLM_BATCH_INVARIANT, settled=True)
    packed = new_memory(layer, names, spec.packed_size)
    operator.pack(weights, packed)
    keep(layer, names, packed)

    name = getattr(layer, "prefix", "") or type(layer).__name__
    _internals.add_to_compile_key(f"{name} {operator.description} {layer.garfish_fuses}")
    _policy.report_taken(name, spec)
    return operator


def new_memory(layer: torch.nn.Module, names: Sequence[str], packed_size: int) -> torch.Tensor:
    """Enough for the packed weights, and also for these parameters one after another."""
    parameters = [getattr(layer, name) for name in names]
    size = max(_aligned(packed_size), sum(_aligned(each.nbytes) for each in parameters))
    # Of int32, since vLLM takes a weight of bytes for one whose layer accepts FP8 inputs.
    return torch.zeros(size // torch.int32.itemsize, dtype=torch.int32, device=parameters[0].device)


def reserve(layer: torch.nn.Module, names: Sequence[str], packed_size: int) -> None:
    """Moves parameters that are yet to be loaded into one block, which the packed weights will also fit.

    Otherwise packing would free blocks that are too small for the next layer's packed weights. In sleep mode
    vLLM's allocator holds on to those, and so would hold the whole model twice.
    """
    for parameter, room in _rooms(layer, names, new_memory(layer, names, packed_size)):
        parameter.data = room.copy_(parameter.data)


def keep(layer: torch.nn.Module, names: Sequence[str], packed: torch.Tensor) -> None:
    """Puts the packed weights in the first parameter of `names`, and makes the others views into it.

    vLLM reloads weights into a layer's parameters, so each must keep room for its part of a checkpoint. The
    packed bytes are dead by then, and so the room costs nothing. A reload also keeps their address, which
    CUDA graphs hold.
    """
    first, *others = names
    start = _aligned(getattr(layer, first).nbytes) // packed.itemsize
    replace_parameter(layer, first, packed)
    for parameter, room in _rooms(layer, others, getattr(layer, first).data[start:]):
        parameter.data = room
    for name in others:
        retire_parameter(layer, name)


def _rooms(
    layer: torch.nn.Module, names: Sequence[str], memory: torch.Tensor
) -> Iterator[tuple[torch.nn.Parameter, torch.Tensor]]:
    """Each parameter, with a view like it of the next part of the memory."""
    offset = 0
    for name in names:
        parameter = getattr(layer, name)
        room = memory.view(torch.uint8)[offset : offset + parameter.nbytes]
        offset += _aligned(parameter.nbytes)
        yield parameter, room.view(parameter.dtype).view(parameter.shape)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
