"""One function call, captured as a CUDA graph."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, cuda

from steelblocks import _torch

aten = torch.ops.aten

_COPIES = (aten.to, aten._to_copy, aten.copy_, aten.copy, aten.type_as)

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


class _HostWatch(_torch.DispatchMode):
    """Notes the memory in use, and any operator that needs the host, which would fail a capture and can upset CUDA."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.found: str | None = None
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in _torch.tree_flatten((args, kwargs, result))[0] if isinstance(leaf, Tensor)]
        self.storages.update(tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
        # One number from the host is only a fill. The graph has no other operator that reads values: see `capture`.
        waits = func.overloadpacket in (aten.index_put, aten.index_put_) and not (args[2].dim() == 0 and args[2].is_cpu)
        waits = waits and any(index is not None and index.dtype == torch.bool for index in args[1])
        # A number on the host can be an operand, but not be copied to or from the device.
        crosses = func.overloadpacket in _COPIES and any(tensor.device == self.device for tensor in tensors)
        held = [tensor for tensor in tensors if tensor.numel() > 0 and (tensor.dim() > 0 or crosses)]
        if waits:
            self.found = f"{func} waits for values from the device"
        elif any(tensor.device != self.device for tensor in held):
            self.found = f"{func} uses a tensor that is not on {self.device}"
        return result


class CapturedCall:
    """Calls `function(tensors)` by replaying its kernels. Calls must not overlap, and have tensors like `examples`.

    Raises:
        RuntimeError: The function cannot be captured.
    """

    def __init__(self, function: Callable[[Sequence[Tensor]], list[Tensor]], examples: Sequence[Tensor]) -> None:
        self.device = examples[0].device
        self.inputs = [example.detach().clone() for example in examples]
        home = self.latest = cuda.current_stream(self.device)
        side = cuda.Stream(self.device, priority=-2)  # streams are pooled, and other threads mostly use priority 0
        side.wait_stream(home)
        with _capturing, cuda.device(self.device), cuda.stream(side):
            try:
                # A rehearsal on the capture's stream, where libraries then set up their workspaces.
                with _HostWatch(self.device) as watch:
                    function(self.inputs)
                if watch.found:
                    raise RuntimeError(watch.found)
                self.borrowed = list(watch.storages)  # the graph will hold bare addresses of what outlived it
                self.graph = cuda.CUDAGraph()
                with _recording(self.graph):
                    self.outputs = function(self.inputs)
            finally:
                home.wait_stream(side)
        self.finished = cuda.Event()
        self.finished.record(home)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The function's results, in memory of their own. Work goes on the current stream, after the last call's."""
        stream = cuda.current_stream(self.device)
        if stream != self.latest:
            stream.wait_event(self.finished)
            self.latest = stream
            for fixed in self.inputs:
                fixed.record_stream(stream)
        for fixed, tensor in zip(self.inputs, tensors, strict=True):
            fixed.copy_(tensor)
        self.graph.replay()
        outputs = [output.clone() for output in self.outputs]
        self.finished.record(stream)
        return outputs
