"""The operators of integrations/paddle, which must be installed, inside Paddle."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

paddle = pytest.importorskip("paddle")

from garfish_paddle import wi4a16_matmul, wi4a16_weight_quantize_cuda  # noqa: E402

UNITS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


@pytest.fixture(autouse=True, params=["Cpu", "Gpu"])
def place(request):
    if request.param == "Gpu":
        if not paddle.is_compiled_with_cuda():
            pytest.skip("this Paddle is built for the CPU only")
        request.getfixturevalue("on_gpu")
    paddle.set_device(request.param.lower())


def random(*shape, dtype="float16"):
    return paddle.to_tensor(np.random.default_rng(shape).normal(size=shape).astype("f4")).astype(dtype)


def floats(tensor):
    return tensor.astype("float32").numpy().astype("f8")


def test_golden_vectors():
    file = Path(os.environ.get("GARFISH_TEST_DATA", "/nonexistent")) / "operators" / "wi4a16_quantize.json"
    if not file.exists():
        pytest.skip(f"GARFISH_TEST_DATA does not hold {file.name}")
    cases = json.loads(file.read_text())
    assert cases
    for case in cases:
        # Paddle takes NumPy's uint16 for bfloat16.
        stored = np.frombuffer(bytes.fromhex(case["w"]), {"fp16": "f2", "bf16": "u2"}[case["dtype"]])
        w = paddle.to_tensor(stored.reshape(case["K"], case["N"]).copy())
        codes, scales, zeros = wi4a16_weight_quantize_cuda(w, case["group_size"])
        assert (codes.shape, codes.dtype) == ([case["N"] // 2, case["K"]], paddle.int8)
        assert (
            (scales.shape, scales.dtype)
            == (zeros.shape, zeros.dtype)
            == ([case["K"] // 128, case["N"]], w.dtype)
        )
        assert codes.numpy().tobytes().hex() == case["quant_weight"]
        assert scales.numpy().tobytes().hex() == case["scales"]
        assert not any(zeros.numpy().tobytes())


@pytest.mark.parametrize("dtype", UNITS)
@pytest.mark.parametrize("rows", [(1,), (3, 50), (0,)])
def test_matmul(dtype, rows):
    codes, scales, _ = wi4a16_weight_quantize_cuda(random(384, 38, dtype=dtype), 128)
    x, zeros = random(*rows, 384, dtype=dtype), random(3, 38, dtype=dtype)
    pairs = codes.numpy().T
    signed = np.stack([pairs << 4 >> 4, pairs >> 4], -1).reshape(3, 128, 38)
    exact = floats(x) @ (signed * floats(scales)[:, None] + floats(zeros)[:, None]).reshape(384, 38)
    y = wi4a16_matmul(x, codes, scales, zeros)
    assert (y.shape, y.dtype) == ([*rows, 38], x.dtype)
    assert np.linalg.norm(floats(y) - exact) <= 3 * UNITS[dtype] * np.linalg.norm(exact)


def test_views_are_read_as_their_values():
    w, x = random(6, 256).T, random(256, 3).T
    outputs = wi4a16_weight_quantize_cuda(w, 128)
    expected = wi4a16_weight_quantize_cuda(paddle.to_tensor(w.numpy().copy()), 128)
    np.testing.assert_array_equal(outputs[0].numpy(), expected[0].numpy())
    y = wi4a16_matmul(paddle.to_tensor(x.numpy().copy()), *expected)
    np.testing.assert_array_equal(wi4a16_matmul(x, *outputs).numpy(), y.numpy())


def test_a_static_graph_infers_shapes_and_types():
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program()):
            outputs = wi4a16_weight_quantize_cuda(paddle.static.data("w", [256, -1], "float16"), 128)
            y = wi4a16_matmul(paddle.static.data("x", [-1, 5, 256], "float16"), *outputs)
            assert [each.shape for each in (*outputs, y)] == [[-1, 256], [2, -1], [2, -1], [-1, 5, -1]]
            assert [each.dtype for each in (*outputs, y)] == [paddle.int8, *3 * [paddle.float16]]
    finally:
        paddle.disable_static()


@pytest.mark.parametrize(
    ("make", "group_size", "message"),
    [
        (lambda: random(256, 6), 0, "group_size is 0"),
        (lambda: random(256), 128, "w has 1 dimensions"),
        (lambda: random(192, 6), 128, "K = 192"),
        (lambda: random(256, 5), 128, "N = 5"),
        (lambda: random(256, 6, dtype="float32"), 128, "w must be float16 or bfloat16"),
        (lambda: paddle.full([128, 2], np.inf, "float16"), 128, "not finite"),
    ],
)
def test_quantizing_refuses(make, group_size, message):
    with pytest.raises(Exception, match=message):
        wi4a16_weight_quantize_cuda(make(), group_size)


def test_matmul_refuses():
    codes, scales, zeros = wi4a16_weight_quantize_cuda(random(256, 6), 128)
    for arguments, message in [
        ((random(2, 128), codes, scales, zeros), r"x must be \[..., 256\]"),
        ((random(2, 256), codes, scales[:1], zeros), r"scales and zeros must be \[2, 6\]"),
        ((random(2, 256), codes.astype("int32"), scales, zeros), "quant_weight must be int8"),
    ]:
        with pytest.raises(Exception, match=message):
            wi4a16_matmul(*arguments)
