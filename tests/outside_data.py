"""Answers from outside the project, in the folder that GARFISH_TEST_DATA names. A clone may lack them."""

import os
from pathlib import Path

import pytest


def _find(relative_path):
    folder = os.environ.get("GARFISH_TEST_DATA")
    return Path(folder, relative_path) if folder and Path(folder, relative_path).exists() else None


def outside_data(relative_path):
    """A file or a folder. The test is skipped without it."""
    return _find(relative_path) or pytest.skip(f"GARFISH_TEST_DATA has no {relative_path}")


def outside_models(relative_path):
    """The models in a folder, as the values of a test's parameter."""
    folder = _find(relative_path)
    configs = sorted(folder.glob("*/config.json")) if folder else []
    models = [pytest.param(config.parent, id=config.parent.name) for config in configs]
    skip = pytest.mark.skip(f"GARFISH_TEST_DATA has no {relative_path}")
    return models or [pytest.param(None, marks=skip)]
