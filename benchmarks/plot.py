"""Draws each 4-bit kernel's speed-up over cuBLASLt against M, from sweep.py's file for one case and model."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

# A chained series has its plain one's colour.
COLOURS = {"Garfish": "#0b6e4f", "Humming": "#c8553d", "PyTorch int4": "#6c757d"}


def sums(rows: list[dict[str, float]], name: str) -> dict[float, float]:
    """By M, over the layers, where every layer has a time."""
    by_tokens = {row["m"]: [other for other in rows if other["m"] == row["m"]] for row in rows}
    return {
        tokens: sum(row[name] for row in layers)
        for tokens, layers in by_tokens.items()
        if all(name in row for row in layers)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the SVG file to write")
    arguments = parser.parse_args()
    rows = json.loads(arguments.results.read_text())["rows"]
    baseline = sums(rows, "cuBLASLt bf16")

    # With these, the same results give the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "garfish"})
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for kernel, colour in COLOURS.items():
        for name, style in ((kernel, "o-"), (f"{kernel}, chained", "--")):
            if times := sums(rows, name):
                speed_ups = [baseline[tokens] / us for tokens, us in times.items()]
                axes.plot(list(times), speed_ups, style, color=colour, markersize=4, label=name)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(baseline), [str(tokens) for tokens in baseline])
    axes.set(xlabel="Tokens (M)", ylabel="Speed-up over cuBLASLt bf16", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(arguments.output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
