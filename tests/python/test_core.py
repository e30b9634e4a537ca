import gc
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import ROUNDING_SCHEMES, SCHEMES, assert_linear, gaussian

import garfish

PARTS = ("scales", "zeros", "pre_scale", "bias", "channel_scale", "input_order")


@pytest.fixture
def weights():
    return garfish.quantize(gaussian(37, 256), bias=gaussian(37))


@pytest.fixture
def layer(weights):
    return garfish.Linear(weights, "f16")


@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
def test_quantizes_and_multiplies(scheme):
    dense, x = gaussian(150, 384), gaussian(2, 3, 384)
    weights = garfish.quantize(dense, scheme, bias=gaussian(150))
    assert (weights.scheme, weights.outputs, weights.inputs, weights.device) == (scheme, 150, 384, "cpu")
    assert np.linalg.norm(np.asarray(weights.dequantize()) - dense) < 0.15 * np.linalg.norm(
        dense.astype("f4")
    )
    assert_linear(garfish.Linear(weights, "f16")(x), x, weights)


@pytest.mark.parametrize("scheme", SCHEMES + ROUNDING_SCHEMES, ids=repr)
def test_weights_survive_packing_and_numpy(scheme):
    weights, x = garfish.quantize(gaussian(21, 131), scheme, input_scale=1), gaussian(3, 131)
    layer = garfish.Linear(weights, "f16")
    unpacked = layer.weights()
    parts = {name: np.array(part) for name in PARTS if (part := getattr(unpacked, name)) is not None}
    rebuilt = garfish.Weights(scheme, np.array(unpacked.codes), **parts, inputs=131)
    np.testing.assert_array_equal(rebuilt.dequantize(), weights.dequantize())
    np.testing.assert_array_equal(garfish.Linear(rebuilt, "f16")(x), layer(x))


@pytest.mark.parametrize(
    ("scheme", "input_scale", "rounded"),
    [
        (garfish.Scheme("fp8", input_rounding="fp8_static"), 0.25, 112),  # FP8 ends at 448.
        (garfish.Scheme("fp8", input_rounding="fp8_static"), 1, 288),  # It has steps of 32 there.
        (garfish.Scheme("nvfp4"), 1, 288),  # 6 times a scale of 50, which becomes 48.
        (garfish.Scheme("fp8"), 1, 300),
        (garfish.Scheme("fp8", input_rounding="fp8_per_group"), 1, 300),
        (garfish.Scheme("fp8", input_rounding="fp8_per_group_pow2"), 1, 288),  # Its scale is 1.
    ],
)
def test_activations_are_rounded_as_the_scheme_says(scheme, input_scale, rounded):
    weights = garfish.quantize(np.eye(1, 128, dtype="f2"), scheme, input_scale=input_scale)
    y = garfish.Linear(weights, "f16")(300 * np.eye(1, 128, dtype="f2"))
    weight = np.asarray(weights.dequantize())[0, 0]
    assert np.asarray(y).item() == pytest.approx(rounded * weight, rel=2**-9)


def test_every_part_means_what_it_says():
    weights = garfish.Weights(
        garfish.Scheme("w4a16", group_size=0, zero_kind="point"),
        np.array([[0x2F, 0x03]], np.int8),  # -1, 2 and 3
        scales=np.float16([[0.5]]),
        zeros=np.int8([[1]]),
        pre_scale=np.float16([1, 2, 4]),
        bias=np.float16([100]),
        channel_scale=np.float32([3]),
        input_order=np.int32([2, 0, 1]),
        inputs=3,
    )
    assert np.asarray(weights.dequantize()).tolist() == [[-3, 1.5, 3]]
    assert np.asarray(garfish.Linear(weights, "f16")(np.float16([1, 1, 1]), alpha=2)).tolist() == [124]


def test_dense_weights_may_be_transposed():
    values, x = gaussian(40, 24).astype("f4"), gaussian(5, 40).astype("f4")
    layer = garfish.Linear(garfish.Weights("f32", values.T), "f32")
    np.testing.assert_allclose(layer(x), x @ values, atol=1e-5)


def test_weights_view_their_arrays_and_keep_them_alive():
    values = gaussian(4, 8)
    codes, alive = garfish.Weights("f16", values).codes, weakref.ref(values)
    assert np.shares_memory(np.from_dlpack(codes), values)
    assert not np.from_dlpack(codes).flags.writeable
    del values
    gc.collect()
    np.testing.assert_array_equal(codes, gaussian(4, 8))
    del codes
    assert alive() is None


