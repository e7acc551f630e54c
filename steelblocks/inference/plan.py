"""A captured call, rewritten, checked against the model, and ready to replay."""

import contextlib
import math
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from steelblocks import _torch, backends
from steelblocks.inference import calls, canonical, columns, fusions, labels, lowering, mutations, report
from steelblocks.inference.capture import Captured
from steelblocks.inference.constants import Cache
from steelblocks.inference.cuda_graph import CapturedCall
from steelblocks.inference.graph import Uncapturable, Value, constants_of, remove_unused, value_of
from steelblocks.inference.low_precision import Precision, reduce_precision
from steelblocks.inference.program import record
from steelblocks.inference.steps import Steps
from steelblocks.ops.reformat import in_format_of, to_channels_last
from steelblocks.ops.tuning import tuning

PAYS_OFF = 16  # calls, after which a plan or a recording has saved what it cost

Replay = Callable[[Sequence[Tensor]], list[Tensor]]

FINE, COARSE = 2e-3, 5e-2  # the relative error of a plan in fp32, and of one with any step in 16 bits or TF32


class PlanError(Exception):
    """A plan raised an error, which the model may raise too, or handle."""


def agrees(actual: Tensor, expected: Tensor, tolerance: float = FINE) -> bool:
    """Loose enough for the odd maximum that rounding moves, and far tighter than any operator that was missed."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return bool((actual != expected).sum() <= expected.numel() // 100)
    finite = expected.isfinite()
    if not torch.equal(actual.isfinite(), finite):
        return False
    actual, expected = (x.where(finite, 0).to(torch.promote_types(x.dtype, torch.float32)) for x in (actual, expected))
    return bool(torch.linalg.vector_norm(actual - expected) <= tolerance * torch.linalg.vector_norm(expected) + 1e-12)


def _laid_out_as(x: Tensor, value: Value, is_shared: bool) -> Tensor:
    """With the strides that the model gives, unless those overlap."""
    if x.stride() == value.stride and not is_shared:
        return x
    if any(step == 0 and size > 1 for size, step in zip(value.shape, value.stride, strict=True)):
        return x.clone()
    if x.dim() == 4 and not is_shared:
        x = to_channels_last(x) if value.stride[1] == 1 else in_format_of(x, value.stand_in())
        if x.stride() == value.stride:
            return x
    return x.new_empty_strided(value.shape, value.stride).copy_(x)


class Plan:
    """Its first call runs the graph's nodes in turn. The second records them, and later ones replay that.

    Attributes:
        nbytes: What the replay's buffers take on the CPU.
        lines: What was fused, and what was not.
    """

    def __init__(
        self, captured: Captured, cache: Cache, precision: Precision, names: Mapping[int, str], prefix: str
    ) -> None:
        graph, self.structure, self.snapshot, selected_from = captured
        output: Any = graph.output_node()
        self.leaves = [None if isinstance(x, Node) else x for x in output.args[0]]
        self._slots = [index for index, x in enumerate(output.args[0]) if isinstance(x, Node)]
        results = [output.args[0][index] for index in self._slots]
        self._values = [value_of(x) for x in results]
        # Rounding may change which of two nearly equal values is picked, so the check stops where that happens.
        chosen = set(selected_from)
        for node in graph.nodes:
            if chosen.intersection(node.all_input_nodes):
                chosen.add(node)
        self._is_checked = [x not in chosen for x in results]
        self._witnesses = {node.args[0]: x for node, x in selected_from.items() if node.args[0] not in chosen}
        output.args = results, list(self._witnesses)
        values = [value_of(node) for node in graph.nodes if "value" in node.meta]
        is_coarse = any(x.device.type == "cuda" or x.dtype in (torch.float16, torch.bfloat16) for x in values)
        self._tolerance = COARSE if is_coarse else FINE

        mutations.remove_mutations(graph)
        for rewrite in (remove_unused, canonical.canonicalise, fusions.fuse, columns.linear_as_convolutions):
            rewrite(graph)
        labels.label(graph, names, prefix)
        self._exact: Steps | None = None  # what is checked, where the plan itself could not be told from a wrong one
        if precision.calibration is None:
            if precision.dtype != torch.float32:
                self._exact = Steps(graph, cache)
                reduce_precision(graph, precision)
            lowering.lower(graph)
        self._steps = Steps(graph, cache, precision.calibration.watch(graph) if precision.calibration else None)
        self.lines = report.describe(graph) if precision.calibration is None else []  # of a lowered graph
        fixed = constants_of(graph)
        self._is_fixed = [x in fixed for x in output.args[0]]

        self.calls, self.nbytes, self._lock = 0, 0, threading.Lock()
        self._replay: Replay | None = None
        self._record_at = 0 if precision.calibration is None else math.inf  # a number of calls

    def _deliver(self, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """The rewrites drop copies, so a result may have come to share memory where the model's did not."""
        owners: dict[Any, Any] = dict.fromkeys(x.untyped_storage() for x in inputs)
        return [
            _laid_out_as(x, value, is_fixed or owners.setdefault(x.untyped_storage(), value.memory) is not value.memory)
            for x, value, is_fixed in zip(results, self._values, self._is_fixed, strict=True)
        ]

    @torch.no_grad()
    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._deliver(self._steps(inputs)[0], inputs)

    @torch.no_grad()
    def check(self, inputs: Sequence[Tensor], expected: Any) -> Any:
        """The plan's result, once it is seen to agree with the model's."""
        with tuning() if calls.is_on_gpu(inputs[0]) else contextlib.nullcontext():
            results, witnesses = (self._exact or self._steps)(inputs)
        results, leaves = self._deliver(results, inputs), _torch.tree_flatten(expected)[0]
        pairs = [(results[k], leaves[slot]) for k, slot in enumerate(self._slots) if self._is_checked[k]]
        pairs += zip(witnesses, self._witnesses.values(), strict=True)
        if not all(agrees(*pair, self._tolerance) for pair in pairs):
            raise Uncapturable("its rewritten graph gave another result than it did", final=False)
        if self._exact is not None:
            results = self.run(inputs)
        self._witnesses, self._exact = {}, None
        return self.result_of(results)

    def result_of(self, tensors: Sequence[Tensor]) -> Any:
        if self.structure.is_leaf() and tensors:
            return tensors[0]
        leaves = self.leaves.copy()
        for slot, x in zip(self._slots, tensors, strict=True):
            leaves[slot] = x
        return _torch.tree_unflatten(leaves, self.structure)

    @property
    def has_replay(self) -> bool:
        return self._replay is not None

    @property
    def is_due_for_recording(self) -> bool:
        return self.calls >= self._record_at

    def drop_replay(self) -> None:
        """Frees its buffers. It is recorded again if it stays in use."""
        with self._lock:
            self._replay, self.nbytes, self._record_at = None, 0, self.calls + PAYS_OFF

    @property
    def is_asynchronous(self) -> bool:
        return isinstance(self._replay, CapturedCall)

    def _record(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._record_at = math.inf
        if calls.is_on_gpu(inputs[0]):
            try:
                self._replay = CapturedCall(self.run, inputs)
            except RuntimeError as error:
                warnings.warn(f"a deployed model runs without a CUDA graph: {error}", stacklevel=2)
                return self.run(inputs)
            return self._replay(inputs)
        if backends.candidates(backends.choice.name, "cpu", "conv") != ("cpu",):
            return self.run(inputs)
        results, program = record(self.run, inputs)
        if program is not None and all(map(agrees, program(inputs), results)):
            self._replay, self.nbytes = program, program.nbytes
        return results

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        try:
            results = self._serve(inputs)
        except Exception as error:
            raise PlanError(f"its plan failed with {type(error).__name__}: {error}") from error
        self.calls += 1
        return self.result_of(results)

    def _serve(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """One thread at a time uses a replay's buffers. On a GPU the others wait, which takes microseconds."""
        is_needed = self.has_replay or self.is_due_for_recording
        if is_needed and self._lock.acquire(blocking=calls.is_on_gpu(inputs[0])):
            try:
                if self._replay is not None:
                    return self._replay(inputs)
                if self.is_due_for_recording:
                    return self._record(inputs)
            finally:
                self._lock.release()
        return self.run(inputs)
