from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty_image, readable_image


def add_groups(whole: Tensor, groups: Sequence[Tensor]) -> Tensor:
    whole = readable_image(whole)
    n, channels, height, width = whole.shape
    result = empty_image(n, channels, height, width, whole.dtype)
    native.add_groups(whole=whole, groups=[readable_image(group, whole) for group in groups], result=result)
    return result
