"""The imports and paths that a released manual has shown stay where they were."""

import pkgutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NAMES = {
    "steelblocks": "ConvBnAct DLKA DeformConv2d ECA LWGA RepConv SDEP SobelStem accelerate create_model deform_conv2d "
    "deploy list_models load portable_onnx use_backend",
    "steelblocks.models": "Switches",
    "steelblocks.ops.deform_conv": "reference",
    "steelblocks.harness.checkpoint": "Checkpoint read_checkpoint write_checkpoint",
    "steelblocks.harness.predict": "predict",
    "steelblocks.integrations.ultralytics": "EXAMPLE register",
}
PATHS = {
    "benchmarks": "ablations.py chart.py gpu_check.sh",
    "csrc": "binding.h cuda",
    "csrc/cpu": "activation.h gate.cpp matmul.h parallel.h partial_sums.h pixel_blocks.h simd.h statistics.h",
    "examples": "draw_scratch.py",
    "kernels": "activation.py division.py dot.py gate.py launch.py statistics.py tiles.py",
    "steelblocks": "bench/cases.py cpu/gate.py cuda ops/deform_conv.py ops/gate.py ops/operation.py",
    "tests": "kernels/cases.py kernels/test_gate.py plain/lwga.py",
}


@pytest.mark.parametrize("module", NAMES)
def test_names_import(module):
    if module.endswith("ultralytics"):
        pytest.importorskip("ultralytics")
    found = pkgutil.resolve_name(module)
    assert not [name for name in NAMES[module].split() if not hasattr(found, name)]


@pytest.mark.parametrize("folder", PATHS)
def test_paths_exist(folder):
    assert not [name for name in PATHS[folder].split() if not (ROOT / folder / name).exists()]