def test_reads_and_writes_views_in_place(layer, weights):
    x, whole = gaussian(2, 3, 512)[..., ::2], np.zeros((2, 3, 50), np.float16)
    x.flags.writeable = False
    out = whole[..., 5:42]
    assert layer(x, out=out, workspace=np.empty(layer.workspace_size(6), np.uint8)) is out
    assert_linear(out, x, weights)
    assert not whole[..., :5].any()
    assert not whole[..., 42:].any()


@pytest.mark.parametrize("shape", [(256,), (0, 256), (2, 0, 256), (1, 1, 1, 256)])
def test_leading_dimensions_are_kept(layer, shape):
    y = layer(np.ones(shape, np.float16))
    assert (y.shape, y.dtype, y.device) == ((*shape[:-1], 37), "f16", "cpu")
    assert np.from_dlpack(y).shape == y.shape


def test_slices_and_shards_make_up_the_whole(weights):
    x, whole = gaussian(3, 256), np.asarray(weights.dequantize())
    rows = [weights.shard("outputs", rank, 3).dequantize() for rank in range(3)]
    np.testing.assert_array_equal(np.concatenate(rows), whole)
    for begin, end in ((0, 77), (77, 256)):
        part = weights.slice("inputs", begin, end)
        np.testing.assert_array_equal(part.dequantize(), whole[:, begin:end])
        assert (part.bias is None) == (begin > 0)
        assert_linear(garfish.Linear(part, "f16")(x[:, begin:end]), x[:, begin:end], part)


def test_fused_layers_keep_their_weights():
    parts = [garfish.quantize(gaussian(rows, 64) * rows, "nvfp4a16") for rows in (3, 20)]
    joined = np.concatenate([part.dequantize() for part in parts])
    np.testing.assert_array_equal(garfish.fuse(parts).dequantize(), joined)
    with pytest.raises(ValueError, match="cannot fuse layers 0 and 1"):
        garfish.fuse([parts[0], garfish.quantize(gaussian(3, 64))])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": [1.0] * 256}, TypeError, "x must be an array .* list"),
        ({"x": np.ones((2, 256))}, ValueError, "x has 64-bit elements"),
        ({"x": np.ones((2, 256), "f4")}, ValueError, "x is f32 but must be f16"),
        ({"x": gaussian(2, 255)}, ValueError, r"x is \[2, 255\] but must be \[2, 256\]"),
        ({"x": gaussian(2, 256)[::-1]}, ValueError, "x has a negative stride"),
        ({"x": gaussian(2, 3, 256)[:, :2]}, ValueError, "rows of x are not evenly spaced"),
        ({"x": np.array(1, "f2")}, ValueError, "x has no dimensions"),
        ({"out": gaussian(1, 2, 37)}, ValueError, r"out is \[1, 2, 37\] .* must be \[2, 37\] of f16 on cpu"),
        ({"out": np.broadcast_to(gaussian(2, 37), (2, 37))}, ValueError, "out is read-only"),
        ({"workspace": gaussian(9)}, ValueError, "workspace must be a contiguous array of uint8"),
    ],
)
def test_a_bad_call_names_the_argument(layer, arguments, error, message):
    with pytest.raises(error, match=message):
        layer(**{"x": gaussian(2, 256), **arguments})


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda _: garfish.Scheme("w3a16"), ValueError, "w3a16"),
        (lambda _: garfish.Scheme("w4a16", zero_kind="a\n"), ValueError, r"zero_kind is 'a\\n' .* point"),
        (lambda _: garfish.quantize(gaussian(4, 8), method="best"), ValueError, "method is 'best'"),
        (lambda _: garfish.quantize(gaussian(2, 4, 8)), ValueError, "dense .* must be 2-dimensional"),
        (lambda _: garfish.quantize(gaussian(4, 8), bias=gaussian(5)), ValueError, "bias"),
        (lambda _: garfish.quantize(gaussian(4, 8) * np.inf), ValueError, "not finite"),
        (
            lambda _: garfish.quantize(gaussian(4, 8), garfish.Scheme("w4a16", group_size=3)),
            NotImplementedError,
            "group size 3",
        ),
        (lambda w: garfish.Weights("w4a16", w.codes), ValueError, "scales"),
        (
            lambda w: garfish.Weights("w4a16", w.codes, scales=w.scales, inputs=300),
            ValueError,
            "inputs is 300",
        ),
        (lambda w: garfish.Weights("w4a16", w.codes, scales=w.scales, bias=gaussian(0)), ValueError, "bias"),
        (lambda _: garfish.quantize(gaussian(4, 8), "nvfp4", input_scale=-1), ValueError, "input.scale"),
        (
            lambda _: garfish.Linear(garfish.quantize(gaussian(4, 8), "nvfp4"), "f16"),
            ValueError,
            "not been set",
        ),
        (lambda w: w.slice("rows", 0, 1), ValueError, "axis is 'rows'"),
        (lambda w: w.shard("inputs", 2, 2), ValueError, "rank"),
        (lambda w: garfish.Linear(w, "float16"), ValueError, "dtype is 'float16'"),
        (lambda w: garfish.Linear(w, "f16", "cuda:99"), RuntimeError, "cuda:99"),
        (lambda w: np.asarray(w.dequantize("bf16")), TypeError, "NumPy cannot view .* bf16"),
        (lambda _: garfish.Checkpoint("/no/such/caf\udce9"), OSError, "/no/such/caf"),
    ],
)
def test_other_errors_name_their_cause(weights, attempt, error, message):
    with pytest.raises(error, match=message):
        attempt(weights)


