import os
from pathlib import Path

import pytest
import torch

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets that STEELBLOCKS_DATA names."""
    if not os.environ.get("STEELBLOCKS_DATA"):
        pytest.skip("STEELBLOCKS_DATA is not set")
    return Path(os.environ["STEELBLOCKS_DATA"]).resolve(strict=True)
