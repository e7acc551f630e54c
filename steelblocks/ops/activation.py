"""The activations that operations take by name."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor


class _Request(threading.local):
    exact_tail = False


_request = _Request()


@contextmanager
def exact_silu() -> Iterator[None]:
    """Writes SiLU with Exp, for an ONNX export. ONNX Runtime's Sigmoid is right only to 1e-7, which leaves the values
    of inputs below about -12 in no order.
    """
    previous, _request.exact_tail = _request.exact_tail, True
    try:
        yield
    finally:
        _request.exact_tail = previous


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": lambda x: x / (1 + (-x).exp()) if _request.exact_tail else F.silu(x),
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "relu": F.relu,
    "relu6": F.relu6,
    "hardswish": F.hardswish,
}
# How the C++ and Triton kernels number them.
ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
