"""A test file states its cases once, and gets three tests of each.

    CASES = [
        Case("ragged", lambda: (Block(5), feature_map(2, 5, 7, 3))),
        Case("batch", lambda: (Block(64), feature_map(32, 64, 80, 80)), large=True, limits=Limits(vectors=["_block"])),
    ]
    test_interpreted, test_on_gpu, test_compiled = checks_of(CASES)

`test_interpreted` and `test_on_gpu` hold the results, gradients and buffers to the reference's in fp64.
`test_compiled` builds every launch for sm_80 and sm_90, which takes a second or so a kernel: give `limits` to the few
cases that stand for real use. A test that needs assertions of its own is decorated with `on_triton`.
"""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import triton
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only

from steelblocks import use_backend
from tests.kernels.workers import call_in

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Limits:
    """What every kernel of a case must compile to. `vectors` and `tensor_cores` name kernels that must use them."""

    registers: int = 255
    spilled: int = 0  # bytes a thread
    shared: int = 99 * 1024  # the most that every GPU from sm_80 on gives a block
    vectors: Sequence[str] = ()  # 16-byte loads
    tensor_cores: Sequence[str] = ()
    architectures: Sequence[int] = (80, 90)


@dataclass(frozen=True)
class Case:
    """
    Args:
        build: Gives a module or a function, and then its arguments. It runs with the target as the default device.
            Gradients are checked for each argument and parameter that requires one.
        tolerance: A share of each tensor's largest value; by default that of the narrowest dtype in use.
        large: Too much for the interpreter.
        limits: Also compile the case, and hold it to these.
    """

    name: str
    build: Callable[[], tuple]
    autocast: torch.dtype | None = None
    backward: bool = True
    tolerance: float | None = None
    large: bool = False
    limits: Limits | None = None


