"""Gives a layer's important inputs finer steps, by scaling their weights up and the inputs themselves down.

The inputs are scaled where they are made, in a norm or an earlier layer, so that nothing is left to do at run
time. Which module that is, and whether the block's result survives, is found out by running the block.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from garfish._core import ModelWriter
from garfish.torch._tensors import finished
from garfish.torch.calibration._files import Stored
from garfish.torch.calibration._mapped_model import Layer, Parts
from garfish.torch.calibration._passes import Call, tensors_in
from garfish.torch.calibration._precision import using_tf32

_WITH_STEPS_TO_SPARE = ("w8a16", "fp8", "fp8a16")
_MOST_SCALE = 16.0
_TEST_SCALE = 256.0  # Far enough past any real scale to reach a clamp that the probe's few tokens stay under.
_EXPONENTS = (0, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35)


class Source(NamedTuple):
    """A module whose last outputs may become the inputs of some layers, in proportion."""

    module: torch.nn.Module
    weight: torch.Tensor
    """A view with a row for each of those outputs."""
    offset: float
    """Some norms multiply by one plus their weight."""
    channel_of: torch.Tensor
    """For each input of the layers, its row. Heads that share their values repeat them."""

    def divide_(self, scales: torch.Tensor, layers: Sequence[Layer]) -> None:
        self.weight.add_(self.offset).div_(scales[:, None]).sub_(self.offset)
        if (bias := getattr(self.module, "bias", None)) is not None:
            bias[-len(scales) :].div_(scales)
        for layer in layers:
            layer.matrix.mul_(scales[self.channel_of])


def fold_scales(
    layers: Sequence[Layer], squares: torch.Tensor, probe: Call, parts: Parts, writer: ModelWriter
) -> torch.Tensor:
    """Returns what now divides the layers' inputs, whose sums of squares are given."""
    if layers[0].scheme.name in _WITH_STEPS_TO_SPARE or not 0 < float(squares.sum()) < math.inf:
        return torch.ones_like(squares)
    with using_tf32(False):
        source = _find_source(layers, probe, parts)
    if source is None:
        return torch.ones_like(squares)
    scales = _best_scales(layers, squares, source)
    if stored := _stored_norm(source, parts):
        # The norm's weight is stored with few bits, so the scales are those that make it exact.
        weight = source.weight[:, 0] + source.offset
        rounded = (weight / scales - source.offset).to(stored.tensor.dtype).float() + source.offset
        scales = torch.where((weight / rounded / scales - 1).abs() < 0.1, weight / rounded, 1)
    source.divide_(scales, layers)
    changed = [getattr(source.module, "bias", None), source.module.weight if stored else None]
    for parameter in (each for each in changed if each is not None):
        writer.replace(parts.changeable[parameter].name, finished(parameter))
    return scales[source.channel_of]


def _stored_norm(source: Source, parts: Parts) -> Stored | None:
    return parts.changeable[source.module.weight] if source.module.weight.ndim == 1 else None


def _best_scales(layers: Sequence[Layer], squares: torch.Tensor, source: Source) -> torch.Tensor:
    """A power of how large each input is beside its weights: the one whose expected error is least."""
    matrix = torch.cat([layer.matrix for layer in layers]).abs()
    outputs, inputs = matrix.shape
    group = layers[0].scheme.group_size or inputs
    squares = squares + 1e-4 * squares.median() + 1e-30

    def by_channel(values: torch.Tensor) -> torch.Tensor:
        return values[source.channel_of.argsort(stable=True)].view(len(source.weight), -1).mean(1)

    sizes = matrix.square().mean(0)
    ratios = (by_channel(squares) / (by_channel(sizes) + 1e-4 * sizes.mean() + 1e-30)).log()

    def expected_error(scales: torch.Tensor) -> float:
        """A group's step goes with its largest weight, and each input multiplies that step's noise."""
        scales = scales[source.channel_of]
        steps = (matrix * scales).view(outputs, -1, group).amax(2)
        return float(steps.square().sum(0) @ (squares / scales.square()).view(-1, group).sum(1))

    powers = (((ratios - ratios.mean()) * exponent).exp() for exponent in _EXPONENTS)
    return min((each.clamp(1 / _MOST_SCALE, _MOST_SCALE) for each in powers), key=expected_error)


