"""The benchmarks that figures.py runs, and how it reads what each one leaves."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from models import SHAPES
from sweep_report import LABELS, Row

ANY_TOKENS = (1, 3, 16, 24, 48, 100, 200, 300, 700, 2048)
BLOCK_TOKENS = (1, 16, 32, 64, 128, 256, 512, 1024, 4096)
FORMAT_TOKENS = (1, 16, 48, 100, 200, 300, 700, 2048, 4096)
EXPERT_TOKENS = (1, 16, 256, 4096)
PLUGIN_TOKENS = (1, 16, 256)
TWO_MODELS = ("llama3-8b", "phi-4")

Times = dict[str, dict[str, list[float]]]
"""Microseconds by "case/model/contender", then by M. The list has each layer's, or one for the whole."""


@dataclass
class Reading:
    device: str
    versions: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    times: Times = field(default_factory=dict)

    def at(self, key: str, tokens: object) -> list[float]:
        return self.times.setdefault(key, {}).setdefault(str(tokens), [])


def _read_report(text: str) -> tuple[Reading, list[Row]]:
    report = json.loads(text)
    failures = [" ".join(map(str, failure.values())).splitlines()[0][:200] for failure in report["failures"]]
    return Reading(report["device"], report["versions"], failures), report["rows"]


def read_sweep(text: str) -> Reading:
    """A block that lacks a layer is left out."""
    reading, rows = _read_report(text)
    layers: dict[tuple[str, str, str, int], dict[tuple[int, int], float]] = {}
    for row in rows:
        for name in (name for name in row if name not in LABELS):
            block = layers.setdefault((row["case"], row["model"], name, row["m"]), {})
            block[row["n"], row["k"]] = row[name]
    for (case, model, name, tokens), block in layers.items():
        if all(shape in block for shape in SHAPES[model]):
            reading.at(f"{case}/{model}/{name}", tokens).extend(block[shape] for shape in SHAPES[model])
    return reading


def read_experts(text: str) -> Reading:
    """A peer's best variant counts."""
    reading, rows = _read_report(text)
    for row in rows:
        best = reading.at(f"{row['format']}/{row['model']}/{row['peer']}", row["m"])
        best[:] = [min([row["us"], *best])]
    return reading


def read_llama_block(text: str) -> Reading:
    reading = Reading(text.partition(",")[0])
    for tokens, products, whole in re.findall(r"(?m)^ *(\d+) +([\d.]+) .* ([\d.]+) +[\d.]+$", text):
        reading.at("w4a16/llama3-8b/products", tokens).append(float(products))
        reading.at("w4a16/llama3-8b/residuals in", tokens).append(float(whole))
    return reading


def read_tensorrt_plugins(text: str) -> Reading:
    heading, ways, *lines = text.splitlines()
    reading = Reading(heading.partition(":")[0])
    for tokens, cells in re.findall(r"M=(\d+) +graph(.*)", "\n".join(lines)):
        for way, us in zip(ways.split(), re.findall(r"([\d.]+) \(", cells), strict=True):
            reading.at(f"w4a16/llama3-8b/{way}", tokens).append(float(us))
    return reading


@dataclass(frozen=True)
class Part:
    program: str
    """A Python program in this folder, whose JSON file is read, or a compiled one, whose output is."""
    arguments: Sequence[object]
    read: Callable[[str], Reading]
    most_seconds: float
    compiles: bool = False
    """Whether the program has kernels to compile first, with `--compile-only`."""

    @property
    def is_python(self) -> bool:
        return self.program.endswith(".py")


def _sweep(options: str, tokens: Sequence[int], most_seconds: float, *, compiles: bool = False) -> Part:
    return Part("sweep.py", [*options.split(), "--tokens", *tokens], read_sweep, most_seconds, compiles)


_EXPERTS = "--models qwen3-30b-a3b mixtral-8x7b gpt-oss-120b --formats 4-bit fp8 --limit 220"
_TWO_MODELS = f"--models {' '.join(TWO_MODELS)}"
_UNTUNED = "--tuning-seconds 0"

# In the order in which they run. Humming takes minutes to compile for the sweep, so the parts before it
# share the host with its compilers. Those from the sweep on have the host to themselves.
PARTS = {
    "experts": Part("experts.py", [*_EXPERTS.split(), "--tokens", *EXPERT_TOKENS], read_experts, 270),
    "fp8": _sweep(f"--cases fp8-output fp8-block {_TWO_MODELS}", FORMAT_TOKENS, 60, compiles=True),
    "w4a8": _sweep(
        f"--cases w4a8-fast w4a8 --peers cutlass-w4a8 {_TWO_MODELS} {_UNTUNED}", FORMAT_TOKENS, 40
    ),
    "portable": _sweep(f"--cases portable {_TWO_MODELS} {_UNTUNED}", FORMAT_TOKENS, 40, compiles=True),
    "tuning": _sweep("--cases w4a16 zero-points --peers", ANY_TOKENS, 150),
    "sweep": _sweep(f"--cases w4a16 zero-points {_UNTUNED}", ANY_TOKENS, 100, compiles=True),
    "block": _sweep(
        f"--cases w4a16 --models llama3-8b --peers humming marlin cublas --launches plain chained {_UNTUNED}",
        BLOCK_TOKENS,
        40,
        compiles=True,
    ),
    "model": Part("llama_block", ["w4a16", *BLOCK_TOKENS], read_llama_block, 40),
    "tensorrt": Part("tensorrt_plugins", [], read_tensorrt_plugins, 30),
}
