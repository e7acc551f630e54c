from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import dense, empty, empty_image, image, restore


def forward(near: Tensor, far: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    n, channels, height, width = near.shape
    result, saved = empty_image(n, channels, height, width), empty(n, 4, height, width)
    native.blend_forward(
        near=image(near), far=image(far), weight=dense(weight), bias=dense(bias), saved=saved, result=result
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
    grad_near, grad_far = empty_image(n, channels, height, width), empty_image(n, channels, height, width)
    (saved,), parameters = extras, empty(weight.numel() + 2)
    native.blend_backward(
        near=image(near),
        far=image(far),
        weight=dense(weight),
        saved=saved,
        grad_output=image(grad),
        grad_near=grad_near,
        grad_far=grad_far,
        parameter_grads=parameters,
    )
    return [grad_near, grad_far, parameters[:-2].view(weight.shape), parameters[-2:]]
