"""Plans, on a kernel that only notes how it is launched."""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only
from triton.runtime import KernelInterface

from steelblocks.kernels import replay


class Noted(KernelInterface):
    function, packed_metadata = 7, (4, 1, 0)

    def __init__(self):
        self.launches = []

    @staticmethod
    def fn(source, pair, size, block=8): ...

    def run(self, *args, grid=None, warmup=None, size=None, num_warps=None):
        if grid is not None:
            args = *grid, 1, 1, 0, 7, (4, 1, 0), None, None, None, *args, size, 8
        self.launches.append(tree_map_only(torch.Tensor, torch.Tensor.data_ptr, args))
        return self


def test_a_repeated_plan_passes_the_same_arguments_with_new_addresses():
    kernel = Noted()

    def function(x):
        result, _, inner = torch.empty_like(x), x.new_empty(3), x.new_empty(4, dtype=torch.float16)
        replay.side_by_side(lambda: None, lambda: kernel[(5,)](x[1], (inner[1:], (result,), None), size=3, num_warps=2))
        return [result], inner

    plan, inputs = replay.Plan(function, [torch.ones(2, 3)]), torch.ones(2, 2, 3)
    assert not kernel.launches
    with mock.patch.object(torch._C, "_cuda_getCurrentRawStream", return_value=0, create=True):
        calls = [plan([x], [x.data_ptr()], overlap=False) for x in inputs]
    for x, (result, scratch), launch in zip(inputs, calls, kernel.launches, strict=True):
        pair = plan.kept(scratch)[1:].data_ptr(), (result.data_ptr(),), None
        assert launch == (5, 1, 1, 0, 7, (4, 1, 0), None, None, None, x[1].data_ptr(), pair, 3, 8)
        assert pair[0] == scratch.data_ptr() + 258


@pytest.mark.parametrize("work", [lambda x: x + 1, lambda x: x.T.contiguous(), lambda x: torch.empty_like(x).zero_()])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_plan_refuses_what_it_would_leave_out(work, mode):
    x = torch.ones(2, 3)
    with mode(), pytest.raises(replay.NotRepeatableError):
        replay.Plan(lambda x: ([work(x)], None), [x])
