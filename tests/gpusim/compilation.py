"""How Triton compiles while a GPU is emulated."""

import contextlib
import os
from unittest import mock

import triton
from triton.compiler.code_generator import CodeGenerator, flatten_values_to_ir

from tests.gpusim.faults import Fault

_verify_carried = CodeGenerator._verify_loop_carried_variable
_CACHE = os.path.join(triton.knobs.cache.dir, "gpusim")  # holds only kernels that have passed the check below


def _refuse_dropped_variable(generator, name, after, before):
    """Triton carries a variable round a loop only if one pass leaves it another value than it began with."""
    _verify_carried(generator, name, after, before)
    if name in generator.local_defs and flatten_values_to_ir([after]) == flatten_values_to_ir([before]):
        raise Fault(f"{name} is assigned in a loop, but not carried round it")


@contextlib.contextmanager
def checked_compilation():
    with (
        mock.patch.object(CodeGenerator, "_verify_loop_carried_variable", _refuse_dropped_variable),
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=_CACHE),
    ):
        yield
