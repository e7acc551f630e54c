from collections.abc import Sequence

import torch
from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import dense, empty_image, flat, image, restore
from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.window import output_shape


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    *,
    window: Sequence[int],
    groups: int,
    activation: str,
) -> list[Tensor]:
    result = empty_image(*output_shape(input.shape, weight.shape, window))
    native.conv_forward(
        image(input), flat(weight), dense(bias), image(skip), result, ACTIVATION_CODES[activation], *window
    )
    return [restore(result, input)]


def backward(
    grad: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    *,
    window: Sequence[int],
    groups: int,
    activation: str,
) -> list[Tensor | None]:
    if activation != "none":
        raise NotImplementedError(
            "the convolution's fused activation is for inference; conv2d keeps it out of autograd"
        )
    grad, weight = image(grad), flat(weight)
    grad_input = grad_weight = None
    if needs[0]:
        n, channels, height, width = input.shape
        grad_input = empty_image(n, channels, height, width)
        native.conv_input_grad(grad, weight, grad_input, *window)
    if needs[1]:
        grad_weight = torch.empty_like(weight)
        native.conv_weight_grad(image(input), grad, grad_weight, *window)
    return [grad_input, grad_weight, grad.sum((0, 2, 3)) if needs[2] else None, grad]
