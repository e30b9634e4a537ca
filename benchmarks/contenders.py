"""What sweep.py asks of a library that it times, and Garfish in that form."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from sweep_report import OUT_OF_REACH, TUNED, UNTUNED, launched
from torch.utils.dlpack import to_dlpack

import garfish

DEVICE = "cuda:0"
GROUP_SIZE = 128
FP8 = torch.float8_e4m3fn
MOST_ERROR = 0.01
MOST_FP8_WEIGHTS_ERROR = 0.05  # Rounding each scaled weight to FP8 moves a result by about 3%.

Parts = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Problem:
    scheme: garfish.Scheme
    outputs: int
    inputs: int
    token_counts: Sequence[int]
    chainings: Sequence[bool]
    """Whether to use dependent launch. A library that has it is timed each way that is listed."""
    has_rounded_input: bool
    """Whether x comes as FP8."""
    tuning_seconds: float


@dataclass(frozen=True, eq=False)
class Variant:
    multiply: Callable[[Parts], torch.Tensor]
    """Takes a copy of the parts, and gives y."""
    tactic: str = ""


@dataclass
class Contender:
    weights: torch.Tensor
    """What its parts stand for, as [N,K] of f32."""
    parts: Parts
    variants: Callable[[torch.Tensor], dict[str, Variant]]
    """Its ways to multiply an x, by name. One variant may have several names, and is then timed once."""
    round_input: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.bfloat16
    most_error: float = MOST_ERROR


@dataclass(frozen=True)
class Library:
    make: Callable[[Problem, torch.Tensor], Contender]
    """Takes dense bf16 weights."""
    compile: Callable[[Problem], None] | None = None
    """Fills the library's cache of kernels on disk. It runs in another process."""
    compiles_once: bool = False
    """Whether all layers need the same kernels."""


def as_fp8(x: torch.Tensor) -> torch.Tensor:
    return x.to(FP8)


def on_fp8_grid(x: torch.Tensor) -> torch.Tensor:
    """Values in bf16 that scaling each token to FP8 leaves as they are."""
    return as_fp8(x * 448 / x.abs().amax(1, keepdim=True)).bfloat16()


def unit_scales(x: torch.Tensor, input_rounding: str) -> torch.Tensor:
    """For an x of FP8. Those of groups are column-major and aligned, as every library prefers."""
    tokens, inputs = x.shape
    if input_rounding == "fp8_per_group":
        return torch.ones(inputs // GROUP_SIZE, tokens + -tokens % 4, device=x.device)[:, :tokens].T
    return torch.ones(tokens, 1, device=x.device)


def _tune(layer: garfish.Linear, problem: Problem) -> list[garfish.TunedRange]:
    """A short budget can run out before the last ranges. A further call goes on with those."""
    ranges: list[garfish.TunedRange] = []
    while True:
        seconds = problem.tuning_seconds / (2 if ranges else 1)
        report = garfish.tune(layer, tokens=problem.token_counts, budget_seconds=seconds)
        if report.complete:
            return report.ranges
        if len(report.ranges) == len(ranges):
            raise ValueError(f"{problem.tuning_seconds} s are too few to tune it")
        ranges = report.ranges


class _GarfishLayers:
    """Untuned and tuned, whatever the user's own cache holds."""

    def __init__(
        self, problem: Problem, spec: garfish.LayerSpec, is_chained: bool, is_portable: bool
    ) -> None:
        self.problem, self.is_chained = problem, is_chained
        with tempfile.TemporaryDirectory() as folder:
            options = {"dependent_launch": is_chained, "portable": is_portable}
            make = partial(garfish.Linear.of_spec, spec, DEVICE, cache=Path(folder, "tuning.json"), **options)
            self.untuned = make()
            self.ranges = _tune(self.untuned, problem) if problem.tuning_seconds else []
            self.tuned = make() if self.ranges else None

    def variants(self, x: torch.Tensor) -> dict[str, Variant]:
        tokens = len(x)
        untuned = Variant(self._bind(self.untuned, x), self.untuned.tactic(tokens))
        variants = {launched(UNTUNED, self.is_chained): untuned}
        if self.tuned is not None:
            # The tuner times the end of a range, and gives its winner only the part where it also wins.
            winner = next(each for each in self.ranges if tokens <= each.last_tokens)
            tactic = self.tuned.tactic(tokens)
            if tokens < winner.first_tokens:
                tactic += OUT_OF_REACH
            elif tactic != winner.tactic:
                raise ValueError(f"the tuner chose {winner.tactic}, but the layer runs {tactic}")
            tuned = untuned if tactic == untuned.tactic else Variant(self._bind(self.tuned, x), tactic)
            variants[launched(TUNED, self.is_chained)] = tuned
        return variants

    def _bind(self, layer: garfish.Linear, x: torch.Tensor) -> Callable[[Parts], torch.Tensor]:
        y = x.new_empty(len(x), layer.outputs, dtype=torch.bfloat16)
        operands = {"out": y, "workspace": x.new_empty(layer.workspace_size(len(x)) or 1, dtype=torch.uint8)}
        operands["x"] = x.view(torch.uint8) if x.dtype == FP8 else x
        if x.dtype == FP8:
            operands["input_scales"] = unit_scales(x, layer.scheme.input_rounding)

        def multiply(parts: Parts) -> torch.Tensor:
            # Capsules spare PyTorch the ordering of streams, which is slow and needless here.
            layer.with_buffer(to_dlpack(parts[0]), settled=True)(
                **{name: to_dlpack(operand) for name, operand in operands.items()},
                stream=torch.cuda.current_stream().cuda_stream,
            )
            return y

        return multiply


def _garfish(problem: Problem, dense: torch.Tensor, *, is_portable: bool) -> Contender:
    scheme = problem.scheme
    method = "absmax" if scheme.zero_kind == "symmetric" else "minmax"
    weights = garfish.quantize(dense, scheme, method=method)
    spec = garfish.LayerSpec.of(weights, "bf16")
    packed = dense.new_empty(spec.packed_size, dtype=torch.uint8)
    garfish.pack(weights, "bf16", packed)
    values = torch.from_dlpack(weights.dequantize())  # This also waits for the packing.
    layers = [_GarfishLayers(problem, spec, is_chained, is_portable) for is_chained in problem.chainings]
    contender = Contender(
        values, [packed], lambda x: {name: way for each in layers for name, way in each.variants(x).items()}
    )
    if scheme.input_rounding != "none":
        contender.round_input = as_fp8 if problem.has_rounded_input else on_fp8_grid
    if scheme.name == "w4a8-fast":
        contender.most_error = MOST_FP8_WEIGHTS_ERROR
    return contender


def _load_portable_kernels(problem: Problem) -> None:
    """On Hopper the driver compiles them from PTX, and caches the result."""
    spec = garfish.LayerSpec(problem.scheme, problem.outputs, problem.inputs, "bf16")
    garfish.Linear.of_spec(spec, DEVICE, portable=True)


GARFISH = Library(partial(_garfish, is_portable=False))
PORTABLE_GARFISH = Library(partial(_garfish, is_portable=True), _load_portable_kernels, compiles_once=True)
