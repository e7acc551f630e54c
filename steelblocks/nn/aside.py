"""Independent branches of a model, which a CUDA graph runs side by side."""

from collections.abc import Callable

import torch
from torch import Tensor, cuda


def is_captured(x: Tensor) -> bool:
    return x.is_cuda and not torch.compiler.is_compiling() and cuda.is_current_stream_capturing()


class Aside:
    """`function(x)` on another stream, beside whatever the current one does until `result` is called."""

    def __init__(self, function: Callable[[Tensor], Tensor], x: Tensor) -> None:
        self.input = x  # or the current stream could reuse its memory
        self.stream = cuda.Stream(x.device, priority=-1)  # streams are pooled, and other threads mostly use priority 0
        self.stream.wait_stream(cuda.current_stream(x.device))
        with cuda.stream(self.stream):
            self.output = function(x)

    def result(self) -> Tensor:
        cuda.current_stream(self.input.device).wait_stream(self.stream)
        return self.output
