import importlib.util
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from steelblocks import backends, use_backend


@pytest.fixture
def device(monkeypatch):
    """Where the CUDA back end runs, with that back end chosen: a GPU, or the host when test_build.py has set it up."""
    if "STEELBLOCKS_CUDA_EMULATOR" not in os.environ:
        with use_backend("cuda"):
            yield torch.device("cuda")
        return
    if "steelblocks._cuda" not in sys.modules:
        spec = importlib.util.spec_from_file_location("steelblocks._cuda", os.environ["STEELBLOCKS_CUDA_EMULATOR"])
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(backends, "candidates", lambda *_: ("cuda",))
    yield torch.device("cpu")
