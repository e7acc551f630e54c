"""torchvision's deformable convolution."""

import torchvision


def from_block(block):
    """A copy of `block` with the same state dict."""
    window = (block.kernel_size, block.stride, block.padding, block.dilation)
    plain = torchvision.ops.DeformConv2d(
        block.in_channels, block.out_channels, *window, block.groups, bias=block.bias is not None
    ).to(block.weight)
    plain.load_state_dict(block.state_dict())
    return plain.train(block.training)
