"""The options that choose a scheme and a layer's parts, in bench and tune."""

import json

import pytest

BENCH = ("bench", "--shape", "144x384", "--m", 2)


@pytest.mark.parametrize(
    ("options", "described"),
    [
        ("w4a16 --zero-kind offset --act-order", "w4a16 g128 offset"),
        ("w4a8 --zero-kind point --input-rounding fp8_static --pre-scale --bias", "w4a8 g128 zp x-static"),
        ("w4a8-fast --zero-kind point --group-size 256", "w4a8-fast g256 zp"),
        ("fp8 --scale-per block --rounded-input", "fp8 128x128 x-g128"),
        ("fp8a16 --scale-per tensor --dtype f16", "fp8a16 tensor"),
        ("nvfp4 --rounded-input", "nvfp4"),
        ("mxfp4a16", "mxfp4a16"),
    ],
)
def test_each_scheme_is_tuned_and_timed(garfish, options, described):
    layer = ["--scheme", *options.split()]
    garfish("tune", *BENCH[1:], *(option for option in layer if option != "--rounded-input"))
    table = garfish(*BENCH, *layer)
    assert f"  {described}  " in table
    assert "result for 1 of 1" in table


@pytest.mark.parametrize(("calls", "key"), [("plain", "us"), ("chained", "chained_us")])
def test_one_column_alone(on_each_device, calls, key):
    (row,) = json.loads(on_each_device(*BENCH, "--only", calls, "--json"))["rows"]
    assert [name for name in ("us", "chained_us", "cublas_us") if row[name] is not None] == [key]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("w4a16 --scale-per block", "w4a16 weights have no --scale-per"),
        ("fp8a16 --input-rounding fp8_per_token", "fp8a16 weights have no --input-rounding"),
        ("nvfp4 --group-size 32", "nvfp4 weights have no --group-size"),
        ("fp8 --zero-kind point", "fp8 weights have no --zero-kind"),
        ("fp8 --group-size 64", "group size 64"),
        ("bf16 --act-order", "input order"),
        ("w4a16 --rounded-input", "round"),
    ],
)
def test_options_that_do_not_fit_the_scheme(garfish, options, words):
    assert words in garfish.error(*BENCH, "--scheme", *options.split())
