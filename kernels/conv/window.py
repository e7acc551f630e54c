"""What the dense and the depthwise convolution share."""

from typing import NamedTuple

# The hardware's own limit. Unless it is given one, the assembler may spill a few values to fit one more block in.
MAX_REGISTERS = 255


class Window(NamedTuple):
    """The `window` of `ops.conv`."""

    stride_y: int = 1
    stride_x: int = 1
    padding_y: int = 0
    padding_x: int = 0
    dilation_y: int = 1
    dilation_x: int = 1
