"""Random maps in every layout, and the comparison of two functions' results and gradients."""

import torch

LAYOUTS = ("channels_last", "contiguous", "sliced", "transposed")


def feature_map(*shape, dtype=torch.float32, layout="channels_last", mean=0.0, spread=1.0, grad=True):
    """A random map: "channels_last", "contiguous", "sliced" from more channels, or "transposed"."""
    return laid_out((torch.randn(shape) * spread + mean).to(dtype), layout).requires_grad_(grad)


def laid_out(x, layout):
    if layout == "sliced":
        gap = torch.full_like(x, torch.nan)
        return laid_out(torch.cat([gap, x, gap], 1), "channels_last")[:, x.shape[1] : 2 * x.shape[1]]
    order = {"contiguous": (0, 1, 2, 3), "channels_last": (0, 2, 3, 1), "transposed": (0, 1, 3, 2)}[layout]
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def result_and_gradients(function, *args, layout="channels_last"):
    """The result, then the gradient of each argument, and each parameter of a module, that requires one."""
    result = function(*args)
    parameters = function.parameters() if isinstance(function, torch.nn.Module) else ()
    leaves = [x for x in (*args, *parameters) if isinstance(x, torch.Tensor) and x.requires_grad]
    eighths = torch.randint(-16, 17, result.shape, generator=torch.Generator().manual_seed(1)) / 8  # exact in any dtype
    return [result.detach(), *torch.autograd.grad(result, leaves, laid_out(eighths.to(result.dtype), layout))]


def widened(*tensors):
    return [None if x is None else x.detach().double().requires_grad_(x.requires_grad) for x in tensors]


def assert_all_close(actual, expected, tolerance=1e-5):
    """Each tensor is within `tolerance` times the largest value of the one expected."""
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        assert a.shape == e.shape, f"tensor {index}"
        error, size = (a.double() - e.double()).abs().max().item(), e.abs().max().item()
        assert error <= tolerance * size, f"tensor {index} is off by {error:.3g}, with values up to {size:.3g}"
