"""The parts of benchmarks/sweep.py that need no GPU, and what it needs of the package."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from samples import assert_linear, gaussian

import garfish

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
MODELS = runpy.run_path(BENCHMARKS / "models.py")
OURS, PEER = "Garfish untuned, chained", "Humming, chained"


def test_tunes_only_the_ranges_of_the_listed_tokens():
    layer = garfish.Linear(garfish.quantize(gaussian(37, 256)), "f16")
    report = garfish.tune(layer, tokens=[20, 3], max_tokens=1, budget_seconds=60)
    assert report.complete
    assert [each.last_tokens for each in report.ranges] == [4, 24]
    with pytest.raises(ValueError, match="cannot tune for 0 rows"):
        garfish.tune(layer, tokens=[0])


def test_portable_layers_are_right_and_tuned_apart(tmp_path):
    weights, x, cache = garfish.quantize(gaussian(37, 256)), gaussian(3, 256), tmp_path / "tuning.json"
    layer = garfish.Linear(weights, "f16", portable=True, cache=cache)
    assert_linear(layer(x), x, weights)
    garfish.tune(layer, tokens=[1], budget_seconds=60)
    assert "portable" in cache.read_text()


def test_the_sweep_has_the_commands_models(command):
    refusal = command.error("bench", "--model", "unknown")
    assert f"must be {', '.join(MODELS['SHAPES'])}, " in refusal
    assert all(len(layers) == 4 for layers in MODELS["SHAPES"].values())
    assert MODELS["SHAPES"]["llama3-8b"][3] == (4096, 14336)


def test_no_held_out_layer_is_a_fitted_one():
    fitted, held_out = (
        {shape for model in MODELS[kind] for shape in MODELS["SHAPES"][model]}
        for kind in ("FITTED", "HELD_OUT")
    )
    assert held_out
    assert fitted.isdisjoint(held_out)


def report_lines(tmp_path, rows, *options):
    file = tmp_path / "sweep.json"
    file.write_text(
        json.dumps({"device": "A GPU", "seconds": {}, "failures": [], "rows": rows, "points": {"w4a16": 12}})
    )
    text = subprocess.check_output(
        [sys.executable, BENCHMARKS / "sweep_report.py", file, *options], text=True
    )
    return [" ".join(line.split()) for line in text.splitlines()]


def test_reports_the_worst_of_whole_blocks_and_of_layers(tmp_path):
    def block(model, tokens, times):
        return [
            {
                "case": "w4a16",
                "model": model,
                "n": n,
                "k": k,
                "m": tokens,
                OURS: us,
                PEER: 10,
                "tactics": {OURS: "t"},
            }
            for (n, k), us in zip(MODELS["SHAPES"][model], times, strict=False)
        ]

    unfinished = block("phi-4", 16, [30])
    rows = block("llama3-8b", 1, [5, 6, 7, 10]) + block("phi-4", 1, [8, 12, 8, 8]) + unfinished
    assert report_lines(tmp_path, rows)[2:] == [
        "w4a16 1 16",
        f"{OURS} / {PEER}",
        "fitted blocks 0.70 - llama3-8b",
        "fitted layers 1.00 - llama3-8b 4096x14336",
        "held-out blocks 0.90 - phi-4",
        "held-out layers 1.20 3.00 phi-4 7680x5120",
        "",
        "9 points:",
        "w4a16: the run ended before 3 of its 12 points",
    ]
    assert report_lines(tmp_path, rows, "--over", "1.5") == [
        f"3.00 w4a16 phi-4 7680x5120 M=16 | {OURS} 30 t | {PEER} 10"
    ]
