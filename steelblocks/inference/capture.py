"""Runs one call as it is written, and notes its operators in a graph.

`torch.export` and `make_fx` would give such a graph too, but importing them takes longer than a small job runs.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from steelblocks import _torch
from steelblocks.inference.decompositions import DECOMPOSITIONS
from steelblocks.inference.graph import Memory, Uncapturable, Value, arguments_of, aten, value_of, written_by
from steelblocks.inference.python_watch import PythonWatch
from steelblocks.inference.snapshot import Snapshot
from steelblocks.ops.operation import OPERATIONS, needs_grad

# What may go into a call, or come out of it, beside tensors.
CONSTANTS = (type(None), bool, int, float, str)

# Composite operators that are noted whole. They hide no use of values on the host, and their parts would count on the
# strides that the rewrites change.
_WHOLE = {
    *(aten.conv2d, aten.linear, aten.matmul, aten.einsum, aten.scaled_dot_product_attention, aten.softmax),
    *(aten.batch_norm, aten.layer_norm, aten.group_norm, aten.instance_norm, aten.rms_norm, aten.relu6, aten.relu6_),
    *(aten.max_pool2d, aten.adaptive_avg_pool2d, aten.upsample_nearest2d, aten.upsample_bilinear2d),
    *(aten.reshape, aten.flatten, aten.contiguous, aten.to, aten.type_as),
}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNTAGGED_READERS = {
    *(aten.tensor_split.tensor_indices_or_sections, aten._pack_padded_sequence.default),
    *(aten._pad_packed_sequence.default, aten.lstm.data, aten.gru.data, aten.rnn_tanh.data, aten.rnn_relu.data),
}
_RESHAPES_IN_PLACE = {aten.squeeze_, aten.unsqueeze_, aten.transpose_, aten.t_, aten.detach_}
_SELECTIONS = {aten.topk, aten.sort, aten.argmax, aten.argmin, aten.max, aten.min, aten.kthvalue, aten.median}


class Captured(NamedTuple):
    """`selected_from` has a copy of each map that places were picked from, as by `topk`, under the node that picked."""

    graph: Graph
    structure: Any
    snapshot: Snapshot
    selected_from: dict[Node, Tensor]


def _reads_values(op: Any, args: Sequence[Any], result: Any) -> bool:
    if op is aten.index.Tensor:  # tagged as dynamic, which it is only for masks
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if _READS_VALUES.intersection(op.tags) or op in _UNTAGGED_READERS:
        return True
    results = result if isinstance(result, tuple | list) else [result]
    return result is None or not all(x is None or isinstance(x, Tensor) for x in results)


class _Tracer(_torch.DispatchMode):
    """After a refusal it only lets the call finish."""

    def __init__(self, inputs: Sequence[Tensor], snapshot: Snapshot) -> None:
        super().__init__()
        self.graph, self.snapshot, self.device = Graph(), snapshot, inputs[0].device
        self.refusal: Uncapturable | None = None
        self.lost_gradients = False
        self.selected_from: dict[Node, Tensor] = {}
        self.python = PythonWatch(snapshot, self.refuse, self.read_on_host)
        self._nodes: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        self._memories: weakref.WeakKeyDictionary[torch.UntypedStorage, Memory] = weakref.WeakKeyDictionary()
        for x in inputs:
            self._bind(x, self.graph.placeholder("input"), Memory("caller", depends_on_input=True))

    def refuse(self, refusal: Uncapturable) -> None:
        self.refusal, self.python.is_vetting = self.refusal or refusal, False

    def read_on_host(self, x: Tensor, how: str) -> None:
        try:
            if value_of(self.node_of(x)).memory.depends_on_input:
                raise Uncapturable(f"it reads values on the host, with {how}")
        except Uncapturable as refusal:
            self.refuse(refusal)

    def _bind(self, x: Tensor, node: Node, fresh: Memory) -> None:
        if not _torch.is_ordinary_tensor(x):
            raise Uncapturable(f"it uses a {type(x).__name__} that is not a plain, strided tensor")
        memory = self._memories.setdefault(x.untyped_storage(), fresh)
        memory.depends_on_input |= fresh.depends_on_input
        node.meta["value"] = Value(x.shape, x.stride(), x.dtype, x.device, memory)
        self._nodes[id(x)] = weakref.ref(x), node

    def _add_constant(self, x: Tensor) -> Node:
        node = self.graph.create_node("get_attr", "weight")
        self._bind(x, node, Memory("model"))
        node.meta["tensor"] = x
        return node

    def node_of(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        reference, node = self._nodes.get(id(x), (None, None))
        if reference is None or node is None or reference() is not x:
            node = self._add_constant(x)
            self.snapshot.watch_tensor(x)
        value = value_of(node)
        is_moved = self._memories.get(x.untyped_storage()) is not value.memory or value.shape != x.shape
        if is_moved or (node.op == "get_attr" and value.memory.owner != "model"):
            raise Uncapturable("it makes or changes a tensor without any of torch's operators")
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, op.overloadpacket
        if torch.is_grad_enabled():
            self.lost_gradients |= needs_grad(*(x for x in _torch.tree_flatten(args)[0] if isinstance(x, Tensor)))
        if self.refusal is not None or op.namespace == "profiler":
            return op(*args, **kwargs)
        if packet not in _WHOLE and op not in _UNTAGGED_READERS and _torch.is_composite(op):
            with self:
                return _torch.decompose(op, *args, **kwargs)
        if op in DECOMPOSITIONS:
            with self:
                if (result := DECOMPOSITIONS[op](*args, **kwargs)) is not NotImplemented:
                    return result
        self.python.pause(True)
        try:
            return self._run_and_note(op, args, kwargs)
        except Exception:
            self.refuse(Uncapturable(f"it goes on after an error in {op}", final=False))
            raise
        finally:
            self.python.pause(False)

    def _run_and_note(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            node = self._add_call(op, args, kwargs)
        except Uncapturable as refusal:
            self.refuse(refusal)
            return op(*args, **kwargs)
        operation = OPERATIONS.get(op)
        if operation is not None and operation.name in ("conv", "norm_act") and self.device.type == "cuda":
            result = operation.stand_in(args[0], args[1], kwargs)  # the rewrites need other kernels, so compile none
        else:
            result = op(*args, **kwargs)
        try:
            if written_by(node):
                map_aggregate((args, kwargs), self.node_of)  # which refuses an `out` that has been resized
            self._note_result(node, op, args, result)
        except Uncapturable as refusal:
            self.refuse(refusal)
        return result

    def _add_call(self, op: Any, args: Any, kwargs: Any) -> Node:
        if op.namespace not in ("aten", "steelblocks"):
            raise Uncapturable(f"it calls {op}, which may do more than compute its result")
        if op is aten.lift_fresh.default:  # all that torch.tensor() shows, even if it has read other tensors
            live = (node for reference, node in self._nodes.values() if reference() is not None)
            if any(value.memory.depends_on_input and value.shape.numel() == 1 for value in map(value_of, live)):
                raise Uncapturable("it may make a tensor from values that it has read on the host")
            return self.graph.create_node("call_function", aten.clone.default, (self._add_constant(args[0].clone()),))
        if torch.Tag.inplace_view in op.tags:
            if op.overloadpacket not in _RESHAPES_IN_PLACE or value_of(self.node_of(args[0])).memory.owner != "call":
                raise Uncapturable(f"it changes a tensor's shape or memory in place, with {op}")
            op = _torch.out_of_place(op)
        node = self.graph.create_node("call_function", op, *map_aggregate((args, kwargs), self.node_of), "value")
        if torch.Tag.nondeterministic_seeded in op.tags and arguments_of(node).get("dropout_p") != 0:
            raise Uncapturable(f"it draws random numbers, with {op}")
        if any(value_of(x).memory.owner != "call" for x in written_by(node)):
            raise Uncapturable(f"it changes an argument or a tensor of its own in place, with {op}", final=False)
        if op.overloadpacket in (aten.batch_norm, aten.native_batch_norm, aten.instance_norm):
            named = arguments_of(node)
            if named["running_mean"] is not None and named.get("training", named.get("use_input_stats")):
                raise Uncapturable("it moves a norm's running statistics")
        return node

    def _note_result(self, node: Node, op: Any, args: Any, result: Any) -> None:
        depends = any(value_of(x).memory.depends_on_input for x in node.all_input_nodes)
        if depends and _reads_values(op, args, result):
            raise Uncapturable(f"it branches on values, or takes a shape from them, with {op}")
        if op.overloadpacket in _SELECTIONS and depends and args[0].is_floating_point():
            self.selected_from[node] = args[0].clone()
        for written in written_by(node):
            value_of(written).memory.depends_on_input |= depends
        is_passed_on = op.overloadpacket in _WHOLE and result is args[0] and not written_by(node)
        if isinstance(result, Tensor) and not is_passed_on:
            outputs = [(result, node)]
        elif isinstance(result, tuple | list):
            tensors = [(index, x) for index, x in enumerate(result) if isinstance(x, Tensor)]
            outputs = [(x, self.graph.call_function(operator.getitem, (node, index))) for index, x in tensors]
        else:
            outputs = []
        for x, own in outputs:
            if depends and x.device != self.device and x.numel() > 1:
                raise Uncapturable(f"it moves values from {self.device} to {x.device}")
            self._bind(x, own, Memory("call", depends))

    def finish(self, result: Any) -> Any:
        """Ends the graph with the result's leaves. Gives the result's structure."""
        leaves, structure = _torch.tree_flatten(result)
        for leaf in leaves:
            if not isinstance(leaf, (Tensor, *CONSTANTS)):
                raise Uncapturable(f"it returns a {type(leaf).__name__}, which cannot be made again")
            if type(leaf) is Tensor and vars(leaf):
                raise Uncapturable("it returns a tensor that has attributes")
            if isinstance(leaf, Tensor) and value_of(self.node_of(leaf)).memory.owner == "caller":
                raise Uncapturable("it returns an argument, or a view of one")
        self.graph.output([self.node_of(leaf) for leaf in leaves])
        return structure


def capture(
    run: Callable[[], Any], inputs: Sequence[Tensor], snapshot: Snapshot
) -> tuple[Any, Captured | Uncapturable]:
    """The result of `run()`, which reads `inputs`, and the graph that makes it or the reason that there is none."""
    tracer = _Tracer(inputs, snapshot)
    with _torch.below_autograd(), tracer, tracer.python:  # autograd would take the composite operators apart
        result = run()
    # In these two cases the tracer has changed what the model computes.
    if tracer.lost_gradients:
        return run(), Uncapturable("it uses a tensor that needs a gradient")
    if tracer.python.saw_autocast:
        return run(), Uncapturable("it switches autocast on")
    try:
        if tracer.refusal is not None:
            raise tracer.refusal
        if any(map(snapshot.leads_to, inputs)):  # the graph could not tell the two uses apart
            raise Uncapturable("it also holds one of its arguments", final=False)
        structure = tracer.finish(result)
        if not snapshot.holds():
            raise Uncapturable("it changes an attribute, an argument or a variable outside it", final=False)
    except Uncapturable as refusal:
        return result, refusal.with_traceback(None)
    return result, Captured(tracer.graph, structure, snapshot, tracer.selected_from)
