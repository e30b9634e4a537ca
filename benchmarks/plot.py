"""Draws the speed-up of each 4-bit kernel over dense weights, against the number of tokens."""

from pathlib import Path

import matplotlib
from figure_parts import BLOCK_TOKENS
from figure_tables import DENSE
from matplotlib.figure import Figure

COLOURS = {"Garfish": "#0b6e4f", "Humming": "#c8553d", "Marlin": "#6c757d"}


def draw(speed_ups: dict[str, dict[int, float]], file: Path) -> None:
    # With these, the same results give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "garfish"})
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, line in speed_ups.items():
        kernel, launch = label.split(", ")
        style = "o-" if launch == "plain" else "o--"
        axes.plot(list(line), list(line.values()), style, color=COLOURS[kernel], markersize=4, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xticks(BLOCK_TOKENS, [str(tokens) for tokens in BLOCK_TOKENS])
    axes.set(xlabel="Tokens (M)", ylabel=f"Speed-up over {DENSE}", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    # The description lets a test see that the plot is of the saved figures.
    figure.savefig(file, metadata={"Date": None, "Creator": None, "Description": str(speed_ups)})
