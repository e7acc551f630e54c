"""Decides, for each call of a deployed module, whether to replay a plan, to make one, or to run it as it is written."""

import collections
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks import _torch
from steelblocks.inference import calls, program
from steelblocks.inference.capture import capture
from steelblocks.inference.constants import Cache
from steelblocks.inference.graph import Uncapturable
from steelblocks.inference.low_precision import Precision
from steelblocks.inference.plan import PAYS_OFF, Plan, PlanError
from steelblocks.inference.python_watch import PythonWatch
from steelblocks.inference.snapshot import Snapshot
from steelblocks.ops.operation import needs_grad
from steelblocks.parameters import count_changes

MAX_PLANS, MAX_REPLAYS = 32, 8
ATTEMPTS = 3  # a model may fill a cache, or import a module, in its first calls
MAX_PATIENCE = 64


def _obstacle(module: nn.Module, has_own_hooks: bool = True) -> str:
    """What keeps one module out of a plan for as long as it lasts, or an empty string."""
    if module.training:
        return "is in training mode"
    if isinstance(module, torch.jit.ScriptModule):
        return "is TorchScript, whose state cannot be seen"
    if _torch.uncompiled(module) is not module:
        return "is compiled by torch.compile"
    return "has a hook" if has_own_hooks and any(_torch.forward_hooks(module)) else ""


def _is_blocked(reference: weakref.ref[nn.Module]) -> bool:
    return (module := reference()) is not None and bool(_obstacle(module))


