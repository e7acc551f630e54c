"""The activations that operations take by name."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
}
# How the C++ and Triton kernels number them.
ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
