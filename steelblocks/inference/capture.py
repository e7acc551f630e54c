"""One function call, captured as a CUDA graph."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, cuda
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

aten = torch.ops.aten

# What may go into a captured call, or come out of it, beside tensors.
CONSTANTS = (type(None), bool, int, float, str)

_COPIES = (aten.to, aten._to_copy, aten.copy_, aten.type_as)

_capturing = threading.Lock()  # a process can capture one graph at a time


@contextmanager
def _recording(graph: cuda.CUDAGraph) -> Iterator[None]:
    # Dropped graphs' memory and the rehearsal's is cached where nothing else can use it, and a capture cannot free it.
    cuda.empty_cache()
    collecting = gc.isenabled()
    gc.disable()  # collecting a dead graph would break this capture
    try:
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()
    finally:
        if collecting:
            gc.enable()


class _HostWatch(TorchDispatchMode):
    """Notes the memory in use, and any operator that needs the host, which would fail a capture and can upset CUDA."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.found: str | None = None
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it never runs under torch.compile, whose import takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        self.storages.update(tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
        if func is aten.index.Tensor:  # tagged as dynamic, which it is only for masks
            dynamic = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif func.overloadpacket in (aten.index_put, aten.index_put_):  # one number from the host is only a fill
            fills = args[2].dim() == 0 and args[2].is_cpu
            dynamic = not fills and any(index is not None and index.dtype == torch.bool for index in args[1])
        elif func is aten.is_nonzero.default:  # `if tensor:` in inference mode, which has no tag
            dynamic = True
        else:
            dynamic = torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags
        # A number on the host can be an operand, but not be copied to or from the device.
        crosses = func.overloadpacket in _COPIES and any(tensor.device == self.device for tensor in tensors)
        held = [tensor for tensor in tensors if tensor.numel() > 0 and (tensor.dim() > 0 or crosses)]
        if dynamic:
            self.found = f"{func} waits for values from the device"
        elif func is aten.lift_fresh.default and result.device == self.device:  # all that torch.tensor() shows
            self.found = f"a tensor on {self.device} is made from values on the host"
        elif any(tensor.device != self.device for tensor in held):
            self.found = f"{func} uses a tensor that is not on {self.device}"
        return result


class CapturedCall:
    """Calls `function(tensors)` by replaying its kernels. Calls must not overlap.

    The tensors must have the shapes of `examples`, and are cast to their dtypes.

    Raises:
        RuntimeError: The function cannot be captured.
    """

    def __init__(self, function: Callable[[Sequence[Tensor]], Any], examples: Sequence[Tensor]) -> None:
        self.device = examples[0].device
        self.inputs = [example.detach().clone() for example in examples]
        home = self.latest = cuda.current_stream(self.device)
        side = cuda.Stream(self.device, priority=-2)  # streams are pooled, and other threads mostly use priority 0
        side.wait_stream(home)
        # Autocast's cache of lowered weights is freed when its block ends, so a graph must not read from it.
        uncached = torch.autocast(
            self.device.type, enabled=torch.is_autocast_enabled(self.device.type), cache_enabled=False
        )
        with _capturing, cuda.device(self.device), cuda.stream(side), uncached:
            try:
                # The graph will hold bare addresses of what outlived the rehearsal, such as a grid that a model caches
                # and replaces when another shape comes.
                self.borrowed = list(self._rehearse(function))
                self.graph = cuda.CUDAGraph()
                with _recording(self.graph):
                    result = function(self.inputs)
            finally:
                home.wait_stream(side)
        self.outputs, self.structure = tree_flatten(result)
        self.finished = cuda.Event()
        self.finished.record(home)

    def _rehearse(self, function: Callable[[Sequence[Tensor]], Any]) -> Iterable[torch.UntypedStorage]:
        """Runs the function on the capture's stream, where libraries then set up their workspaces, and vets it.

        Gives the memory that it used, by weak references.
        """
        with _HostWatch(self.device) as watch:
            result = function(self.inputs)
        if watch.found:
            raise RuntimeError(watch.found)
        for leaf in tree_leaves(result):
            if not isinstance(leaf, (Tensor, *CONSTANTS)):
                raise RuntimeError(f"it returns a {type(leaf).__name__}, which cannot be copied out of a graph")
        return watch.storages

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        """The function's result, in memory of its own. Work goes on the current stream, after the previous call's."""
        stream = cuda.current_stream(self.device)
        if stream != self.latest:
            stream.wait_event(self.finished)
            self.latest = stream
            for fixed in self.inputs:
                fixed.record_stream(stream)
        for fixed, tensor in zip(self.inputs, tensors, strict=True):
            fixed.copy_(tensor)
        self.graph.replay()
        outputs = [output.clone() if isinstance(output, Tensor) else output for output in self.outputs]
        self.finished.record(stream)
        return tree_unflatten(outputs, self.structure)
