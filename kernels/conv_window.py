"""A convolution's window, by name."""

from typing import NamedTuple


class Window(NamedTuple):
    """The `window` of `ops.conv`."""

    stride_y: int = 1
    stride_x: int = 1
    padding_y: int = 0
    padding_x: int = 0
    dilation_y: int = 1
    dilation_x: int = 1
