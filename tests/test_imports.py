"""Imports run one way, and the package loads no more than it needs."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the top. A part may import from its own folder and from the rows below it. Loose modules are the last row.
ROWS = [
    {"__main__"},
    {"cli"},
    {"bench", "integrations"},
    {"__init__"},
    {"loading"},
    {"harness"},
    {"inference"},
    {"models"},
    {"nn"},
    {"cpu", "cuda", "kernels"},
    {"ops"},
]


def depth(part):
    return next((index for index, row in enumerate(ROWS) if part in row), len(ROWS))


def imported_parts(path):
    """Those of the package that a file imports anywhere, even inside a function."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *rest in ((prefix + alias.name).split(".") for alias in node.names):
                if package == "steelblocks" and rest and any((ROOT / package).glob(f"{rest[0]}*")):
                    yield rest[0]


def test_imports_run_one_way():
    files = {path: path.relative_to(ROOT / "steelblocks").parts[0] for path in (ROOT / "steelblocks").rglob("*.py")}
    files |= dict.fromkeys((ROOT / "kernels").rglob("*.py"), "kernels")
    edges = {(own.removesuffix(".py"), part, path) for path, own in files.items() for part in imported_parts(path)}
    assert {("kernels", "ops"), ("cli", "harness")} <= {edge[:2] for edge in edges}
    upward = [
        f"{path.relative_to(ROOT)} imports {part}"
        for own, part, path in edges
        if part != own and depth(part) <= depth(own) and depth(part) < len(ROWS)
    ]
    assert not upward


def test_the_package_and_a_step_on_the_cpu_load_no_triton_and_no_extra():
    code = (
        "import sys, torch; before = set(sys.modules); import steelblocks;"
        "model = steelblocks.create_model('efas-yolo-n', 1, dlka=True, lwga=True, repconv=True);"
        "model(torch.rand(2, 3, 64, 64))[0].sum().backward(); print(*set(sys.modules) - before)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names <= {"steelblocks", "torch"}
    assert not [name for name in loaded if name.startswith(("steelblocks.kernels", "steelblocks.harness"))]


def matching(pattern, *globs):
    paths = [path for glob in globs for path in ROOT.glob(glob)]
    assert paths
    return [path for path in paths if re.search(pattern, path.read_text(encoding="utf-8"), re.MULTILINE)]


@pytest.mark.parametrize(
    ("folder", "above"), [("steelblocks", "tests|benchmarks"), ("kernels", "tests|benchmarks"), ("tests", "benchmarks")]
)
def test_benchmarks_import_tests_and_tests_the_package_but_none_the_other_way(folder, above):
    assert not matching(rf"^ *(from|import) ({above})\b", f"{folder}/**/*.py")


@pytest.mark.parametrize("family", ["conv", "deform_conv", "sobel_stem", "lwga"])
def test_only_a_family_uses_its_own_files(family):
    users = matching(rf'^from \.+{family}\b|#include "cpu/{family}/', "kernels/**/*.py", "csrc/cpu/**/*.*")
    assert {path.parent.name for path in users} <= {family}


def test_blocks_and_models_know_of_no_back_end():
    pattern = r"\bbackends\b|\.backend\(|\.candidates\("
    assert not matching(pattern, "steelblocks/nn/*.py", "steelblocks/models/*.py")
