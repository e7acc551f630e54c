"""torchvision's deformable convolution."""

import copy

import torch
import torchvision


def from_block(block):
    """A copy of `block` with the same state dict."""
    window = (block.kernel_size, block.stride, block.padding, block.dilation)
    plain = torchvision.ops.DeformConv2d(
        block.in_channels, block.out_channels, *window, block.groups, bias=block.bias is not None
    ).to(block.weight)
    plain.load_state_dict(block.state_dict())
    return plain.train(block.training)


class PlainPack(torch.nn.Module):
    """A layer that predicts its offsets, with copies of one of our Packs' weights under the same keys."""

    def __init__(self, pack):
        super().__init__()
        self.weight, self.bias, self.conv_offset = copy.deepcopy((pack.weight, pack.bias, pack.conv_offset))
        self.window, self.offsets = (
            (pack.stride, pack.padding, pack.dilation),
            2 * pack.deform_groups * pack.weight[0, 0].numel(),
        )

    def forward(self, x):
        maps = self.conv_offset(x)
        mask = maps[:, self.offsets :].sigmoid() if maps.shape[1] > self.offsets else None
        return torchvision.ops.deform_conv2d(x, maps[:, : self.offsets], self.weight, self.bias, *self.window, mask)
