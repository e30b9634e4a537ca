#!/usr/bin/env python3
"""Prints the worst ratios in a file that sweep.py saved. It needs no GPU."""

import argparse
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from models import FITTED, HELD_OUT, SHAPES

UNTUNED, TUNED, CHAINED = "Garfish untuned", "Garfish", ", chained"
OUT_OF_REACH = " (below the reach of its range's winner)"

Row = dict[str, Any]
"""The microseconds of each contender by its name, beside the keys in `LABELS`."""
LABELS = ("case", "model", "n", "k", "m", "tactics")

Key = TypeVar("Key", bound=Hashable)


def launched(name: str, is_chained: bool) -> str:
    return name + CHAINED if is_chained else name


def _grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row if name not in LABELS))


def blocks_of(rows: Iterable[Row]) -> list[Row]:
    """The sums over one case's layers, for each model and M. A contender that lacks a layer has no sum."""
    return [
        {"model": model, "m": tokens}
        | {
            name: sum(row[name] for row in layers)
            for name in _names(layers)
            if all(name in row for row in layers)
        }
        for (model, tokens), layers in _grouped(rows, lambda row: (row["model"], row["m"])).items()
        if len(layers) == len(SHAPES[model])
    ]


def _pairs(rows: Sequence[Row]) -> Iterator[tuple[str, str]]:
    """Untuned Garfish with each rival, which is launched the same way if it can be."""
    names = _names(rows)
    for is_chained in (False, True):
        if (ours := launched(UNTUNED, is_chained)) in names:
            for rival in dict.fromkeys(name.removesuffix(CHAINED) for name in names):
                if rival != UNTUNED:
                    yield ours, launched(rival, is_chained and rival + CHAINED in names)


def _place(row: Row) -> str:
    return f"{row['model']} {row['n']}x{row['k']}" if "n" in row else str(row["model"])


def _print_line(label: str, cells: Iterable[str], width: int, end: str = "") -> None:
    print(f"{label:<28}", *(cell.rjust(width) for cell in cells), end)


def _print_worst(label: str, rows: Sequence[Row], ours: str, rival: str, token_counts: Sequence[int]) -> None:
    ratios = [(row[ours] / row[rival], row) for row in rows if ours in row and rival in row]
    if ratios:
        by_tokens = ([ratio for ratio, row in ratios if row["m"] == tokens] for tokens in token_counts)
        cells = (f"{max(each):.2f}" if each else "-" for each in by_tokens)
        _print_line(label, cells, 4, _place(max(ratios, key=lambda each: each[0])[1]))


def print_ratios(report: Row) -> None:
    print(f"{report['device']}: the largest ratio of times at each M, and where the largest of all is")
    for case, rows in _grouped(report["rows"], lambda row: row["case"]).items():
        token_counts = sorted({row["m"] for row in rows})
        _print_line(f"\n{case:<28}", map(str, token_counts), 4)
        for ours, rival in _pairs(rows):
            print(f"{ours} / {'tuned' if rival.removesuffix(CHAINED) == TUNED else rival}")
            kinds = _grouped(rows, lambda row: _kind_of(row["model"]))
            for kind, layers in kinds.items():
                _print_worst(f"  {kind} blocks", blocks_of(layers), ours, rival, token_counts)
                _print_worst(f"  {kind} layers", layers, ours, rival, token_counts)
    spent = ", ".join(f"{seconds:.0f} s {activity}" for activity, seconds in report["seconds"].items())
    print(f"\n{len(report['rows'])} points: {spent}")
    for case, points in report["points"].items():
        if missing := points - sum(row["case"] == case for row in report["rows"]):
            print(f"{case}: the run ended before {missing} of its {points} points")
    tactics = [tactic for row in report["rows"] for tactic in row["tactics"].values()]
    if count := sum(tactic.endswith(OUT_OF_REACH) for tactic in tactics):
        print(f"At {count} points, the tuner's winner for the range serves only larger M.")
    for (case, library), failures in _grouped(
        report["failures"], lambda row: (row["case"], row["library"])
    ).items():
        first = failures[0]
        print(
            f"{case}: {library} failed {len(failures)} times, first on {_place(first)}:", first["cause"][:300]
        )


def _kind_of(model: str) -> str:
    return "fitted" if model in FITTED else "held-out" if model in HELD_OUT else "other"


def print_times(report: Row) -> None:
    """Each block's microseconds."""
    for (case, model), rows in _grouped(report["rows"], lambda row: (row["case"], row["model"])).items():
        blocks = blocks_of(rows)
        _print_line(f"{case}, {model}", (str(block["m"]) for block in blocks), 7)
        for name in _names(blocks):
            _print_line(f"  {name}", (f"{block[name]:.1f}" if name in block else "-" for block in blocks), 7)


def print_losses(report: Row, least_ratio: float) -> None:
    for case, rows in _grouped(report["rows"], lambda row: row["case"]).items():
        for ours, rival in _pairs(rows):
            for row in rows:
                if ours in row and rival in row and row[ours] > least_ratio * row[rival]:
                    sides = (f"{name} {row[name]} {row['tactics'].get(name, '')}" for name in (ours, rival))
                    print(
                        f"{row[ours] / row[rival]:.2f} {case} {_place(row)} M={row['m']}", *sides, sep=" | "
                    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--times", action="store_true", help="print each block's times instead")
    instead.add_argument(
        "--over", type=float, metavar="RATIO", help="list the layers above it, with their tactics"
    )
    arguments = parser.parse_args()
    try:
        report = json.loads(arguments.results.read_bytes())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {arguments.results}: {error}")
    if not isinstance(report, dict) or "points" not in report:
        parser.error(f"{arguments.results} was not saved by sweep.py")
    if arguments.times:
        print_times(report)
    elif arguments.over is not None:
        print_losses(report, arguments.over)
    else:
        print_ratios(report)


if __name__ == "__main__":
    main()
