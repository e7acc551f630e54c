"""What a block's call costs on a GPU: its launches, torch's among them, and the least time that an H100 needs for ours.

The times leave out latency, conflicts between atomics and the launches themselves. Never publish them.
"""

from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from steelblocks.ops import operation
from tests.gpusim.device import H100_PROCESSORS

CLOCK, BANDWIDTH, SCHEDULERS = 1.755e9, 3.0e12, 4
_WITHOUT_LAUNCH = {"set_", "detach", "_unsafe_view", "lift_fresh"}


class Floors(NamedTuple):
    """Microseconds, by each of three limits."""

    issue: float
    lines: float
    memory: float


def floors(counts):
    cycles = min(counts.blocks, H100_PROCESSORS) * CLOCK
    seconds = counts.instructions / (SCHEDULERS * cycles), counts.lines / cycles, counts.bytes_used / BANDWIDTH
    return Floors(*(1e6 * time for time in seconds))


class _TorchLaunches(TorchDispatchMode):
    """Adds to a list the name of each of torch's operators that does work. A convolution's backward counts once."""

    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if not operator.is_view and "empty" not in name and name not in _WITHOUT_LAUNCH:
            self.launches.append(name)
        return operator(*args, **kwargs or {})


def call_counted(launches, block, shapes, train, dtype=torch.float16, autocast=False):
    """Calls a block on random channels-last maps, and adds torch's launches to the emulated device's `launches`.

    Without `autocast`, convolutions' weights are cast beforehand, as autocast would hand them over.
    """
    parameters = []
    if isinstance(block, torch.nn.Module):
        for layer in block.train(train).modules():
            if hasattr(layer, "weight") and layer.weight.dim() == 4:
                layer.to(dtype=None if autocast else dtype, memory_format=torch.channels_last)
        parameters = list(block.parameters())
    maps = [torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last) for shape in shapes]
    leaves = [x.requires_grad_() for x in maps if x.shape[1] > 3] + parameters  # an image needs no gradient
    with mock.patch.object(operation, "_observed", return_value=False), torch.set_grad_enabled(train):
        with _TorchLaunches(launches), torch.autocast("cpu", dtype, enabled=autocast):
            result = block(*maps)
        if train:
            grad_output = torch.randn_like(result)
            with _TorchLaunches(launches):
                torch.autograd.grad(result, leaves, grad_output)
