"""Turns the saved figures into the tables of docs/performance.md. It needs no GPU."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from figure_parts import (
    ANY_TOKENS,
    BLOCK_TOKENS,
    EXPERT_TOKENS,
    FORMAT_TOKENS,
    PLUGIN_TOKENS,
    TWO_MODELS,
)
from models import FITTED, HELD_OUT
from sweep_report import TUNED, UNTUNED, launched

Figures = dict[str, Any]
"""Each part's `Reading` as a dictionary, with the driver's version, by the part's name."""
Cell = Callable[[int], str]
"""What a row has at some M."""

OURS, OURS_TUNED, HUMMING = (launched(name, is_chained=True) for name in (UNTUNED, TUNED, "Humming"))
DENSE = "cuBLASLt bf16"
BLOCK_ROWS = {
    "Garfish, chained": OURS,
    "Garfish, plain": UNTUNED,
    "Humming, chained": HUMMING,
    "Humming, plain": "Humming",
    "Marlin, plain": "Marlin",
    f"{DENSE}, plain": DENSE,
}
PLOT = "speed-up.svg"
PACKAGES = {"torch": "PyTorch", "vllm": "vLLM", "humming-kernels": "Humming", "deep_gemm": "DeepGEMM"}


def _worst(ratios: Iterable[float]) -> float:
    """Unknown if any is, since that one might have been the worst."""
    return max(ratios, key=lambda ratio: math.inf if math.isnan(ratio) else ratio)


def _ratio(ratio: float) -> str:
    return "-" if math.isnan(ratio) else f"{ratio:.2f}"


def _time(us: float) -> str:
    return "-" if math.isnan(us) else f"{us:.1f}" if round(us, 1) < 100 else f"{us:.0f}"


class Case:
    """One case of one part. What was not measured is NaN."""

    def __init__(self, figures: Figures, part: str, case: str = "w4a16") -> None:
        self._times, self._case = figures.get(part, {}).get("times", {}), case

    def layers(self, model: str, name: str, tokens: int) -> list[float]:
        times: list[float] = self._times.get(f"{self._case}/{model}/{name}", {}).get(str(tokens), [math.nan])
        return times

    def block(self, model: str, name: str, tokens: int) -> float:
        return math.fsum(self.layers(model, name, tokens))

    def time(self, name: str) -> Cell:
        return lambda m: _time(self.block("llama3-8b", name, m))

    def worst_block(self, rival: str, models: Sequence[str] = TWO_MODELS, ours: str = OURS) -> Cell:
        return lambda m: _ratio(
            _worst(self.block(each, ours, m) / self.block(each, rival, m) for each in models)
        )

    def worst_layer(self, rival: str, models: Sequence[str]) -> Cell:
        def cell(m: int) -> str:
            sides = ((self.layers(each, OURS, m), self.layers(each, rival, m)) for each in models)
            return _ratio(_worst(a / b for ours, theirs in sides for a, b in zip(ours, theirs, strict=False)))

        return cell


def _table(token_counts: Sequence[int], rows: Iterable[tuple[str, Cell]]) -> list[str]:
    def line(label: str, cell: Cell) -> str:
        return f"| {' | '.join([label, *map(cell, token_counts)])} |"

    return [line("M", str), "|---|" + "--:|" * len(token_counts), *(line(*row) for row in rows)]


def _machines(figures: Figures) -> list[str]:
    """Parts that were measured again may be from another machine."""
    machines: dict[str, list[str]] = {}
    for name, part in figures.items():
        machines.setdefault(f"an {part['device']} with driver {part['driver']}", []).append(name)
    lines = []
    for machine, names in machines.items():
        versions = dict.fromkeys(
            f"{PACKAGES[package]} {version}"
            for name in names
            for package, version in figures[name]["versions"].items()
        )
        which = "The script's tables" if len(machines) == 1 else f"Those of `--parts {' '.join(names)}`"
        lines.append(f"{which} are from {', '.join([machine, *versions])}.")
    return lines or ["It has not been run yet."]


def _block(figures: Figures) -> list[str]:
    case = Case(figures, "block")
    table = _table(BLOCK_TOKENS, [(label, case.time(name)) for label, name in BLOCK_ROWS.items()])
    plot = [f"![Speed-up over {DENSE} against the number of tokens]({PLOT})", ""]
    return plot + table if speed_ups(figures) else table


def _model(figures: Figures) -> list[str]:
    case = Case(figures, "model")
    whole = case.time("residuals in")
    return _table(BLOCK_TOKENS, [("The four products", case.time("products")), ("The whole block", whole)])


