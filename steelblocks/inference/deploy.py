"""A model's copy for inference."""

import copy
import copyreg
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from steelblocks import _torch, backends
from steelblocks.inference.calibration import Calibration, Layer, Ranges
from steelblocks.inference.half import call_in_half, store_in_half
from steelblocks.inference.low_precision import DTYPES, Precision
from steelblocks.inference.planner import ATTEMPTS, Planner
from steelblocks.nn.accelerate import accelerate
from steelblocks.parameters import count_changes

Model = TypeVar("Model", bound=nn.Module)

MEASURED_BATCHES = 4  # on which calibration measures what INT8 costs each layer


class Deployed(nn.Module):
    """What a deployed model's class adds to the original's. A copy or a pickle of it starts without plans."""

    _original: Any
    _computes_in_half = False
    _own_forward: Any = None
    _precision: Precision | None = None

    def __init_subclass__(cls) -> None:
        """Keeps the original's from running, which may register the class or ask for arguments."""

    @functools.cached_property
    def _planner(self) -> Planner:
        return Planner(self._precision or Precision())

    def _as_written(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._own_forward or functools.partial(self._original.forward, self)
        return call_in_half(forward, self, args, kwargs) if self._computes_in_half else forward(*args, **kwargs)

    def _drop_plans(self) -> None:
        if "_planner" in vars(self):
            vars(self).pop("_planner").clear()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._drop_plans()  # now, so that a model moved off a GPU leaves no memory behind on it
        return super()._apply(*args, **kwargs)

    def __del__(self) -> None:
        self._drop_plans()  # they refer back to the attributes, and would wait for the garbage collector

    def __getstate__(self) -> Any:
        return {name: value for name, value in super().__getstate__().items() if name != "_planner"}

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        make, _arguments, *rest = reduced
        is_standard = make is vars(copyreg)["__newobj__"]
        return (_blank, (self._original,), *rest) if is_standard else reduced


def _deployed_class(original: Any) -> Any:
    @functools.wraps(original.forward)
    def forward(self: Deployed, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._as_written(*args, **kwargs)
        return self._planner(self, Deployed._as_written, args, kwargs)

    members = {"_original": original, "forward": forward, "__module__": original.__module__}
    if issubclass(original, torch.fx.GraphModule):  # whose own way builds a class from its first base
        members["__deepcopy__"] = _copy_attributes
    return type(original)(original.__name__, (Deployed, original), members)


def _copy_attributes(self: Deployed, memo: dict[int, Any]) -> Deployed:
    twin = memo[id(self)] = object.__new__(type(self))
    vars(twin).update(copy.deepcopy(vars(self), memo))
    return twin


def _blank(original: Any) -> Deployed:
    return object.__new__(_deployed_class(original))


class _WithoutHistory(TorchFunctionMode):
    """`copy.deepcopy` alone refuses a tensor that has a history, such as a pruned weight or a kept activation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


@torch.inference_mode(False)  # or torch would not count changes to the copy's weights
@torch.no_grad()
def _deployed_copy(model: nn.Module, half: bool | None, precision: Precision) -> Any:
    with _WithoutHistory():
        deployed: Any = copy.deepcopy(_torch.uncompiled(model))
    accelerate(deployed)
    deployed.eval()  # not chained: some models' `train` returns nothing
    parameters = list(deployed.parameters())
    for parameter in parameters:
        parameter.requires_grad = False
    if isinstance(model, torch.jit.ScriptModule):
        return deployed
    count_changes(deployed)
    if "forward" in vars(deployed):  # which would hide that of any class
        deployed._own_forward = vars(deployed).pop("forward")
    if not isinstance(deployed, Deployed):
        deployed.__class__ = _deployed_class(type(deployed))
    deployed._drop_plans()
    deployed._precision = precision
    if deployed._original.forward is nn.Module.forward and deployed._own_forward is None:
        deployed._planner.split(deployed, "it has no forward pass of its own")
    on_gpu = len({parameter.device for parameter in parameters}) == 1 and parameters[0].is_cuda
    if (on_gpu if half is None else half) and {parameter.dtype for parameter in parameters} == {torch.float32}:
        store_in_half(deployed)
        deployed._computes_in_half = True
    return deployed


@torch.no_grad()
def calibrate(model: nn.Module, batches: Iterable[Any]) -> dict[str, Tensor]:
    """What INT8 needs to know of a model on the CPU, from inputs like those that it will get.

    Args:
        batches: Each is a tensor, or a tuple of the model's arguments. A few dozen varied images are enough.
    """
    calibration = Calibration()
    watched = _deployed_copy(model, False, Precision(calibration=calibration))
    kept: list[Any] = []

    def show(batch: Any) -> None:
        """A model may have to fill a cache, or to be split into its parts, before a call of it is seen."""
        for _ in range(4 * ATTEMPTS):
            observations, state = calibration.observations, explain(watched)
            watched(*batch) if isinstance(batch, tuple) else watched(batch)
            if calibration.observations > observations and (watched._planner.plans or state == explain(watched)):
                return

    for batch in [batches] if isinstance(batches, Tensor) else batches:
        show(batch)
        kept += [batch][: MEASURED_BATCHES - len(kept)]
    if not calibration.ranges:
        raise ValueError(f"calibration saw no layer. {explain(watched)}" if kept else "calibration needs a batch")
    calibration.is_measuring = True
    for batch in kept:
        show(batch)
    return calibration.result()


@torch.no_grad()
def calibrated_layers(model: nn.Module, example: Tensor, ranges: Ranges) -> list[Layer]:
    """The convolutions that `ranges` covers, for a runtime other than ours."""
    calibration = Calibration(ranges)
    watched = _deployed_copy(model, False, Precision(calibration=calibration))
    for _ in range(ATTEMPTS):
        if not calibration.observations:
            watched(example)
    return calibration.layers


def _precision_for(model: nn.Module, name: str, calibration: Iterable[Any] | Ranges | None) -> Precision:
    if name not in DTYPES:
        raise ValueError(f"precision must be 'bf16', 'int8' or None, got {name!r}")
    if not all(parameter.is_cpu for parameter in model.parameters()):
        raise ValueError(f"precision={name!r} is for a model on the CPU; a GPU computes in fp16 by default")
    if name == "int8" and calibration is None:
        raise ValueError("precision='int8' needs calibration: some batches of typical input")
    if backends.missing_reason("cpu") or not backends.kernels_of("cpu", "low_precision").has_products(DTYPES[name]):
        reason = backends.missing_reason("cpu") or "this processor has no instructions that would be faster"
        warnings.warn(f"deploy stays in fp32, and not {name}: {reason}", backends.FallbackWarning, stacklevel=3)
        return Precision()
    if name == "bf16" or calibration is None:
        return Precision(DTYPES[name])
    return Precision(
        DTYPES[name], dict(calibration) if isinstance(calibration, Mapping) else calibrate(model, calibration)
    )


def deploy(
    model: Model,
    half: bool | None = None,
    *,
    precision: str | None = None,
    calibration: Iterable[Any] | Ranges | None = None,
) -> Model:
    """A frozen copy of any model that gives its evaluation-mode output faster. The original is untouched.

    The copy has the model's attributes and state dict. For each kind of call it captures the graph of operators, fuses
    it, checks it against the model, and from then on replays it. `explain` says what was fused.

    Args:
        half: Computes an fp32 model in fp16, casting inputs to it and outputs back to fp32. By default, on a GPU.
        precision: "bf16" or "int8" for an fp32 model's convolutions and linear layers, on the CPU.
        calibration: For "int8": the batches that `calibrate` takes, or what it gave.
    """
    if precision is None or precision == "fp32":
        return _deployed_copy(model, half, Precision())
    if half:
        raise ValueError("give half=True or a precision, not both")
    return _deployed_copy(model, False, _precision_for(model, precision, calibration))


def explain(model: nn.Module) -> str:
    """What a deployed model fused for its latest kind of call, and why anything was not, a line each."""
    if isinstance(model, torch.jit.ScriptModule):
        return "The model runs as written: it is TorchScript, whose state cannot be seen"
    if not isinstance(model, Deployed):
        raise TypeError(f"expected a model that `deploy` gave, got a {type(model).__name__}")
    return "\n".join(model._planner.explain())