@contextlib.contextmanager
def _strict_kernels():
    """The Triton back end without TF32, with NaN in every fresh buffer. Fails if no kernel is launched."""

    def poisoned(allocate):
        def allocate_nan(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.is_floating_point():
                tensor.detach().fill_(torch.nan)
            return tensor

        return allocate_nan

    def counted(kernel, grid):
        launches.append(kernel)
        return with_grid(kernel, grid)

    _device_constructors()  # cached for good, so it must not meet the mocks, or `with torch.device` would miss `empty`
    interface = triton.runtime.KernelInterface
    launches, with_grid = [], interface.__getitem__
    with contextlib.ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
            stack.enter_context(mock.patch.object(owner, name, poisoned(getattr(owner, name))))
        stack.enter_context(mock.patch.object(interface, "__getitem__", counted))
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        stack.enter_context(use_backend("triton"))
        yield
    assert launches, "no Triton kernel was launched"


def _build(case, device):
    torch.manual_seed(0)
    with torch.device(device):
        function, *args = case.build()
    return function, args


def _evaluate(case, function, args, device, autocast=None):
    """The outputs, gradients and buffers of one call, by name."""
    is_module = isinstance(function, torch.nn.Module)
    leaves = {f"argument {index}": x for index, x in enumerate(tree_leaves(args))}
    leaves |= dict(function.named_parameters()) if is_module else {}
    leaves = {name: x for name, x in leaves.items() if isinstance(x, torch.Tensor) and x.requires_grad}
    with torch.set_grad_enabled(case.backward), torch.autocast(device, autocast, enabled=autocast is not None):
        outputs = tree_leaves(function(*args))
    results = {f"output {index}": y for index, y in enumerate(outputs)}
    if case.backward:
        outputs, generator = [y for y in outputs if y.requires_grad], torch.Generator().manual_seed(1)
        seeds = [torch.empty_like(y) for y in outputs]
        for seed in seeds:
            if not seed.is_meta:  # eighths are exact in every dtype
                seed.copy_(torch.randint(-16, 17, seed.shape, generator=generator, dtype=torch.int8)).div_(8)
        grads = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
        results |= {f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    results |= dict(function.named_buffers()) if is_module else {}
    return {name: x.detach() for name, x in results.items() if x.numel()}


def _widened(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def compare(case, device):
    function, args = _build(case, device)
    exact = copy.deepcopy(function).double() if isinstance(function, torch.nn.Module) else function
    with use_backend("reference"):
        expected = _evaluate(case, exact, tree_map_only(torch.Tensor, _widened, args), device)
    with _strict_kernels():
        actual = _evaluate(case, function, args, device, case.autocast)
    dtypes = [case.autocast, *(x.dtype for x in tree_leaves(args) if isinstance(x, torch.Tensor))]
    tolerance = case.tolerance or max(TOLERANCES.get(dtype, 0) for dtype in [torch.float32, *dtypes])
    sizes = {name: x.abs().max().item() for name, x in expected.items()}
    largest = max((size for name, size in sizes.items() if name.startswith("gradient")), default=0)
    failures = []
    for name, truth in expected.items():
        assert actual[name].shape == truth.shape, name
        error = (actual[name] - truth).abs().max().item()
        # A gradient that cancels exactly, like that of a bias before a BatchNorm, is rounding noise of its neighbours.
        size = largest if name.startswith("gradient") and sizes[name] < 1e-9 * largest else sizes[name]
        if not error <= tolerance * size:
            failures.append(f"{name} is off by {error:.3g}, with values up to {size:.3g}")
    assert not failures, "\n".join([f"at a tolerance of {tolerance}:", *failures])


def _find(module, name):
    return next(case for case in importlib.import_module(module).CASES if case.name == name)


def _interpret(module, name):
    compare(_find(module, name), "cpu")


def _compile(module, name, architecture):
    from tests.kernels.compiler import binaries

    case = _find(module, name)
    function, args = _build(case, "meta")
    if case.autocast:  # the meta device has none
        args = tree_map_only(torch.Tensor, lambda x: x.to(case.autocast), args)
        for layer in function.modules():
            if isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Linear):
                layer.to(case.autocast)
    return binaries(lambda: _evaluate(case, function, args, "cpu"), architecture)


def _hold_to(limits, binaries):
    names = {binary.name for binary in binaries}
    assert names, "no Triton kernel was launched"
    assert names >= {*limits.vectors, *limits.tensor_cores}
    for b in binaries:
        print(f"{b.name}: grid {b.grid}, {b.registers} registers, {b.spilled} B spilled, {b.shared} B shared")
    for b in binaries:
        assert b.registers <= limits.registers, b.name
        assert b.spilled <= limits.spilled, b.name
        assert b.shared <= limits.shared, b.name
        assert b.grid[0] < 2**31, b.name
        assert max(b.grid[1:], default=1) < 2**16, b.name
        assert not b.has_ordered_atomics, b.name
        assert b.loads_vectors or b.name not in limits.vectors, b.name
        assert b.uses_tensor_cores or b.name not in limits.tensor_cores, b.name


def checks_of(cases):
    """The three tests of a module's `CASES`. With `-s`, the last prints what each kernel compiled to."""
    assert len({case.name for case in cases}) == len(cases)

    @pytest.mark.parametrize("name", [case.name for case in cases if not case.large])
    def test_interpreted(request, name):
        call_in("interpreter", _interpret, request.module.__name__, name)

    @pytest.mark.gpu
    @pytest.mark.parametrize("case", [pytest.param(c, id=c.name, marks=[pytest.mark.large] * c.large) for c in cases])
    def test_on_gpu(case):
        compare(case, "cuda")

    builds = [(case.name, arch) for case in cases if case.limits for arch in case.limits.architectures]

    @pytest.mark.parametrize(("name", "architecture"), builds)
    def test_compiled(request, name, architecture):
        module = request.module.__name__
        _hold_to(_find(module, name).limits, call_in("compiler", _compile, module, name, architecture))

    return test_interpreted, test_on_gpu, test_compiled


def _call_test(module, name, arguments, strict):
    torch.manual_seed(0)
    try:
        with _strict_kernels() if strict else use_backend("triton"):
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(failure.msg) from None


def on_triton(test, strict=True):
    """Runs `test(device, ...)` on the Triton back end: in the interpreter with "cpu", and on a GPU with "cuda"."""

    @pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
    @functools.wraps(test)
    def run(**arguments):
        call = functools.partial(call_in, "interpreter", _call_test) if arguments["device"] == "cpu" else _call_test
        call(test.__module__, test.__name__, arguments, strict)

    return run


traced_on_triton = functools.partial(on_triton, strict=False)  # for torch's tracers, which must see its own functions
