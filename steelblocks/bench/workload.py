"""A case made concrete: seeded weights and inputs, a step to time, and the reference's answer to check it by."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

import steelblocks
from steelblocks.bench.cases import Case
from steelblocks.bench.check import Expected, exact_reference

# Runs once, waits for the device, and gives the result followed by any gradients.
Step = Callable[[], list[Tensor]]


def waiting(step: Step, device: torch.device) -> Step:
    """`step`, returning only once the device has finished."""

    def step_and_wait() -> list[Tensor]:
        answer = step()
        torch.cuda.synchronize(device)
        return answer

    return step_and_wait if device.type == "cuda" else step


def warm(step: Step) -> list[Tensor]:
    """The answer of the third call. By then launches are planned, and any graph has been captured."""
    step()
    step()
    return step()


@torch.no_grad()
def randomise(module: nn.Module) -> nn.Module:
    """Gives every layer a visible share of the output, and DLKA offsets of about a pixel."""
    for parameter in filter(lambda p: p.requires_grad, module.parameters()):
        parameter.normal_(std=parameter[0].numel() ** -0.5 if parameter.dim() > 1 else 0.5)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None:
            norm.weight.uniform_(0.5, 1.5)
            norm.running_mean.normal_(std=0.1)
            norm.running_var.uniform_(0.5, 1.5)
    return module


class Workload:
    """Inference runs in `dtype`. Training runs under autocast to it, except for a bare deformable convolution, where
    autocast would put torchvision back into fp32."""

    def __init__(self, case: Case, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self.case, self.device = case, device
        self.dtype = dtype or (torch.float16 if device.type == "cuda" else torch.float32)
        torch.manual_seed(0)
        self.module = randomise(case.build()).to(self.dtype).to(device, torch.float32).train(case.training)
        shapes = [case.shape]
        bare = isinstance(self.module, steelblocks.DeformConv2d)
        if isinstance(self.module, steelblocks.DeformConv2d):
            shapes.append((case.shape[0], 2 * math.prod(self.module.kernel_size), *case.shape[2:]))
        self.autocast = case.training and self.dtype != torch.float32 and not bare
        # Values that `dtype` holds exactly, so that every precision is given the same problem.
        self.inputs = [self._random(shape).float() for shape in shapes]
        self._grad: Tensor | None = None

    def _random(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def step(
        self,
        module: nn.Module,
        memory_format: torch.memory_format,
        dtype: torch.dtype | None = None,
        wrap: Callable[[nn.Module], Any] = lambda module: module,
    ) -> Step:
        """A step of a copy of `module`, which `wrap` may deploy or compile."""
        dtype = dtype or self.dtype
        autocast = self.autocast and dtype != torch.float32
        module = copy.deepcopy(module).to(memory_format=memory_format)
        module.to(torch.float32 if autocast else dtype)
        inputs = [x.to(dtype, memory_format=memory_format, copy=True) for x in self.inputs]
        forward = wrap(module)

        def infer() -> list[Tensor]:
            with torch.inference_mode():
                return [forward(*inputs)]

        if not self.case.training:
            return waiting(infer, self.device)
        leaves: list[Any] = [x.requires_grad_() for x in inputs if self.case.input_grad]
        leaves += [p for p in module.parameters() if p.requires_grad]

        @functools.cache
        def upstream(shape: torch.Size, result_dtype: torch.dtype) -> Tensor:
            if self._grad is None:  # small enough for a half-precision sum over a batch's pixels
                self._grad = self._random(shape) / 64
            return self._grad.to(result_dtype, memory_format=memory_format)

        def train() -> list[Tensor]:
            for leaf in leaves:
                leaf.grad = None
            with torch.autocast(self.device.type, dtype) if autocast else nullcontext():
                result = forward(*inputs)
            result.backward(upstream(result.shape, result.dtype))
            return [result.detach(), *(leaf.grad for leaf in leaves)]

        return waiting(train, self.device)

    def ours(self) -> Step:
        """The module as the case uses it, on whichever back end is chosen when the step runs."""
        if self.case.mode == "deployed":
            return self.step(self.module, self.case.memory_format, wrap=steelblocks.deploy)
        return self.step(self.module, self.case.memory_format)

    def reference(self) -> Step:
        """The same on the reference back end."""
        return steelblocks.use_backend("reference")(self.ours())

    @functools.cached_property
    def expected(self) -> Expected:
        """On contiguous maps: torch's channels-last BatchNorm on a CPU is off by 2e-4 over a million pixels."""
        with exact_reference():
            exact = self.step(self.module, torch.contiguous_format, torch.float32)()
            rounded = None if self.dtype == torch.float32 else self.step(self.module, torch.contiguous_format)()
        return Expected(exact, rounded, exact[0][:, 0].numel())

    def check(self, answer: Sequence[Tensor], tolerance: float | None = None) -> float:
        """See `Expected.check`."""
        return self.expected.check(self.case.name, answer, tolerance)
