import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from steelblocks.weights import CARD, FILES

ROOT = Path(__file__).parents[1]


def files(folder):
    found = [path for path in (ROOT / folder).rglob("*") if path.is_file() and path.suffix not in (".so", ".pyc")]
    return {path.relative_to(ROOT).as_posix() for path in found}


def test_without_a_compiler_the_sdist_gives_a_wheel_with_every_file(tmp_path):
    kernels, sources = files("kernels"), files("csrc") | {"CMakeLists.txt"}
    package = files("steelblocks") | {file.relative_to(ROOT).as_posix() for file in (*FILES.values(), CARD)}
    for name in {*package, *kernels, *sources, "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"}:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    environment = os.environ | {"CXX": "no-such-compiler", "STEELBLOCKS_NO_CUDA": "1", "STEELBLOCKS_REQUIRE_NATIVE": ""}
    build = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"]
    subprocess.run(build, cwd=tmp_path, env=environment, check=True)
    with tarfile.open(*tmp_path.glob("dist/*.tar.gz")) as sdist:
        assert {name.partition("/")[2] for name in sdist.getnames()} >= sources
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        installed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert installed == package | {f"steelblocks/{name}" for name in kernels}
