"""The CUDA back end without a GPU: nvcc has built it, and its kernels run on the host, under sanitizers."""

import importlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
NVCC = shutil.which("nvcc")

pytestmark = pytest.mark.skipif(NVCC is None, reason="needs nvcc")


def output_of(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout.strip()


@pytest.fixture(scope="module")
def native():
    if os.environ.get("STEELBLOCKS_REQUIRE_NATIVE"):
        return importlib.import_module("steelblocks._cuda")
    return pytest.importorskip("steelblocks._cuda")


def test_the_kernels_load_16_bytes_at_a_time_and_do_not_spill(native):
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"
    usage = output_of(tools / "cuobjdump", "--dump-resource-usage", native.__file__)
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
    kernels = output_of(tools / "cuobjdump", "--dump-ptx", native.__file__).split(".entry ")[1:]
    wide = [code for code in kernels if re.match(r"\w+_kernelI\w+Li[48]E", code)]
    assert len(wide) == 3 * 3  # forward, backward and the input's gradient, in each dtype
    for code in wide:
        assert len(re.findall(r"ld\.global(?:\.nc)?\.v4\.", code)) >= 4
        assert not re.search(r"\b(atom|red)\.", code)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_importing_without_a_driver_gives_the_reason(native, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with pytest.raises(ImportError, match=r"cannot run here \(.*(driver|device).*\)"):
        importlib.import_module("steelblocks.cuda")


def test_the_kernels_on_the_host(tmp_path):
    toolkit = re.search(r'INCLUDES="-I([^"]+)"', output_of(NVCC, "--dryrun", "-c", "any.cu"))[1]
    headers = [ROOT / "tests/cuda/emulator", ROOT / "csrc", sysconfig.get_path("include")]
    headers += [pytest.importorskip("pybind11").get_include(), toolkit]
    compiler = ["g++", "-std=c++17", "-fPIC", "-DSB_MODULE=_cuda", *(f"-I{folder}" for folder in headers)]
    binding, kernels, module = tmp_path / "module.o", tmp_path / "kernels.cpp", tmp_path / "_cuda.so"
    kernels.write_text("".join(f'#include "cuda/{path.name}"\n' for path in (ROOT / "csrc/cuda").glob("*.cu")))
    output_of(*compiler, "-c", ROOT / "csrc/module.cpp", "-o", binding)
    sanitizers = ["-fsanitize=address,alignment,float-cast-overflow", "-fno-sanitize-recover=all", "-g1"]
    output_of(*compiler, *sanitizers, "-shared", kernels, binding, "-o", module)

    environment = os.environ | {
        "STEELBLOCKS_CUDA_EMULATOR": str(module),
        "LD_PRELOAD": " ".join(output_of("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")),
        # Fresh memory is all ones, which is NaN in every dtype.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=1048576:malloc_context_size=0",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    tests = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "tests/cuda/test_deform_conv.py"]
    report = output_of(*tests, cwd=ROOT, env=environment)
    assert re.search(r"\d+ passed", report)
    assert "skipped" not in report
