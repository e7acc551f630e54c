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


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def instruction_set(request, monkeypatch):
    """Runs a test on each build of the CPU kernels that this processor can run, on three threads."""
    from steelblocks import cpu

    if cpu.INSTRUCTION_SETS.index(request.param) > cpu.INSTRUCTION_SETS.index(cpu.INSTRUCTION_SET):
        pytest.skip(f"this processor has no {request.param}")
    for name, kernel in vars(cpu.load(request.param)).items():
        if not name.startswith("_"):
            monkeypatch.setattr(cpu.native, name, kernel)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield request.param
    torch.set_num_threads(threads)