@pytest.mark.parametrize("scheme", [*SCHEMES, garfish.Scheme("fp8", input_rounding="fp8_static")], ids=repr)
def test_schemes_are_values(scheme):
    assert {scheme, pickle.loads(pickle.dumps(scheme)), eval(repr(scheme), vars(garfish))} == {scheme}
    assert scheme not in (garfish.Scheme("bf16"), None)


def test_calls_release_the_gil():
    """With so long a switch interval, the main thread runs only when the worker lets go of the lock."""
    dense, x = gaussian(1024, 1024), gaussian(256, 1024)
    layer = garfish.Linear(garfish.quantize(dense, method="absmax"), "f16")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        for call in (lambda: layer(x), lambda: garfish.quantize(dense)):
            main_ran, seen = [], []

            def work(call=call, main_ran=main_ran, seen=seen):
                seen.append(any(call() and main_ran for _ in range(200)))

            worker = threading.Thread(target=work)
            worker.start()
            main_ran.append(True)
            worker.join()
            assert seen == [True]
    finally:
        sys.setswitchinterval(interval)


def test_threads_share_a_layer(layer):
    inputs = [gaussian(rows, 256) for rows in range(1, 20)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(layer, inputs), strict=True):
            np.testing.assert_array_equal(y, layer(x))


def test_tuning_reaches_later_layers(weights, tmp_path):
    cache = tmp_path / "tuning.json"
    report = garfish.tune(garfish.Linear(weights, "f16", cache=cache), max_tokens=2, budget_seconds=60)
    assert report.complete
    assert report.saved
    assert report.ranges[-1].last_tokens >= 2
    assert cache.exists()
    tuned = garfish.Linear(weights, "f16", cache=cache)
    assert [tuned.tactic(each.last_tokens) for each in report.ranges] == [
        each.tactic for each in report.ranges
    ]


def test_warnings_are_pythons(weights, tmp_path):
    (tmp_path / "tuning.json").write_text("{")
    with pytest.warns(RuntimeWarning, match="tuning.json"):
        garfish.Linear(weights, "f16", cache=tmp_path / "tuning.json")


def test_checkpoint(command, tmp_path):
    command("sample-model", "-o", tmp_path / "dense", "--hidden-size", 64, "--blocks", 1)
    command("quantize", tmp_path / "dense", "-o", tmp_path / "checkpoint")
    checkpoint = garfish.Checkpoint(tmp_path / "checkpoint")
    assert len(checkpoint.layers) == 7
    assert "model.norm.weight" in checkpoint.tensor_names
    assert checkpoint.tensor("model.norm.weight").shape == (64,)
    with pytest.raises(ValueError, match="no linear layer 'up'"):
        checkpoint.weights("up")

    weights, x = checkpoint.weights("model.layers.0.mlp.up_proj"), gaussian(3, 64)
    del checkpoint
    assert_linear(garfish.Linear(weights, "f16")(x), x, weights)


def test_the_core_imports_no_array_library():
    program = "import sys, garfish; assert not {'numpy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_package_runs_the_command():
    result = subprocess.run([sys.executable, "-m", "garfish", "--version"], capture_output=True, text=True)
    assert garfish.__version__ in result.stdout
