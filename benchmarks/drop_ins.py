"""Times `accelerate`, the Packs and the manual's recipes beside the code that each replaces. Prints a Markdown table.

    python -m benchmarks.drop_ins [WORD]

On one thread of the CPU, in fp32. A time is the least processor time of many calls, in turns with the other.
"""

import copy
import sys
import time

import torch
import torchvision
from torch import nn

import steelblocks
from tests.plain import recipes
from tests.plain.deform_conv import PlainPack

SECONDS = 1.0  # for each cell, and at least three turns
SIZES = {"Small": (1, 16, 12, 12), "Large": (2, 64, 80, 80)}
MODES = "inference", "training"


class Functional(nn.Module):
    """A layer that predicts offsets and a mask, and calls torchvision's function on a convolution's weight."""

    def __init__(self, channels):
        super().__init__()
        self.offset, self.mask, self.conv = (nn.Conv2d(channels, maps, 3, padding=1) for maps in (18, 9, channels))

    def forward(self, x):
        mask = 2 * self.mask(x).sigmoid()
        return torchvision.ops.deform_conv2d(x, self.offset(x), self.conv.weight, self.conv.bias, padding=1, mask=mask)


def cases(n, channels, height, width):
    """Each one's name, what the usual form is on, our form, the usual form, and their arguments."""
    x, plain = torch.randn(n, channels, height, width), Functional(channels)
    yield "`accelerate`", "torchvision", steelblocks.accelerate(copy.deepcopy(plain)), plain, [x]
    for kind in (steelblocks.DeformConv2dPack, steelblocks.ModulatedDeformConv2dPack):
        pack = kind(channels, channels, 3, padding=1)
        nn.init.normal_(pack.conv_offset.weight, 0, 0.05)
        yield f"`{kind.__name__}`", "torchvision", pack, PlainPack(pack), [x]
    points = n, height, width, channels // 16, 9
    maps = x.permute(0, 2, 3, 1).contiguous(), torch.randn(*points, 2).flatten(3), torch.rand(points).flatten(3)
    yield "DCNv3", "`grid_sample`", recipes.from_manual("dcnv3"), recipes.dcnv3, maps
    steps, weight = torch.randn(n, 9, height, width).tanh(), torch.randn(channels, channels, 1, 9) / 20
    yield "Snake convolution", "`grid_sample`", recipes.from_manual("snake"), recipes.snake, [x, steps, weight]


def least_milliseconds(functions, arguments, training):
    arguments = [x.detach().requires_grad_(training) for x in arguments]
    times, end = [[] for _ in functions], time.perf_counter() + SECONDS
    with torch.set_grad_enabled(training):
        results = [function(*arguments) for function in functions]
        torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
        grads = list(map(torch.randn_like, results))
        while len(times[0]) < 3 or time.perf_counter() < end:
            for function, grad, own in zip(functions, grads, times, strict=True):
                start = time.thread_time()
                result = function(*arguments)
                if training:
                    result.backward(grad)
                own.append(time.thread_time() - start)
    return [1e3 * min(own) for own in times]


def main(word=""):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rows = {}
    for shape in SIZES.values():
        for name, peer, *functions, arguments in cases(*shape):
            for mode in MODES if word in name else ():
                ours, theirs = least_milliseconds(functions, arguments, mode == "training")
                rows.setdefault(name, [name, peer]).append(f"{theirs / ours:.1f}×")
    print("| Ours | The usual form is on |", " | ".join(f"{size}, {mode}" for size in SIZES for mode in MODES), "|")
    print("|---|---|" + "--:|" * len(SIZES) * len(MODES))
    for cells in rows.values():
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
