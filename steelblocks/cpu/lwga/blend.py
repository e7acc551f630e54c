from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import dense, empty, empty_image, readable_image, restore


def forward(near: Tensor, far: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    n, channels, height, width = near.shape
    x = readable_image(near)
    result, saved = empty_image(n, channels, height, width, x.dtype), empty(n, 4, height, width)
    native.blend_forward(
        near=x, far=readable_image(far, x), weight=dense(weight), bias=dense(bias), saved=saved, result=result
    )
    return [restore(result, near), saved]


def backward(
    grad: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    near: Tensor,
    far: Tensor,
    weight: Tensor,
    bias: Tensor,
) -> list[Tensor | None]:
    n, channels, height, width = near.shape
    x = readable_image(near)
    grad_near, grad_far = (empty_image(n, channels, height, width, x.dtype) for _ in range(2))
    (saved,), parameters = extras, empty(weight.numel() + 2)
    native.blend_backward(
        near=x,
        far=readable_image(far, x),
        weight=dense(weight),
        saved=saved,
        grad_output=readable_image(grad, x),
        grad_near=grad_near,
        grad_far=grad_far,
        parameter_grads=parameters,
    )
    return [grad_near, grad_far, parameters[:-2].view(weight.shape), parameters[-2:]]
