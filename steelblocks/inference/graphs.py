"""Inference through CUDA graphs, which launch all of a model's kernels in one call."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, cuda, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from steelblocks import backends
from steelblocks.inference.capture import CONSTANTS, CapturedCall
from steelblocks.inference.precision import as_first_seen
from steelblocks.ops.operation import is_transformed, needs_grad
from steelblocks.ops.tuning import tuning
from steelblocks.tracing import is_exporting

DEVICE_TYPE = "cuda"


_Plan = CapturedCall | int | None  # a graph, the number of calls so far, or None for what cannot be captured


class _Cache:
    """What to do for each kind of call, least recently used first. A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.plans: OrderedDict[Hashable, _Plan] = OrderedDict()
        self.evicted = 0  # graphs
        self.slots: list[tuple[dict[str, Any], str]] = []
        self.stamp: list[Any] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Cache, ()

    def clear(self) -> None:
        with self.lock:
            self.plans.clear()

    def _read_stamp(self) -> list[Any]:
        tensors = [table.get(name) for table, name in self.slots]
        return [None if t is None else (t.data_ptr(), t.is_inference() or t._version) for t in tensors]

    def is_current(self) -> bool:
        """False if a parameter or buffer has moved or changed: a graph holds bare addresses."""
        return bool(self.plans) and self._read_stamp() == self.stamp

    def restart(self, module: nn.Module) -> None:
        self.plans.clear()
        tables: list[Any] = [table for part in module.modules() for table in (part._parameters, part._buffers)]
        self.slots = [(table, name) for table in tables for name in table]
        self.stamp = self._read_stamp()


def _numerics() -> tuple[Any, ...]:
    """torch's settings that choose a kernel or its precision."""
    cudnn: Any = torch.backends.cudnn
    matmul, attention = torch.backends.cuda.matmul, torch.backends.cuda
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        cudnn.enabled,
        cudnn.deterministic,
        cudnn.benchmark,
        cudnn.conv.fp32_precision,
        cudnn.rnn.fp32_precision,
        matmul.fp32_precision,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
        attention.flash_sdp_enabled(),
        attention.mem_efficient_sdp_enabled(),
        attention.cudnn_sdp_enabled(),
        attention.math_sdp_enabled(),
    )


def _signature(leaves: Sequence[Any], tensors: Sequence[Tensor]) -> tuple[Any, ...] | None:
    """All that a graph fixes about a call with these arguments, or None if no graph can serve it."""
    if not tensors or (device := tensors[0].device).type != DEVICE_TYPE or needs_grad(*tensors):
        return None
    arguments: list[Any] = []
    for x in leaves:
        if type(x) is Tensor and x.device == device and x.layout == torch.strided and x.numel() > 0:
            arguments.append((x.shape, x.stride(), x.dtype))
        elif type(x) in CONSTANTS:
            arguments.append((type(x), x))
        else:
            return None
    if cuda.is_current_stream_capturing() or torch._C._len_torch_dispatch_stack() > 0 or is_transformed():
        return None
    autocast = torch.is_autocast_enabled(DEVICE_TYPE) and torch.get_autocast_dtype(DEVICE_TYPE)
    modes = autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), backends.choice.name
    return device, tuple(arguments), modes, _numerics()


class GraphReplay(nn.Module):
    """Runs `module` from CUDA graphs, with the results that it would give itself. Its attributes show through.

    A graph serves one set of input shapes, dtypes and device, under one state of torch's TF32, determinism and like
    settings. It is captured on the second such call, so a shape that comes once costs no capture. Outputs are copies
    that a caller may keep. Threads may share the wrapper. Graphs are dropped when the weights are moved, cast or
    changed. A capture costs many calls' time, so whenever `max_graphs` more have been evicted, a shape must come twice
    as often before it is captured, up to 64 times.

    The calls before a capture time our convolutions against cuDNN's, and keep the faster: see `ops.tuning`.

    The module is simply called where a graph cannot serve: in training mode, on the CPU, for gradients, under export,
    compilation or another capture, and, with a warning, if it needs the host in the middle of its work. The module's
    Python code, hooks included, does not run in a replay.

    Args:
        max_graphs: How many graphs to keep. Each holds the memory of one forward pass.
    """

    def __init__(self, module: nn.Module, max_graphs: int = 8) -> None:
        super().__init__()
        if max_graphs < 1:
            raise ValueError(f"max_graphs must be at least 1, got {max_graphs}")
        self.module, self.max_graphs, self.training = module, max_graphs, module.training
        self._cache = _Cache()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._modules["module"]  # the device is idle until the replay, so microseconds count
        if torch.compiler.is_compiling() or is_exporting() or module.training:
            return module(*args, **kwargs)
        is_single = len(args) == 1 and type(args[0]) is Tensor and not kwargs
        leaves, structure = (args, None) if is_single else tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if type(leaf) is Tensor]
        if (signature := _signature(leaves, tensors)) is None:
            return module(*args, **kwargs)

        def call(tensors: Sequence[Tensor]) -> Any:
            if structure is None:
                return module(*tensors)
            remaining = iter(tensors)
            args, kwargs = tree_unflatten([next(remaining) if type(x) is Tensor else x for x in leaves], structure)
            return module(*args, **kwargs)

        key, cache = (signature, structure), self._cache
        with cache.lock:
            plan = cache.plans.get(key, 0)
            # The weights are checked while the device works. A stale graph is harmless: it keeps the memory it reads.
            result = plan(tensors) if isinstance(plan, CapturedCall) else None
            if not cache.is_current():
                cache.restart(module)
                plan = 0
            if isinstance(plan, int) and plan < 2 ** min(cache.evicted // self.max_graphs, 6):
                with tuning():
                    result = call(tensors)
                differentiable = any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(result))
                cache.plans[key] = None if differentiable else plan + 1
                cache.plans.move_to_end(key)
                if len(cache.plans) > self.max_graphs:
                    cache.evicted += isinstance(cache.plans.popitem(last=False)[1], CapturedCall)
                return result
            cache.plans.move_to_end(key)
            if isinstance(plan, int):
                try:
                    plan = cache.plans[key] = CapturedCall(call, as_first_seen(module, tensors))
                except RuntimeError as error:
                    plan = cache.plans[key] = None
                    warnings.warn(f"{type(module).__name__} runs without a CUDA graph: {error}", stacklevel=4)
                else:
                    result = plan(tensors)
            if plan is not None:
                return result
        return call(tensors)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._cache.clear()  # now, so that a model moved off a GPU leaves no memory behind on it
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._cache.clear()  # tensors made in inference mode do not count their changes
        super()._load_from_state_dict(*args)
