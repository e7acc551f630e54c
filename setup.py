"""Builds the native modules with CMake and Ninja. They never link libtorch, so the build needs no torch."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    """CMakeLists.txt decides which modules this machine can build; they all land in the package's folder."""

    def run(self) -> None:
        package = ROOT if self.inplace or self.editable_mode else Path(self.build_lib).resolve()
        configure = [
            *("cmake", "-S", str(ROOT), "-B", self.build_temp, "-G", "Ninja", "--fresh"),
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package / 'steelblocks'}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DSTEELBLOCKS_SUFFIX={sysconfig.get_config_var('EXT_SUFFIX')}",
        ]
        try:
            subprocess.run(configure, check=True)
            subprocess.run(["cmake", "--build", self.build_temp, "--parallel", str(os.cpu_count())], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            if os.environ.get("STEELBLOCKS_REQUIRE_NATIVE"):
                raise
            print(f"steelblocks: native kernels not built ({error}); the reference and Triton serve", file=sys.stderr)

    def get_outputs(self) -> list[str]:
        return [str(path) for path in Path(self.build_lib, "steelblocks").glob("_*.so")]

    def get_output_mapping(self) -> dict[str, str]:
        return {}


setup(
    packages=[*find_packages(include=["steelblocks", "steelblocks.*"]), "steelblocks.kernels"],
    package_dir={"steelblocks": "steelblocks", "steelblocks.kernels": "kernels"},
    package_data={"": ["py.typed", "*.yaml"]},
    ext_modules=[Extension("steelblocks._cpu_baseline", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
