"""A test file states its cases once, and gets three tests of each.

    CASES = [
        Case("ragged", lambda: (Block(5), feature_map(2, 5, 7, 3))),
        Case("batch", lambda: (Block(64), feature_map(32, 64, 80, 80)), large=True, limits=Limits(vectors=["_block"])),
    ]
    test_emulated, test_on_gpu, test_compiled = checks_of(CASES)

`test_emulated` and `test_on_gpu` hold the results, gradients and buffers to the reference's in fp64. `test_compiled`
holds the code to `limits`, which are for the few cases that stand for real use. Each new specialisation of a kernel
takes a second or so to compile. A test that needs assertions of its own is decorated with `on_triton`.
"""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import triton
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only

from steelblocks import backends, use_backend
from steelblocks.kernels.launch import Launch
from tests.gpusim import DEFAULT_TARGET, H100_PROCESSORS, emulate

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
TF32_TOLERANCE = TOLERANCES[torch.float16]  # it has as many digits
SHARED_LIMIT = 99 * 1024  # the most that every GPU from sm_80 on gives a block


@dataclass(frozen=True)
class Limits:
    """What every kernel of a case must compile to. `vectors` and `tensor_cores` name kernels that must use them."""

    registers: int = 128  # a thread; so a multiprocessor holds 16 warps
    spilled: int = 0  # bytes a thread
    shared: int = SHARED_LIMIT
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
        tf32: Allow TF32 in convolutions, as torch does by default, and in matrix products. Otherwise it is off.
        processors: The emulated multiprocessors. With one, tiny maps still go round the kernels' loops.
        large: Too much for the emulator.
        limits: Also compile the case, and hold it to these.
    """

    name: str
    build: Callable[[], tuple]
    autocast: torch.dtype | None = None
    backward: bool = True
    tolerance: float | None = None
    large: bool = False
    limits: Limits | None = None
    tf32: bool = False
    processors: int = 1


@contextlib.contextmanager
def _launching():
    """The triton back end, which must launch something. A fallback that would warn a user is an error."""
    launches = []

    def noted(run):
        def note_and_run(*args, **kwargs):
            launches.append(run)
            return run(*args, **kwargs)

        return note_and_run

    with warnings.catch_warnings(), use_backend("triton"), contextlib.ExitStack() as stack:
        warnings.simplefilter("error", backends.FallbackWarning)
        # One of Triton's launch hooks would keep `Launch` from its short way, which is the one that users get.
        for owner, name in ((triton.JITFunction, "run"), (Launch, "__call__")):
            stack.enter_context(mock.patch.object(owner, name, noted(getattr(owner, name))))
        yield
    assert launches, "no Triton kernel was launched"


@contextlib.contextmanager
def emulate_strictly(**settings):
    """`emulate`, which then fails unless kernels were launched, and all are soundly assembled and fit every GPU."""
    with emulate(**settings) as launches, _launching():
        yield launches
    for binary in dict.fromkeys(launch.binary for launch in launches):
        assert not binary.miscompiled, f"{binary.name} is miscompiled: {binary.miscompiled[0]}"
        assert binary.shared <= SHARED_LIMIT or binary.uses_wgmma, f"{binary.name} takes {binary.shared} shared bytes"


def _kernels_on(device, processors=1):
    return emulate_strictly(processors=processors) if device == "cpu" else _launching()


@contextlib.contextmanager
def _poisoned_buffers():
    """Puts NaN in every fresh buffer."""

    def poisoned(allocate):
        def allocate_nan(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.is_floating_point():
                tensor.detach().fill_(torch.nan)
            return tensor

        return allocate_nan

    _device_constructors()  # cached for good, so it must not meet the mocks, or `with torch.device` would miss `empty`
    with contextlib.ExitStack() as stack:
        for owner, names in (
            (torch, ["empty", "empty_like", "empty_strided"]),
            (torch.Tensor, ["new_empty", "new_empty_strided"]),
        ):
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, poisoned(getattr(owner, name))))
        yield


@contextlib.contextmanager
def _tf32(allowed):
    matmul = torch.backends.cuda.matmul
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed), contextlib.ExitStack() as stack:
        stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        if allowed:
            matmul.fp32_precision = "tf32"
        yield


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


def _narrowest(case, args):
    dtypes = {torch.float32, case.autocast, *(x.dtype for x in tree_leaves(args) if isinstance(x, torch.Tensor))}
    return max(dtypes & TOLERANCES.keys(), key=TOLERANCES.get)


def compare(case, device):
    function, args = _build(case, device)
    exact = copy.deepcopy(function).double() if isinstance(function, torch.nn.Module) else function
    with use_backend("reference"):
        expected = _evaluate(case, exact, tree_map_only(torch.Tensor, _widened, args), device)
    with _kernels_on(device, case.processors), _poisoned_buffers(), _tf32(case.tf32):
        actual = _evaluate(case, function, args, device, case.autocast)
    tolerance = case.tolerance or max(TOLERANCES[_narrowest(case, args)], TF32_TOLERANCE if case.tf32 else 0)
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


def launch_only(case, device="meta"):
    """Makes the case's launches, for an emulated device that runs nothing. Gives the narrowest dtype in use."""
    function, args = _build(case, device)
    if case.autocast and device == "meta":  # which has none
        args = tree_map_only(torch.Tensor, lambda x: x.to(case.autocast), args)
        for layer in function.modules():
            if isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Linear):
                layer.to(case.autocast)
    with _tf32(case.tf32):
        _evaluate(case, function, args, "cpu", case.autocast if device == "cpu" else None)
    return _narrowest(case, args)


