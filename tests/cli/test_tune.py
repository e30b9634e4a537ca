"""tune, and the cache that the other commands read."""

import json
import os
import re
import subprocess

import pytest

LAYER = ("--shape", "256x512")
TUNE = ("tune", *LAYER, "--max-m", 2)


def counts(report):
    """The ranges that were tuned, and those that were found in the cache."""
    return tuple(map(int, re.search(r"Tuned (\d+) ranges? in .* found (\d+) in", report).groups()))


def is_tuned(garfish, *options):
    return [
        row["tuned"] for row in json.loads(garfish("bench", *LAYER, "--m", "2,3", "--json", *options))["rows"]
    ]


def test_a_second_process_tunes_nothing_and_uses_the_result(on_each_device):
    assert counts(on_each_device(*TUNE)) == (2, 0)
    again = on_each_device(*TUNE)
    assert counts(again) == (0, 2)
    tactic = re.search(r"^ *2 .* cached +(.*)", again, re.MULTILINE)[1]
    table = on_each_device("bench", *LAYER, "--m", "2,3")
    assert tactic in table
    assert "Tuned: the cache had a result for 1 of 2 rows" in table


def test_options_that_choose_what_is_tuned(garfish):
    garfish(*TUNE)
    assert counts(garfish(*TUNE, "--retune")) == (2, 0)
    assert counts(garfish("tune", *LAYER, "--max-m", 3)) == (1, 2)
    assert is_tuned(garfish) == [True, True]
    assert is_tuned(garfish, "--batch-invariant") == [False, False]
    assert "Untuned" in garfish("bench", *LAYER, "--m", 1, "--untuned")


def test_listed_token_counts_are_tuned_alone(garfish):
    assert counts(garfish("tune", *LAYER, "--m", "3,16")) == (2, 0)
    assert is_tuned(garfish) == [False, True]
    assert "excludes" in garfish.error(*TUNE, "--m", 1)


def test_a_checkpoint_has_each_shape_tuned(garfish, checkpoint):
    report = garfish("tune", checkpoint, "--max-m", 1, "--verbose")
    assert counts(report) == (3, 0)
    assert "37 x 256, w4a16 g128 zp, f16 activations" in report
    assert "x 256, f16, f16 activations" in report
    assert re.search(r"Time +Workspace +TFLOP/s +Candidate\n1 +[\d.]+ +[\d.]+ kB +[\d.e-]+ +\S+ dot", report)
    assert "result for 2 of 2" in garfish("bench", "--model", checkpoint, "--m", 1)


def test_a_spent_budget_is_said(garfish, cache):
    report = garfish(*TUNE, "--budget", 0)
    assert counts(report) == (0, 0)
    assert "give a larger --budget" in report
    assert not cache.exists()


@pytest.mark.parametrize("scheme", ["f32", "tf32", "f16", "bf16"])
def test_dense_schemes(garfish, scheme):
    garfish(*TUNE, "--scheme", scheme)
    assert is_tuned(garfish, "--scheme", scheme) == [True, False]


def test_where_the_cache_is(garfish, tmp_path):
    def tune_with(*options, **variables):
        environment = {name: str(value) for name, value in variables.items()}
        result = garfish.attempt(*TUNE, *options, env=environment)
        assert result.returncode == 0, result.stderr
        return result

    tune_with(HOME=tmp_path / "home")
    tune_with(HOME=tmp_path / "unused", XDG_CACHE_HOME=tmp_path / "xdg")
    tune_with(XDG_CACHE_HOME=tmp_path / "unused", GARFISH_CACHE=tmp_path / "variable")
    tune_with("--cache", tmp_path / "argument", GARFISH_CACHE=tmp_path / "unused")
    for file in ("home/.cache/garfish/tuning.json", "xdg/garfish/tuning.json", "variable", "argument"):
        assert len(json.loads((tmp_path / file).read_text())["entries"]) == 1
    assert not (tmp_path / "unused").exists()
    assert "Not saved" in tune_with().stdout
    assert "Not saved" in tune_with("--cache", tmp_path / "argument" / "below-a-file").stdout


def test_a_truncated_cache_costs_a_message(garfish, cache):
    garfish(*TUNE)
    os.truncate(cache, cache.stat().st_size // 2)
    result = garfish.attempt("bench", *LAYER, "--m", 1)
    assert result.returncode == 0
    assert result.stderr.count("warning: ignoring the tuning cache") == 1
    assert counts(garfish(*TUNE)) == (2, 0)
    assert counts(garfish(*TUNE)) == (0, 2)


def test_eight_processes_tune_into_one_cache(garfish, cache):
    commands = [garfish.command("tune", "--shape", f"{16 * n}x4096", "--max-m", 1) for n in range(1, 9)]
    processes = [subprocess.Popen([*command, "--budget", "100"]) for command in commands]
    assert [process.wait() for process in processes] == [0] * 8
    assert len(json.loads(cache.read_text())["entries"]) == 8


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tune --max-m 65537", "--max-m"),
        ("tune --budget -1", "--budget"),
        ("tune --scheme f16 --dtype bf16", "activations are bf16 but must be f16"),
        ("tune --budget nan", "--budget"),
        ("tune --scheme f16 --group-size 32", "no --group-size"),
        ("tune no-such-model", "or a checkpoint's folder"),
    ],
)
def test_bad_arguments(garfish, arguments, cause):
    assert cause in garfish.error(*arguments.split())