def _any_model(figures: Figures) -> list[str]:
    rows, models = [], FITTED + HELD_OUT
    for label, name in (("Symmetric", "w4a16"), ("With zero points", "zero-points")):
        sweep, tuning = Case(figures, "sweep", name), Case(figures, "tuning", name)
        rows += [
            (f"**{label}**, fitted blocks over Humming", sweep.worst_block(HUMMING, FITTED)),
            ("The other blocks over Humming", sweep.worst_block(HUMMING, HELD_OUT)),
            ("Single layers over Humming", sweep.worst_layer(HUMMING, models)),
            ("Blocks over tuned Garfish", tuning.worst_block(OURS_TUNED, models)),
        ]
    return _table(ANY_TOKENS, rows)


def _fp8(figures: Figures) -> list[str]:
    outputs, blocks = (Case(figures, "fp8", name) for name in ("fp8-output", "fp8-block"))
    rows = [
        ("**`fp8`, scales per output and token**", outputs.time(OURS)),
        ("Over cuBLASLt", outputs.worst_block("cuBLASLt FP8")),
        ("Over tuned Garfish", outputs.worst_block(OURS_TUNED)),
        ("**`fp8`, scales per block**", blocks.time(OURS)),
        ("Over cuBLASLt", blocks.worst_block("cuBLASLt FP8")),
        ("Over DeepGEMM", blocks.worst_block(launched("DeepGEMM", is_chained=True))),
        ("Over tuned Garfish", blocks.worst_block(OURS_TUNED)),
    ]
    for name in ("w4a8", "w4a8-fast"):
        case = Case(figures, "w4a8", name)
        rows += [(f"**`{name}`**", case.time(OURS)), ("Over CUTLASS", case.worst_block("CUTLASS W4A8"))]
    return _table(FORMAT_TOKENS, rows)


def _experts(figures: Figures) -> list[str]:
    def row(model: str, form: str, ours: str = "garfish") -> Cell:
        case = Case(figures, "experts", form)
        peers = ["humming", "triton"] if form == "fp8" else ["humming"]

        def cell(m: int) -> str:
            us = case.block(model, ours, m)
            return f"{_time(us)} ({_ratio(_worst(us / case.block(model, peer, m) for peer in peers))})"

        return cell

    rows = []
    for label, model in (("Qwen3-30B-A3B", "qwen3-30b-a3b"), ("Mixtral 8x7B", "mixtral-8x7b")):
        rows += [
            (f"**{label}**, int4", row(model, "int4")),
            ("With zero points", row(model, "int4", "garfish-zero-points")),
            ("FP8 in blocks", row(model, "fp8")),
        ]
    return _table(EXPERT_TOKENS, [*rows, ("**gpt-oss-120b**, MXFP4", row("gpt-oss-120b", "mxfp4"))])


def _portable(figures: Figures) -> list[str]:
    case = Case(figures, "portable", "portable")
    ratios = [(f"Over {rival}", case.worst_block(rival, ours=UNTUNED)) for rival in ("Marlin", DENSE)]
    return _table(FORMAT_TOKENS, [("The portable path", case.time(UNTUNED)), *ratios])


def _tensorrt(figures: Figures) -> list[str]:
    case = Case(figures, "tensorrt")
    ways = {
        "`GarfishLinear`": "GarfishLinear",
        "Groupwise, with `constant_weights`": "constant",
        "Groupwise, packing on each call": "repacking",
    }
    rows = [(label, case.worst_block("forward", ["llama3-8b"], way)) for label, way in ways.items()]
    return _table(PLUGIN_TOKENS, rows)


PLACES = {
    "machines": _machines,
    "block": _block,
    "model": _model,
    "any model": _any_model,
    "fp8": _fp8,
    "experts": _experts,
    "portable": _portable,
    "tensorrt": _tensorrt,
}


def speed_ups(figures: Figures) -> dict[str, dict[int, float]]:
    """The plot's lines: the speed-up of each 4-bit kernel over dense weights, by M."""
    case, lines = Case(figures, "block"), {}
    for label, name in BLOCK_ROWS.items():
        line = {m: case.block("llama3-8b", DENSE, m) / case.block("llama3-8b", name, m) for m in BLOCK_TOKENS}
        known = {m: round(value, 3) for m, value in line.items() if not math.isnan(value)}
        if known and name != DENSE:
            lines[label] = known
    return lines


def fill_page(page: str, figures: Figures) -> str:
    for place, lines in PLACES.items():
        start, end = f"<!-- scripts/figures: {place} -->", "<!-- end -->"
        found = re.search(rf"{start}\n((?:(?!<!--).*\n)*){end}", page)
        if found is None:
            raise ValueError(f"the page must have the line {start}, and later {end}")
        page = page[: found.start(1)] + "".join(f"{line}\n" for line in lines(figures)) + page[found.end(1) :]
    return page
