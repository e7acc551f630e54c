"""A new torch may drop any private name, so all that the package uses are in one file."""

import ast
from pathlib import Path

import pytest
import torch

from steelblocks import _torch

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for folder in ("steelblocks", "kernels")
    for path in (ROOT / folder).rglob("*.py")
    if path.name != "_torch.py"
}
NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}
OTHER_LIBRARIES = {"_exit", "_init_handles"}  # of os and Triton
OF_MODULES, OF_TENSORS = set(dir(torch.nn.Module())) - set(_torch.OVERRIDDEN), set(dir(torch.Tensor))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


KNOWN = {name for source in SOURCES.values() for name in defined_names(source)} - OF_MODULES
KNOWN |= NAMED_TUPLES | OTHER_LIBRARIES


def private_names(source):
    """Those imported from torch or read from it, and any other attribute that the package does not define itself."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or alias.name}.{alias.name}".split(".")
                yield from filter(is_private, parts if parts[0] == "torch" else ())
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.endswith("aten"):  # an operator's name, which saved graphs hold too
                continue
            if (
                node.attr not in KNOWN
                or owner.split(".")[0] == "torch"
                or (node.attr in OF_TENSORS and owner != "self")
            ):
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in OF_MODULES | OF_TENSORS and is_private(node.value):
            yield node.value


def test_no_other_file_uses_a_private_name_of_torch():
    assert not {path: names for path, source in SOURCES.items() if (names := set(private_names(source)))}


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "torch.cuda._sleep(1)",
        "forward_ad._current_level",
        "self._modules['conv']",
        "x._values()",
        "getattr(x, '_version')",
        "function._dynamo_marked_constant = True",
    ],
)
def test_each_way_to_use_one_is_found(line):
    assert list(private_names(line))
