"""A model's forward and backward passes as CUDA graphs, so that a step costs two launches and not a thousand."""

import gc
from typing import Any

import torch
from torch import Tensor, nn


class _Maps(nn.Module):
    """What is captured. Capturing replaces a module's `forward`, and the model must keep its own."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            return tuple(self.model(images))


class HalfPrecision(nn.Module):
    """Runs a model under autocast: from graphs for batches shaped like `example`, and eagerly for any other.

    The graphs reuse their memory. So the maps last only until the next call, and each parameter must already have a
    `grad` to add to, or autograd would adopt the graph's own buffer.
    """

    def __init__(self, model: nn.Module, example: Tensor | None) -> None:
        super().__init__()
        self.eager, self.shape = _Maps(model), None if example is None else example.shape
        if example is not None:
            gc.collect()  # an earlier graph that is destroyed during a capture would invalidate it
            buffers = [buffer.clone() for buffer in model.buffers()]
            self.graphed: Any = torch.cuda.make_graphed_callables(_Maps(model), (example,))
            # The passes that precede a capture have moved BatchNorm's running statistics.
            for buffer, saved in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(saved)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.graphed(images) if images.shape == self.shape else self.eager(images)
