import pytest

pytest.register_assert_rewrite("model_files")

from model_files import write_model  # noqa: E402


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def checkpoint(garfish, model, tmp_path):
    garfish("quantize", model, "-o", tmp_path / "checkpoint", "--method", "minmax")
    return tmp_path / "checkpoint"
