"""Loads a checkpoint as a model of transformers.

Garfish reads the files. transformers builds the model from their dense tensors and from stand-ins for the
quantized ones, and Garfish's layers then take the stand-ins' places.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch

from garfish import _core
from garfish._core import Checkpoint, Weights
from garfish.torch._blocks import fuse_blocks
from garfish.torch._conversion import install_experts, naming, replace_layers
from garfish.torch._linear import Linear, is_conv1d
from garfish.torch._planned import PlannedCheckpoint
from garfish.torch._report import check_report, refuse
from garfish.torch._stand_ins import Place, StandIn, Unread, copies_of_stand_ins, find_places
from garfish.torch._stored_experts import find_experts, stored_experts, tensor_prefixes
from garfish.torch._tensors import copy_of, finished, values_of, with_bias

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from garfish.torch._arguments import Request
    from garfish.torch._quantizer import GarfishConfig

_TEXT_MODEL = {
    r"^model\.language_model\.": "model.",
    r"^model\.text_model\.": "model.",
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
}


def load(request: "Request", settings: "GarfishConfig", own_from_pretrained: Callable[..., Any]) -> Any:  # noqa: ANN401
    """Returns what transformers' `from_pretrained` would, which is given for a `state_dict`."""
    device = request.device()
    config, model_options = request.config()
    dtype = request.dtype(config)
    checkpoint, shapes = _open(request, settings, device)
    skeleton = request.skeleton(config, model_options)
    # transformers would print these as they are, in its report of unused tensors.
    refuse([name for name in checkpoint.tensor_names if not name.isprintable()], "tensors have damaged names")
    stand_ins = _stand_ins_for(checkpoint.layers, shapes, skeleton, dtype)
    experts = stored_experts(checkpoint, skeleton, dtype)
    tensors = _dense_tensors(checkpoint)
    tensors |= {name: each for layer in experts.values() for name, each in layer.stand_ins.items()}

    def build(layers: Mapping[str, Unread]) -> tuple["PreTrainedModel", dict[str, Any]]:
        model, report = own_from_pretrained(
            config=config,
            state_dict=tensors | {f"{layer}.weight": each for layer, each in layers.items()},
            dtype=dtype,
            ignore_mismatched_sizes=True,  # They are errors below, where the message can name them.
            output_loading_info=True,
            **_renaming_for_text_alone(skeleton) | request.passed_on(),
            **model_options,
        )
        return model, report

    with torch.device("cpu"):  # On another default device, transformers would copy the stand-ins there.
        model, report = build(stand_ins)
        places, dense = find_places(model, stand_ins)
        report["unexpected_keys"] = set(report["unexpected_keys"]) - _needless_biases(checkpoint, places)
        check_report(report, model, _scales_that_are_vectors(tensors))
        if dense:
            del model
            model, _ = build(stand_ins | {each: _dequantized(checkpoint, each, stand_ins) for each in dense})
    places_of_experts = find_experts(model, experts)

    def make(_: str, weights: Weights) -> Linear:
        return Linear(weights, dtype, device, batch_invariant=settings.batch_invariant)

    _untie(model, places)
    replace_layers(
        model, places, functools.partial(_weights_at, checkpoint, model, places), make, settings.fuse
    )
    for layer, name in places_of_experts.items():
        with naming([layer]):
            install_experts(model, {name: experts[layer].pack(model, name, device, settings.batch_invariant)})
    refuse(copies_of_stand_ins(model), "transformers computes tensors from quantized layers")
    fuse_blocks(model.to(device))
    request.finish(model)
    return (model, report) if request.options.get("output_loading_info") else model


def _open(
    request: "Request", settings: "GarfishConfig", device: torch.device
) -> tuple[Checkpoint, dict[str, list[int]]]:
    """The checkpoint, and N and K of its layers."""
    if settings.scheme is not None:
        planned = PlannedCheckpoint(request.folder, settings, device)
        return planned, planned.shapes
    checkpoint = Checkpoint(request.folder, weight_only=settings.weight_only, fast_w4a8=settings.fast_w4a8)
    if not _is_quantized(checkpoint):
        raise NotImplementedError(
            f"{request.location.name!r} is not quantized; quantize it first, or give a GarfishConfig a scheme"
        )
    return checkpoint, _core.layer_shapes(request.folder)