def _find_source(layers: Sequence[Layer], probe: Call, parts: Parts) -> Source | None:
    if any(layer.module.weight not in parts.changeable for layer in layers):
        return None
    expected, order = _observe(probe)
    # What the probe does not run, such as experts for images, might take the same inputs.
    idle = (module for module, outputs in expected.items() if module is not None and not outputs)
    width = layers[0].matrix.shape[1]
    if any(
        each.ndim > 1 and width in each.shape for module in idle for each in module.parameters(recurse=False)
    ):
        return None
    generator = torch.Generator().manual_seed(0)
    earlier = order[: order.index(layers[0].module)]
    for source in (
        each for module in reversed(earlier) for each in _sources_in(module, layers[0], probe, parts)
    ):
        exponents = torch.rand(len(source.weight), generator=generator, device="cpu") * 2 - 1
        with _restoring([*source.module.parameters(), *(layer.module.weight for layer in layers)]):
            source.divide_((_TEST_SCALE**exponents).to(source.weight), layers)
            found, _ = _observe(probe)
        found[source.module] = expected.get(source.module, [])
        if all(_are_close(found.get(module, []), tensors) for module, tensors in expected.items()):
            return source
    return None


def _sources_in(module: torch.nn.Module, layer: Layer, probe: Call, parts: Parts) -> Iterator[Source]:
    """The ways in which the module's outputs might be the layer's inputs."""
    own = dict(module.named_parameters())
    if not {"weight"} <= own.keys() <= {"weight", "bias"} or not all(
        each in parts.changeable for each in own.values()
    ):
        return
    channels = torch.arange(layer.matrix.shape[1], device=layer.matrix.device)
    if own["weight"].shape == channels.shape:
        yield from (Source(module, own["weight"][:, None], offset, channels) for offset in (0, 1))
    earlier = next((each for each in parts.layers if each.module is module), None)
    if earlier is None:
        return
    parent = next(each for each in probe.block.modules() if layer.module in each.children())
    repeats, head = getattr(parent, "num_key_value_groups", 1), getattr(parent, "head_dim", 1)
    if not (isinstance(repeats, int) and isinstance(head, int)) or len(channels) % (repeats * head):
        repeats = head = 1
    if len(earlier.matrix) >= (rows := len(channels) // repeats):
        yield Source(module, earlier.matrix[-rows:], 0, channels // (repeats * head) * head + channels % head)


_Observations = dict[torch.nn.Module | None, list[torch.Tensor]]


def _observe(probe: Call) -> tuple[_Observations, list[torch.nn.Module]]:
    """The outputs of each module that has weights, and under None all that leaves the block.

    That alone would not do: an indexer of sparse attention, for one, decides nothing for so few tokens. The
    second result has the modules in the order in which they ended.
    """
    seen: _Observations = {each: [] for each in probe.block.modules() if list(each.parameters(recurse=False))}
    order: list[torch.nn.Module] = []

    def note(module: torch.nn.Module, _: object, output: object) -> None:
        order.append(module)
        if module in seen:
            seen[module] += [each.clone() for each in tensors_in(output)]

    with contextlib.ExitStack() as hooks:
        for module in probe.block.modules():
            hooks.enter_context(module.register_forward_hook(note))
        result = probe.run()
    # Some blocks leave their keys and values in an argument, for later blocks.
    seen[None] = [each.clone() for each in tensors_in((result, probe.arguments, probe.options))]
    return seen, list(dict.fromkeys(order))


def _are_close(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    """Row by row, since one token's values may be a thousand times the others'."""

    def is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
        if one.shape != other.shape or not one.is_floating_point() or torch.equal(one, other):
            return bool(torch.equal(one, other))
        return bool(((one - other).norm(dim=-1) <= 1e-3 * other.norm(dim=-1)).all())

    return len(found) == len(expected) and all(map(is_close, found, expected))


@contextlib.contextmanager
def _restoring(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    copies = [each.clone() for each in tensors]
    yield
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)
