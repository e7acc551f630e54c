import pytest
import torch

from steelblocks import DLKA


@pytest.mark.parametrize("training", [False, True])
def test_each_kernel_is_named_once_with_its_shapes(training):
    block, x = DLKA(8), torch.randn(1, 8, 6, 7)
    with torch.set_grad_enabled(training), torch.profiler.profile(record_shapes=True) as profile:
        result = block(x)
        if training:
            result.sum().backward()
    names = [event.name for event in profile.events()]
    assert (names.count("steelblocks::deform_conv"), names.count("steelblocks::deform_conv_backward")) == (
        2,
        2 * training,
    )
    assert profile.events()[names.index("steelblocks::deform_conv")].input_shapes[:2] == [[1, 8, 6, 7], [1, 50, 6, 7]]
