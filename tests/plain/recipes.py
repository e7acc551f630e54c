"""DCNv3 and snake convolution as they are usually written in PyTorch, on `grid_sample`, and the manual's forms."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F


def from_manual(name):
    """The function of that name in docs/recipes.md."""
    text = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
    namespace = {}
    exec(
        "import torch, steelblocks\n" + re.search(rf"^def {name}\(.*?\n\n", text, re.MULTILINE | re.DOTALL)[0],
        namespace,
    )
    return namespace[name]


def dcnv3(x, offset, mask):
    """Each offset is (dx, dy), and the taps run down each column in turn."""
    n, height, width, channels = x.shape
    groups, around = mask.shape[3] // 9, torch.arange(-1.0, 2)
    pixels = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)[:, None, None]
    points = offset.view(n, height * width, groups, 9, 2) + (pixels + torch.cartesian_prod(around, around))
    grid = ((2 * points + 1) / torch.tensor([width, height]) - 1).transpose(1, 2).flatten(0, 1)
    maps = x.permute(0, 3, 1, 2).reshape(n * groups, -1, height, width)
    shares = mask.view(n, height * width, groups, 9).transpose(1, 2).reshape(n * groups, 1, -1, 9)
    result = (F.grid_sample(maps, grid, align_corners=False) * shares).sum(3)
    return result.view(n, channels, height, width).permute(0, 2, 3, 1).contiguous()


def snake(x, steps, weight):
    """Samples a map that is K times as wide, and convolves it with stride K."""
    (n, taps, height, width), half = steps.shape, steps.shape[1] // 2
    drift = {half: torch.zeros_like(steps[:, half])}
    for distance in range(1, half + 1):
        for side in (-1, 1):
            drift[half + side * distance] = drift[half + side * (distance - 1)] + steps[:, half + side * distance]
    ys = torch.arange(height)[:, None, None] + torch.stack([drift[tap] for tap in range(taps)], 3)
    xs = (torch.arange(width)[:, None] + torch.arange(-half, half + 1)).expand_as(ys)
    grid = torch.stack([(2 * xs + 1) / width - 1, (2 * ys + 1) / height - 1], 4).view(n, height, width * taps, 2)
    return F.conv2d(F.grid_sample(x, grid, align_corners=False), weight, stride=(1, taps))
