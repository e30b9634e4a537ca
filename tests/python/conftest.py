"""The package must be importable: installed, or with build/python on PYTHONPATH."""

import pytest

pytest.register_assert_rewrite("samples", "sample_experts", "small_models")


@pytest.fixture(scope="session")
def command(garfish):
    """Here `garfish` is the package."""
    return garfish


@pytest.fixture(scope="session")
def gpu(on_gpu):
    return "cuda:0"


@pytest.fixture(params=["Cpu", "Gpu"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "Gpu" else "cpu"


@pytest.fixture(scope="session")
def real_checkpoint(command, real_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real") / "model-w4a16"
    command("quantize", real_model, "-o", folder, "--method", "minmax")
    return folder