def _is_quantized(checkpoint: Checkpoint) -> bool:
    experts = (checkpoint.experts(layer).expert(0) for layer in checkpoint.expert_layers)
    projections = (weights for expert in experts for weights in (expert.up, expert.down))
    return bool(checkpoint.layers) or not all(weights.scheme.is_dense for weights in projections)


def _stand_ins_for(
    layers: Collection[str], shapes: Mapping[str, list[int]], skeleton: "PreTrainedModel", dtype: torch.dtype
) -> dict[str, StandIn]:
    """A `Conv1D` is quantized as the linear layer that it computes, whose transpose it holds."""
    prefix = f"{skeleton.base_model_prefix}."
    transposed = {name.removeprefix(prefix) for name, each in skeleton.named_modules() if is_conv1d(each)}
    return {
        layer: StandIn(shapes[layer][0], shapes[layer][1], dtype, layer.removeprefix(prefix) in transposed)
        for layer in layers
    }


def _renaming_for_text_alone(skeleton: "PreTrainedModel") -> dict[str, Any]:
    """transformers finds the text model in a multimodal checkpoint only for a few classes."""
    is_text_alone = not skeleton.config.sub_configs and skeleton.base_model_prefix == "model"
    return {"key_mapping": _TEXT_MODEL} if is_text_alone else {}


def _dense_tensors(checkpoint: Checkpoint) -> dict[str, Unread]:
    """All but the parts of quantized weights and of experts."""

    def read(name: str) -> torch.Tensor:
        try:
            return copy_of(checkpoint.tensor(name))
        except (ValueError, NotImplementedError):  # Such as DeepSeek-V4's table from tokens to experts.
            return copy_of(checkpoint.integer_tensor(name))

    def is_dense(name: str) -> bool:
        parent, _, last = name.rpartition(".")
        if name.startswith(experts):
            return last == "e_score_correction_bias"  # It is the router's, but Laguna stores it here.
        return parent not in layers or last == "bias"

    layers, experts = set(checkpoint.layers), tensor_prefixes(checkpoint)
    return {name: Unread(functools.partial(read, name)) for name in checkpoint.tensor_names if is_dense(name)}


def _dequantized(checkpoint: Checkpoint, layer: str, stand_ins: Mapping[str, StandIn]) -> Unread:
    def read() -> torch.Tensor:
        values = values_of(checkpoint.weights(layer))
        return values.T.contiguous() if stand_ins[layer].is_transposed else values

    return Unread(read)


def _needless_biases(checkpoint: Checkpoint, places: Mapping[str, Place]) -> set[str]:
    """AutoGPTQ gave a bias of zeros to layers that have none. transformers reports it by either name."""
    stored = set(checkpoint.tensor_names)
    return {
        f"{each}.bias"
        for name, (layer, _) in places.items()
        if f"{layer}.bias" in stored and not copy_of(checkpoint.tensor(f"{layer}.bias")).any()
        for each in (name, layer)
    }


def _scales_that_are_vectors(tensors: Mapping[str, Unread]) -> set[str]:
    """One number only serves to round activations, but one for each channel may be a factor of the layer."""
    return {
        last
        for name, tensor in tensors.items()
        if (last := name.rpartition(".")[2]) in ("input_scale", "output_scale") and tensor.read().numel() > 1
    }


def _weights_at(
    checkpoint: Checkpoint, model: torch.nn.Module, places: Mapping[str, Place], name: str
) -> Weights:
    layer, rows = places[name]
    weights, bias = checkpoint.weights(layer), model.get_submodule(name).bias
    if len(rows) != weights.outputs:
        weights = weights.slice("outputs", rows.start, rows.stop)
    # The bias of BERT's head is stored under another name, and tied to the layer's.
    return with_bias(weights, finished(bias)) if weights.bias is None and bias is not None else weights


def _untie(model: "PreTrainedModel", layers: Collection[str]) -> None:
    """Otherwise a later `tie_weights`, which lm-eval calls, would give a quantized head the embedding."""
    for prefix, module in model.named_modules():
        if hasattr(module, "get_expanded_tied_weights_keys"):
            ties = module.get_expanded_tied_weights_keys()
            owners = {
                key: f"{prefix}.{key}".lstrip(".").rpartition(".")[0] for key in (*ties, *ties.values())
            }
            kept = {a: b for a, b in ties.items() if owners[a] not in layers and owners[b] not in layers}
            if kept != ties:
                module._tied_weights_keys = kept
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
