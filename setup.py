"""Builds the native modules with CMake and Ninja. They never link libtorch, so the build needs no torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


def find_nvcc() -> str | None:
    if os.environ.get("STEELBLOCKS_NO_CUDA"):
        return None
    home = os.environ.get("CUDA_HOME")
    choices = [os.environ.get("CUDACXX"), home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, filter(None, choices))), None)


class CMakeBuild(build_ext):
    """Builds the CPU modules, then the CUDA module if nvcc is found. Either may fail without failing the install."""

    def run(self) -> None:
        if sys.platform == "win32":  # the kernels need GCC's vector extensions, and Python there loads no .so file
            return
        package = (ROOT if self.inplace or self.editable_mode else Path(self.build_lib).resolve()) / "steelblocks"
        for stale in package.glob("_*.so"):  # or a failed build would leave kernels of other sources
            stale.unlink()
        self.build_part("cpu", package)
        if nvcc := find_nvcc():
            self.build_part("cuda", package, f"-DCMAKE_CUDA_COMPILER={nvcc}")

    def build_part(self, part: str, package: Path, *options: str) -> None:
        folder = str(Path(self.build_temp, part))
        configure = [
            *("cmake", "-S", str(ROOT), "-B", folder, "-G", "Ninja", "--fresh", *options),
            f"-DSTEELBLOCKS_PART={part}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package}",
            f"-DPython_EXECUTABLE={sys.executable}",
        ]
        try:
            subprocess.run(configure, check=True)
            subprocess.run(["cmake", "--build", folder], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            if os.environ.get("STEELBLOCKS_REQUIRE_NATIVE"):
                raise
            print(f"steelblocks: installing without the {part} back end: {error}", file=sys.stderr)

    def get_outputs(self) -> list[str]:
        return [str(path) for path in Path(self.build_lib, "steelblocks").glob("_*.so")]

    def get_output_mapping(self) -> dict[str, str]:
        return {}


triton_packages = [f"steelblocks.{name}" for name in find_packages(include=["kernels", "kernels.*"])]
setup(
    packages=sorted({*find_packages(include=["steelblocks", "steelblocks.*"]), *triton_packages}),
    package_dir={"steelblocks": "steelblocks", "steelblocks.kernels": "kernels"},
    package_data={"": ["py.typed", "*.yaml", "*.safetensors", "*.md"]},
    ext_modules=[Extension("steelblocks._cpu_baseline", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
