"""The Triton functions of the back end, and which call which."""

import ast
import functools

import triton.language as tl
from triton import JITFunction

from steelblocks.kernels import launch
from tests.gpusim.device import kernel_modules


def _resolve(node, scope):
    if isinstance(node, ast.Attribute):
        return getattr(_resolve(node.value, scope), node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None


@functools.cache
def _named_by(function):
    named = (_resolve(node, function.fn.__globals__) for node in ast.walk(function.parse()))
    return {x for x in named if isinstance(x, JITFunction) or x is tl.dot} - {function}


def is_declared(function):
    return isinstance(function, launch._Kernel)


def all_kernels():
    """Those declared with `launch.kernel`, and any other function that none calls."""
    functions = {x for module in kernel_modules() for x in vars(module).values() if isinstance(x, JITFunction)}
    return functions.difference(*map(_named_by, functions)) | set(filter(is_declared, functions))


def multiplies(function):
    return function is tl.dot or any(map(multiplies, _named_by(function)))
