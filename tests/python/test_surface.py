"""The public surface is what tests/released/ lists, and those lists only grow."""

import pickle

import pytest
import surface
from headers import CHECKOUT

import garfish


@pytest.fixture
def expect_released(tmp_path):
    def expect(name, facts):
        present = set(facts)
        released = set((CHECKOUT / "tests" / "released" / name).read_text().splitlines())
        assert sorted(released - present) == [], "programs may depend on these, so they must stay"
        (tmp_path / name).write_text("".join(f"{fact}\n" for fact in sorted(present)))
        assert sorted(present - released) == [], (
            f"to release these, copy {tmp_path / name} to tests/released/"
        )

    return expect


def test_c_functions(expect_released):
    expect_released("c_functions.txt", surface.c_functions())


def test_types(expect_released, tmp_path):
    expect_released("types.txt", surface.types(tmp_path))


def test_command_line(expect_released, command):
    expect_released("command_line.txt", surface.command_line(command))


def test_python(expect_released):
    expect_released("python.txt", surface.python(garfish))


def test_schemes_that_were_saved():
    """Version 0.1 wrote these: the first in a pickle, and the second in a layer's state_dict."""
    pickled = (
        b"\x80\x02cgarfish._core\nScheme\nq\x00)\x81q\x01(X\x03\x00\x00\x00fp8q\x02K\x80X\t\x00\x00\x00"
        b"symmetricq\x03X\r\x00\x00\x00fp8_per_groupq\x04K\x80tq\x05b."
    )
    described = "Scheme('fp8', group_size=128, input_rounding='fp8_per_group', group_outputs=128)"
    assert repr(pickle.loads(pickled)) == described


def test_what_signatures_do_not_show():
    torch = pytest.importorskip("torch")
    linear = pytest.importorskip("garfish.torch").Linear
    layer = linear.from_linear(torch.nn.Linear(128, 16, dtype=torch.bfloat16))
    assert (layer.in_features, layer.out_features, layer.dtype) == (128, 16, torch.bfloat16)
    assert layer.scheme == garfish.Scheme("w4a16", zero_kind="point")
