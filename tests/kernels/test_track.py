import torch
from torch import nn

from steelblocks.nn.norms import track
from tests.kernels.cases import Case, Limits, checks_of


class Tracked(nn.BatchNorm2d):
    def forward(self, statistics):
        track(self, statistics[:, 3:], 5)
        return self.running_mean


def tracked(channels, momentum, dtype=torch.float32):
    return lambda: (Tracked(channels, momentum=momentum, dtype=dtype), torch.rand(2, 3 + channels))


CASES = [
    Case("two-programs", tracked(300, 0.03), backward=False, limits=Limits(registers=32, architectures=[90])),
    Case("one-channel", tracked(1, 1.0), backward=False),
    Case("bf16", tracked(5, 0.7, torch.bfloat16), backward=False, tolerance=2**-7),
]
test_interpreted, test_on_gpu, test_compiled = checks_of(CASES)