def _parts_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The nearest descendants that can be called, and are more than one layer."""
    for name, child in module.named_children():
        if isinstance(child, torch.jit.ScriptModule) or _torch.uncompiled(child) is not child:
            continue
        if type(child).forward is nn.Module.forward:
            yield from _parts_of(child, f"{prefix}{name}.")
        elif any(child.children()):
            yield prefix + name, child


class _PartCall:
    """Takes the calls of one part. A copy of the part, however it is made, gets None in its place."""

    def __init__(self, planner: "Planner", part: nn.Module) -> None:
        self._planner, self._part = planner, weakref.ref(part)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        part: Any = self._part()
        if torch.compiler.is_compiling():
            return _torch.call_with_hooks(part, *args, **kwargs)
        return self._planner(part, _torch.call_with_hooks, args, kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()


class Planner:
    """Keeps the plans of one module. One that cannot be captured whole gives each of its parts a planner.

    A kind of call is planned when it first comes. The more plans have not paid off, because shapes or weights keep
    changing, the more often a kind must come first.

    Args:
        name: A part's, within the deployed model. A part's own hooks run inside the function that is planned.
    """

    def __init__(self, precision: Precision, name: str = "") -> None:
        self.precision, self._name, self._prefix = precision, name, name and f"{name}."
        self._runs_hooks, self._lock = bool(name), threading.RLock()
        self.plans: collections.OrderedDict[Hashable, Plan] = collections.OrderedDict()  # least recently used first
        self._cache, self._sightings = Cache(), collections.Counter[Hashable]()
        self._failures = self._wasted = 0
        self.reason = "it has not been called in a way that can be planned"
        self.parts: dict[str, tuple[nn.Module, Planner]] | None = None
        self._is_still_blocked: Callable[[], object] | None = None

    def __reduce__(self) -> Any:
        """For a module that copies or pickles its attributes in its own way."""
        return Planner, (self.precision, self._name)

    def split(self, module: nn.Module, reason: str, is_still_blocked: Callable[[], object] | None = None) -> None:
        self.clear()
        self.reason, self._is_still_blocked, self.parts = reason, is_still_blocked, {}
        for name, part in _parts_of(module):
            planner = Planner(self.precision, self._prefix + name)
            if _torch.intercept_calls(part, _PartCall(planner, part)):
                self.parts[name] = part, planner
                planner.split(part, "it is not called itself", lambda: False)  # as a Sequential that a loop goes over

    def clear(self) -> None:
        with self._lock:
            for part, planner in (self.parts or {}).values():
                _torch.intercept_calls(part, None)
                planner.clear()
            self.parts, self._failures = None, 0
            self.plans.clear()
            self._cache.clear()
            self._sightings.clear()

    def _drop(self, keys: Sequence[Hashable]) -> None:
        self._wasted += all(self.plans[key].calls < PAYS_OFF for key in keys)
        for key in keys:
            del self.plans[key]

    def _drop_stale(self) -> None:
        self._drop(list(self.plans))
        self._cache.clear()
        self._sightings.clear()

    def _is_due(self, key: Hashable) -> bool:
        if len(self._sightings) > 16 * MAX_PLANS:
            self._sightings.clear()
        self._sightings[key] += 1
        is_calibrating = self.precision.calibration is not None
        unpaid = self._wasted + sum(plan.calls < PAYS_OFF for plan in self.plans.values())
        return is_calibrating or self._sightings[key] >= min(2 ** (unpaid // 4), MAX_PATIENCE)

    def __call__(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`forward(module, *args, **kwargs)`."""
        if self.parts is not None and self._is_still_blocked is not None and not self._is_still_blocked():
            self.clear()
        call = None if self.parts is not None or module.training else calls.describe(module, args, kwargs)
        if call is None:
            return forward(module, *args, **kwargs)
        run = functools.partial(forward, module, *args, **kwargs)
        try:
            return self._serve(module, run, *call)
        except PlanError as error:
            failure = Uncapturable(str(error), final=False)
        result = run()
        with self._lock:
            self._drop_stale()
            self._fail(module, failure, call[1][0])
        return result

    def _serve(self, module: nn.Module, run: functools.partial[Any], key: Hashable, tensors: Sequence[Tensor]) -> Any:
        with self._lock:
            plan = self.plans.get(key)
            if plan is not None and torch.is_grad_enabled() and needs_grad(*plan.snapshot.tensors):
                plan = None
            elif plan is not None:
                # The model is checked while a GPU works. A stale graph is harmless: it keeps the memory that it reads.
                early = [plan(tensors)] if plan.is_asynchronous else []
                if plan.snapshot.holds():
                    self.plans.move_to_end(key)
                    if plan.calls == 16 * PAYS_OFF:
                        self._wasted = 0
                    if early:
                        return early[0]
                    if plan.is_due_for_recording:
                        result = plan(tensors)
                        self._trim()
                        return result
                else:
                    self._drop_stale()
                    plan = None
            if key not in self.plans and self.parts is None and self._is_due(key) and self._can_plan(module):
                return self._plan(module, run, key, tensors)
        return run() if plan is None else plan(tensors)

    def _trim(self) -> None:
        if len(self.plans) > MAX_PLANS:
            oldest = next(iter(self.plans))
            self._sightings.pop(oldest, None)
            self._drop([oldest])
        recorded = [plan for plan in self.plans.values() if plan.has_replay]
        while len(recorded) > MAX_REPLAYS or sum(plan.nbytes for plan in recorded) > program.MAX_BYTES:
            recorded.pop(0).drop_replay()

    def _can_plan(self, module: nn.Module) -> bool:
        if not PythonWatch.is_available() or (torch.is_grad_enabled() and needs_grad(*module.parameters())):
            return False
        for name, part in module.named_modules():
            has_own_hooks = self._runs_hooks or part is not module
            if obstacle := _obstacle(part, has_own_hooks):
                self.split(module, f"{name or 'it'} {obstacle}", functools.partial(_is_blocked, weakref.ref(part)))
                return False
        return True

    def _plan(self, module: nn.Module, run: functools.partial[Any], key: Hashable, tensors: Sequence[Tensor]) -> Any:
        if not all(plan.snapshot.holds() for plan in self.plans.values()):
            self._drop_stale()
        count_changes(module)  # also those of parameters that were put in, or unpickled, since `deploy`
        try:
            snapshot, arguments = Snapshot(module, self._runs_hooks), _torch.tree_flatten((run.args[1:], run.keywords))
            result, captured = capture(run, tensors, snapshot)
        except Exception as error:  # the model's own, unless the call now succeeds
            result = run()
            self._fail(module, error, tensors[0])
            return result
        try:
            if isinstance(captured, Uncapturable):
                raise captured
            leaves, structure = _torch.tree_flatten((run.args[1:], run.keywords))
            if structure != arguments[1] or list(map(id, leaves)) != list(map(id, arguments[0])):
                raise Uncapturable("it changes a list or a dictionary that it is given")
            names = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
            plan = Plan(captured, self._cache, self.precision, names, self._prefix)
            result = plan.check(tensors, result)
        except Exception as error:
            self._fail(module, error, tensors[0])
        else:
            self._failures, self.plans[key] = 0, plan
            self._trim()
        return result

    def _fail(self, module: nn.Module, error: Exception, like: Tensor) -> None:
        is_refusal = isinstance(error, Uncapturable)
        self.reason = str(error) if is_refusal else f"planning it failed with {type(error).__name__}: {error}"
        self._failures += 1
        if self._failures == ATTEMPTS or (isinstance(error, Uncapturable) and error.final):
            if like.is_cuda and not self._runs_hooks:
                warnings.warn(f"{type(module).__name__} runs without one CUDA graph: {self.reason}", stacklevel=2)
            self.split(module, self.reason)

    def explain(self) -> list[str]:
        name = self._name or "The model"
        if self.plans and self.parts is None:
            return [f"{name} is planned:", *(f"  {line}" for line in next(reversed(self.plans.values())).lines)]
        parts = (self.parts or {}).values()
        return [f"{name} runs as written: {self.reason}", *(line for _, planner in parts for line in planner.explain())]
