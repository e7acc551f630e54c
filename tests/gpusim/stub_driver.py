"""Runs Triton's own CUDA launcher on a libcuda that does nothing, and holds what it passes to the emulator's launcher.

    python -m tests.gpusim.stub_driver FOLDER [BLOCK ...]

FOLDER gets the library. A process cannot unload that, hence a program of its own.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

import steelblocks
from tests.gpusim import driver, emulate

STREAM, FUNCTION = 0x51, 0xF0
WORKING = """
void (*on_launch)(void *, void *, void **);
int cuLaunchKernelEx(void *config, void *function, void **parameters) {
    on_launch(config, function, parameters);
    return 0;
}
int cuPointerGetAttribute(unsigned long *result, int attribute, unsigned long pointer) {
    *result = pointer;
    return 0;
}
"""


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


Callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


def load_stub(folder):
    called = set(re.findall(r"\bcu[A-Z]\w+", Path(nvidia.__file__).with_suffix(".c").read_text()))
    idle = {name + suffix for name in called for suffix in ("", "_v2")} - set(re.findall(r"\w+", WORKING))
    source, library = WORKING + "".join(f"int {name}() {{ return 0; }}\n" for name in idle), f"{folder}/libcuda.so.1"
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    os.environ.update(TRITON_LIBCUDA_PATH=folder, TRITON_CACHE_DIR=folder)
    return ctypes.CDLL(library)


def compare_launchers(library, run):
    """Gives how many launches `run()` made, and how many of those went the short way."""
    utils, emulated, agreed, short = nvidia.CudaUtils(), driver._Launcher.__call__, [], []

    def both(launcher, x, y, z, stream, cubin, packed_metadata, metadata, enter_hook, exit_hook, *arguments):
        emulated(launcher, x, y, z, stream, cubin, packed_metadata, metadata, enter_hook, exit_hook, *arguments)
        values = [
            value.data_ptr().to_bytes(8, sys.byteorder) if isinstance(value, torch.Tensor) else value.tobytes()
            for value in driver.parameters(launcher.source, arguments)
        ]
        passed = []

        @Callback
        def note(config, function, pointers):
            own = [ctypes.string_at(pointers[index], len(value)) for index, value in enumerate(values)]
            passed.append((list(config[0].grid), config[0].block[0], config[0].shared, config[0].stream, function, own))

        ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(note, ctypes.c_void_p).value
        with mock.patch.object(launcher.driver, "utils", utils):
            real = nvidia.CudaLauncher(launcher.source, launcher.metadata)
        real(x, y, z, stream, FUNCTION, packed_metadata, metadata, enter_hook, exit_hook, *arguments)
        own = launcher.metadata
        assert passed == [([x, y, z], 32 * own.num_warps, own.shared, STREAM, FUNCTION, values)], own.name
        agreed.append(own.name)
        if enter_hook is None:
            short.append(own.name)

    with (
        emulate(sample=0),
        mock.patch.object(driver.Driver, "get_current_stream", return_value=STREAM),
        mock.patch.object(driver._Launcher, "__call__", both),
    ):
        run()
    return len(agreed), len(short)


def main(folder, *blocks):
    """Each block is an expression in steelblocks' names, and takes 16 channels."""

    def two_steps():
        x = torch.zeros(2, 16, 8, 8).contiguous(memory_format=torch.channels_last).requires_grad_()
        for block in 2 * [eval(block, dict(vars(steelblocks))) for block in blocks or ["RepConv(16, 16)"]]:
            block(x).sum().backward()

    launches, short = compare_launchers(load_stub(folder), two_steps)
    assert 0 < short < launches
    print(f"Triton {triton.__version__} agrees on {launches} launches, {short} of them by `Launch`'s short way")


if __name__ == "__main__":
    main(*sys.argv[1:])
