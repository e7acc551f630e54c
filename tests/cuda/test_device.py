"""What only a GPU can show of the CUDA back end."""

import pytest
import torch

from steelblocks import deform_conv2d
from steelblocks.ops.deform_conv import operation
from tests.cuda.test_deform_conv import NAMES, compare, evaluate, problem

pytestmark = [pytest.mark.gpu, pytest.mark.large]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_full_size_map(device, dtype):
    tensors, window = problem(device, (4, 128, 40, 40), kernel=(5, 5), padding=(2, 2))
    compare({name: t.to(dtype) for name, t in tensors.items()}, window)


def test_opcheck(device):
    tensors, window = problem(device)
    arguments = ([tensors[name].requires_grad_() for name in NAMES], "cuda")
    torch.library.opcheck(operation.forward_op, arguments, {name: list(pair) for name, pair in window.items()})


def test_a_graph_replays_both_passes_on_new_values(device):
    """Capture happens on a side stream, and fails if a kernel is launched on another."""
    tensors, window = problem(device)
    grad = torch.randn_like(tensors["input"])
    evaluate(tensors, window, NAMES, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = evaluate(tensors, window, NAMES, grad)
    for t in tensors.values():
        t.normal_()
    graph.replay()
    torch.testing.assert_close(captured, evaluate(tensors, window, NAMES, grad))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_device(device):
    compare(*problem(torch.device("cuda", 1)))
    assert torch.cuda.current_device() == 0


def test_past_two_billion_elements(device):
    if torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs 32 GiB of free GPU memory")
    x = torch.randn(33, 256, 256, 1024, device=device, dtype=torch.float16).permute(0, 3, 1, 2)
    offset = torch.randn(33, 2, 256, 256, device=device)
    weight = torch.randn(1024, 1, 1, 1, device=device)

    def last_image(x, offset):
        x, offset = x.detach().requires_grad_(), offset.detach().requires_grad_()
        result = deform_conv2d(x, offset, weight)
        return [t[-1].clone() for t in (result, *torch.autograd.grad(result, [x, offset], x.detach()))]

    torch.testing.assert_close(last_image(x, offset), last_image(x[-1:], offset[-1:]), rtol=2e-3, atol=2e-3)
