from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from steelblocks import DeformConv2d, portable_onnx
from tests.onnx_runtime import export, operators, run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def arguments(n, height, width, masked=True):
    size = ((height + 2 - 3) // 2 + 1, width + 4 - 2)
    mask = [torch.rand(n, 3 * 6, *size)] if masked else []
    return torch.randn(n, 6, height, width), 2 * torch.randn(n, 3 * 12, *size), *mask


def module(bias):
    """No two of its sizes are alike, so that none can stand in for another."""
    return DeformConv2d(6, 4, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2, bias=bias).eval()


@pytest.mark.parametrize(
    ("dynamo", "opset", "portable", "bias", "masked", "sampler"),
    [
        (False, None, False, False, True, "DeformConv"),
        (False, 19, False, True, False, "DeformConv"),
        (False, 19, True, False, False, "GridSample"),
        (False, 18, False, True, True, "GridSample"),
        (False, 16, False, False, True, "GridSample"),
        (False, 12, False, True, True, "GatherElements"),
        (True, None, False, True, True, "DeformConv"),
        (True, 18, False, False, True, "GridSample"),
    ],
)
def test_each_form_at_sizes_it_was_not_traced_at(dynamo, opset, portable, bias, masked, sampler):
    model = module(bias)
    with portable_onnx() if portable else nullcontext():
        proto = export(model, arguments(2, 9, 8, masked), dynamo, opset)
    assert operators(proto) & {"DeformConv", "GridSample", "GatherElements"} == {sampler}
    for shape in ((3, 11, 21), (1, 1, 1)):
        inputs = arguments(*shape, masked)
        inputs[1].view(-1)[::7] = inputs[1].view(-1)[::7].round()
        inputs[1].view(-1)[:3] = torch.tensor([1e4, -1e30, torch.inf])
        assert_close(run(proto, *inputs), model(*inputs), atol=2e-5, rtol=1e-5)


@torch.no_grad()
def test_half_input_keeps_its_fp32_offsets():
    model, (x, offset) = module(True).half(), arguments(1, 3, 640, masked=False)
    proto = export(model, (x.half(), offset), dynamo=False)
    assert "GridSample" in operators(proto)
    assert_close(run(proto, x.half(), offset), model(x.half(), offset), atol=2e-3, rtol=2e-3)


class Offsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset, self.deform = nn.Conv2d(4, 18, 3, padding=1), DeformConv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return self.deform(x, self.offset(x))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_other_tracers_get_a_graph_that_runs():
    model, x, other = Offsets().eval(), torch.randn(2, 4, 5, 6), torch.randn(3, 4, 9, 7)
    dims = {0: torch.export.Dim("batch"), 2: torch.export.Dim("height"), 3: torch.export.Dim("width")}
    for strict in (False, True):
        program = torch.export.export(model, (x,), dynamic_shapes=(dims,), strict=strict)
        assert_close(program.module()(other), model(other))
    assert_close(torch.jit.trace(model, x)(other), model(other))
