"""A detection head's logits as N×(4+classes)×points: centre x, centre y, width and height in pixels, then the scores.

The tensors are each level's box logits, then each level's class logits. The result is in fp32 at least, and nothing
here is lowered by autocast: bf16 cannot tell 600 pixels from 602. The kernels are for inference.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from steelblocks.ops.operation import Operation, for_inference

BINS = 16  # each side of a box is a distribution over the distances 0 to 15 cells


def levels_of(tensors: Sequence[Tensor], strides: Sequence[int]) -> Iterator[tuple[Tensor, Tensor, int]]:
    return zip(tensors[: len(strides)], tensors[len(strides) :], strides, strict=True)


def reference(*tensors: Tensor, strides: Sequence[int]) -> list[Tensor]:
    levels = []
    for box, logits, stride in levels_of(tensors, strides):
        n, _, height, width = box.shape
        exact = torch.promote_types(box.dtype, torch.float32)
        bins, rows, columns = (torch.arange(size, device=box.device).to(exact) for size in (BINS, height, width))
        sides = box.permute(0, 2, 3, 1).to(exact).reshape(n, height, width, 4, BINS)
        before, after = (sides.softmax(4) * bins).sum(4).split(2, 3)
        cells = torch.stack([columns.expand(height, width), rows[:, None].expand(height, width)], 2)
        centre = cells + 0.5 + (after - before) / 2
        scores = logits.permute(0, 2, 3, 1).to(exact).sigmoid()
        levels.append(torch.cat([centre * stride, (before + after) * stride, scores], 3).flatten(1, 2))
    return [torch.cat(levels, 1).transpose(1, 2).contiguous()]


def outputs(*tensors: Tensor, strides: Sequence[int]) -> list[Tensor]:
    points = sum(box.shape[2] * box.shape[3] for box in tensors[: len(strides)])
    return [tensors[0].new_empty(tensors[0].shape[0], 4 + tensors[-1].shape[1], points, dtype=torch.float32)]


operation = Operation("decode", "int[] strides", reference, outputs, for_inference, keeps_format=False)
