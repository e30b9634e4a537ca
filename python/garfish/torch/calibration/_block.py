"""Calibrates one block.

The samples go through the dense model and through the one that is quantized so far, side by side. Each layer
is fitted to give the dense model's outputs from the quantized one's inputs, which undoes earlier errors too.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from garfish._core import ModelWriter
from garfish.torch.calibration._folding import fold_scales
from garfish.torch.calibration._mapped_model import Layer, Parts
from garfish.torch.calibration._moments import Moments, Sizes
from garfish.torch.calibration._passes import Call, Passes, arguments_of, tensors_in
from garfish.torch.calibration._rounding import Magnitudes, Target, quantize_


def calibrate_block(parts: Parts, passes: Passes, writer: ModelWriter, is_last: bool) -> None:
    """Writes the layers of the block at which the passes wait, and takes them on unless it is the last."""
    probe, dense, quantized = passes.calls()
    sets = _sets_of(parts.layers, probe)
    sizes = {layers[0].module: Sizes(layers[0].matrix.shape[1], layers[0].matrix.device) for layers in sets}
    results = []
    with _watching(sizes, lambda module, x: sizes[module].add(x)):
        for call in dense:
            results.append(call.run())
            if is_last:
                results.clear()

    for layers in sets:
        own = sizes[layers[0].module]
        own.largest /= fold_scales(layers, own.squares, probe, parts, writer)
    probe_result = probe.run()
    magnitudes = _magnitudes(sets, sizes, writer)

    dense_weights = {layer.module.weight: layer.module.weight.clone() for layer in parts.layers}
    for layers in sets:
        targets = [
            Target(each.name, each.scheme, each.stored_dtype, each.matrix, magnitudes[each.name])
            for each in layers
        ]
        quantize_(targets, _moments_of(layers[0], dense, quantized, dense_weights), writer)
    for experts in parts.experts:
        experts.quantize_([each for call in quantized if (each := arguments_of(experts, call))], writer)
    if not is_last:
        passes.resume([probe_result, *results, *(call.run() for call in quantized)])


@contextlib.contextmanager
def _watching(
    modules: Iterable[torch.nn.Module], watcher: Callable[[torch.nn.Module, torch.Tensor], object]
) -> Iterator[None]:
    """Shows the watcher each call of these modules, with its input."""

    def show(module: torch.nn.Module, *arguments: object) -> None:
        watcher(module, next(tensors_in(arguments)))

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(show, with_kwargs=True))
        yield


def _sets_of(layers: Sequence[Layer], probe: Call) -> list[list[Layer]]:
    """The layers that share an input and a scheme, in the order in which the block runs them."""
    by_module = {layer.module: layer for layer in layers}
    inputs: dict[torch.nn.Module, torch.Tensor] = {}
    with _watching(by_module, inputs.setdefault):
        probe.run()
    sets: dict[object, list[Layer]] = {}
    for module in dict.fromkeys([*inputs, *by_module]):
        layer = by_module[module]
        sets.setdefault((id(inputs.get(module, module)), layer.scheme), []).append(layer)
    return list(sets.values())


def _magnitudes(
    sets: Sequence[Sequence[Layer]], sizes: Mapping[torch.nn.Module, Sizes], writer: ModelWriter
) -> dict[str, Magnitudes]:
    own = {
        layer.name: Magnitudes(
            float(layer.matrix.abs().max().to(layer.stored_dtype)),
            float(sizes[layers[0].module].largest.max()),
        )
        for layers in sets
        for layer in layers
    }
    shared = {name: each._replace(weights=0) for name, each in own.items()}
    for names in writer.plan.shared_scales:
        if members := [own[name] for name in names if name in own]:
            shared |= dict.fromkeys(names, Magnitudes(*map(max, zip(*members, strict=True))))
    return shared


def _moments_of(
    layer: Layer,
    dense: Sequence[Call],
    quantized: Sequence[Call],
    dense_weights: Mapping[torch.Tensor, torch.Tensor],
) -> Moments:
    def swap_weights() -> None:
        for weight, other in dense_weights.items():
            weight.data, other.data = other.data, weight.data

    moments = Moments(layer.matrix.shape[1], layer.matrix.device)
    for dense_call, call in zip(dense, quantized, strict=True):
        if not (arguments := arguments_of(layer.module, call)):
            continue
        swap_weights()
        x, (dense_x, *_) = arguments[0], arguments_of(layer.module, dense_call) or [None]
        swap_weights()
        # A layer that gets only the tokens routed to it has other rows in each model.
        has_every_token = (
            x.shape[:-1].numel() >= next(tensors_in((call.arguments, call.options))).shape[:-1].numel()
        )
        is_paired = has_every_token and dense_x is not None and dense_x.shape == x.shape
        moments.add(x, dense_x if is_paired else None)
    return moments
