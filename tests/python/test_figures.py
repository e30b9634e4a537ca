"""The parts of benchmarks/figures.py that need no GPU."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PAGE = CHECKOUT / "docs" / "performance.md"
OURS, HUMMING = "Garfish untuned, chained", "Humming, chained"
BLOCK_OUTPUT = """A GPU, w4a16 g128
    M  products  with the gate  ratio  residuals out  ratio   residuals in  ratio
    1      10.0           11.0  1.100           12.0  1.200           13.0  1.300
"""
PLUGINS_OUTPUT = """A GPU: us for a block, and over forward's
                      forward     GarfishLinear          constant         repacking
M=16  calls      10.0 (1.000)      10.0 (1.000)      10.0 (1.000)      90.0 (9.000)
M=16  graph      20.0 (1.000)      21.0 (1.050)      22.0 (1.100)      50.0 (2.500)
"""


@pytest.fixture
def module(monkeypatch):
    """Imports a module of benchmarks/."""
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks")
    return importlib.import_module


def cells(lines, label):
    row = next(line for line in lines if line.startswith(f"| {label} |"))
    return [cell.strip() for cell in row.split("|")[2:-1]]


def test_the_page_and_the_plot_are_of_the_saved_figures(module):
    figures = module("figures").load(CHECKOUT / "benchmarks" / "figures.json")
    tables, page = module("figure_tables"), PAGE.read_text()
    assert page == tables.fill_page(page, figures), "run scripts/figures --write-only"
    assert len(page.splitlines()) <= 200
    if lines := tables.speed_ups(figures):
        assert str(lines) in PAGE.with_name(tables.PLOT).read_text()


def test_a_page_that_lacks_a_mark_is_refused(module):
    page = PAGE.read_text().replace("<!-- end -->\n", "", 1)
    with pytest.raises(ValueError, match="scripts/figures: machines"):
        module("figure_tables").fill_page(page, {})


def test_a_ratio_is_the_worst_of_all_models_and_unknown_if_one_lacks_a_layer(module):
    models = module("models")
    ours = {"qwen3-32b": [9, 9, 9, 9], "phi-4": [2, 15, 3, 4]}
    rows = [
        {"case": "w4a16", "model": model, "n": n, "k": k, "m": tokens, OURS: us, HUMMING: 10, "tactics": {}}
        for model in models.FITTED + models.HELD_OUT
        for (n, k), us in zip(models.SHAPES[model], ours.get(model, [5] * 4), strict=True)
        for tokens in (1, 3)
    ]
    del rows[-1][HUMMING]
    report = {"device": "A GPU", "versions": {}, "failures": [], "rows": rows}
    figures = {"sweep": vars(module("figure_parts").read_sweep(json.dumps(report)))}
    table = module("figure_tables").PLACES["any model"](figures)
    assert cells(table, "**Symmetric**, fitted blocks over Humming")[:3] == ["0.90", "0.90", "-"]
    assert cells(table, "The other blocks over Humming")[:2] == ["0.60", "-"]
    assert cells(table, "Single layers over Humming")[:2] == ["1.50", "-"]


def test_a_block_is_the_sum_of_its_layers(module):
    times = {OURS: {"1": [1, 2, 3, 4.04], "16": [25, 25, 25, 24.96]}, "cuBLASLt bf16": {"1": [10.04] * 4}}
    figures = {"block": {"times": {f"w4a16/llama3-8b/{name}": each for name, each in times.items()}}}
    tables = module("figure_tables")
    assert cells(tables.PLACES["block"](figures), "Garfish, chained")[:3] == ["10.0", "100", "-"]
    assert tables.speed_ups(figures) == {"Garfish, chained": {1: 4.0}}


def test_experts_face_the_best_variant_of_the_best_peer(module):
    times = [(1, "garfish", 10), (1, "humming", 40), (1, "triton", 20), (1, "triton", 25)]
    times += [(16, "garfish", 30), (16, "humming", 60)]
    rows = [
        {"model": "qwen3-30b-a3b", "format": "fp8", "m": m, "peer": peer, "us": us} for m, peer, us in times
    ]
    report = {"device": "A GPU", "versions": {}, "failures": [], "rows": rows}
    figures = {"experts": vars(module("figure_parts").read_experts(json.dumps(report)))}
    table = module("figure_tables").PLACES["experts"](figures)
    assert cells(table, "FP8 in blocks")[:2] == ["10.0 (0.50)", "30.0 (-)"]


class Machine:
    """A folder with a copy of the page, and scripts that stand for the compiled programs."""

    def __init__(self, folder):
        self.folder, self.page = folder, Path(shutil.copy(PAGE, folder))
        self.program("nvidia-smi", "1.2")

    def program(self, name, output, ending=""):
        (self.folder / name).write_text(f"#!/bin/sh\ncat <<'END'\n{output}\nEND\n{ending}\n")
        (self.folder / name).chmod(0o755)

    def run(self, *options):
        places = ["--programs", ".", "--logs", "logs", "--results", "figures.json", "--page", self.page]
        command = [sys.executable, CHECKOUT / "benchmarks" / "figures.py", *places, *options]
        environment = {"PATH": f"{self.folder}:/usr/bin:/bin"}
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)

    def row(self, label):
        return cells(self.page.read_text().splitlines(), label)


def test_a_part_that_fails_spares_the_others_and_can_be_measured_again(tmp_path):
    machine = Machine(tmp_path)
    machine.program("llama_block", "", "echo no memory >&2; exit 1")
    machine.program("tensorrt_plugins", PLUGINS_OUTPUT)
    result = machine.run("--parts", "model", "tensorrt")
    assert result.returncode == 1
    assert "no memory" in result.stdout
    assert result.stderr.endswith("--parts model\n")
    assert machine.row("The whole block")[0] == "-"

    machine.program("llama_block", BLOCK_OUTPUT)
    assert machine.run("--parts", "model").returncode == 0
    (tmp_path / "llama_block").unlink()
    assert machine.run("--parts", "model").returncode == 1
    assert [machine.row(label)[0] for label in ("The four products", "The whole block")] == ["10.0", "13.0"]
    assert machine.row("Groupwise, packing on each call") == ["-", "2.50", "-"]
    assert "A GPU with driver 1.2" in machine.page.read_text()


def test_a_part_that_hangs_is_stopped_and_keeps_what_it_had(tmp_path):
    machine = Machine(tmp_path)
    machine.program("llama_block", BLOCK_OUTPUT, "exec sleep 600")
    result = machine.run("--parts", "model", "tensorrt", "--deadline", "2")
    assert "it was stopped" in result.stdout
    assert "the deadline came before its turn" in result.stdout
    assert machine.row("The four products")[0] == "10.0"