def launches_of(run, target=None):
    """What `run()` launches on a device of an H100's size, compiled but not executed. It may use meta tensors."""
    with emulate_strictly(target=target, processors=H100_PROCESSORS, sample=0) as launches:
        run()
    return launches


def hold_to(limits, launches):
    grids = {launch.binary: launch.grid for launch in launches}
    assert {binary.name for binary in grids} >= {*limits.vectors, *limits.tensor_cores}
    for b, grid in grids.items():
        print(f"{b.name}: grid {grid}, {b.registers} registers, {b.spilled} B spilled, {b.shared} B shared")
    for b in grids:
        assert b.registers <= limits.registers, b.name
        assert b.spilled <= limits.spilled, b.name
        assert b.shared <= limits.shared, b.name
        assert not b.has_ordered_atomics, b.name
        assert b.loads_vectors or b.name not in limits.vectors, b.name
        assert b.uses_tensor_cores or b.name not in limits.tensor_cores, b.name


def _each(cases, marks=lambda case: []):
    return pytest.mark.parametrize("case", [pytest.param(case, id=case.name, marks=marks(case)) for case in cases])


def checks_of(cases):
    """The three tests of a module's `CASES`. With `-s`, the last prints what each kernel compiled to."""
    assert len({case.name for case in cases}) == len(cases)

    @_each([case for case in cases if not case.large])
    def test_emulated(case):
        compare(case, "cpu")

    @pytest.mark.gpu
    @_each(cases, lambda case: [pytest.mark.large] * case.large)
    def test_on_gpu(case):
        compare(case, "cuda")

    architecture = 90 if DEFAULT_TARGET == "sm_90" else 80

    @_each([case for case in cases if case.limits and architecture in case.limits.architectures])
    def test_compiled(case):
        hold_to(case.limits, launches_of(functools.partial(launch_only, case)))

    return test_emulated, test_on_gpu, test_compiled


def on_triton(test, strict=True):
    """Runs `test(device, ...)` on the triton back end: emulated with "cpu", and on a GPU with "cuda"."""

    @pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
    @functools.wraps(test)
    def run(**arguments):
        with (
            _kernels_on(arguments["device"]),
            _tf32(False),
            _poisoned_buffers() if strict else contextlib.nullcontext(),
        ):
            test(**arguments)

    return run


traced_on_triton = functools.partial(on_triton, strict=False)  # for torch's tracers, which must see its own functions
