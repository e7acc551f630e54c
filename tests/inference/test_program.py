import pytest
import torch
import torch.nn.functional as F

from steelblocks.inference import program
from steelblocks.ops.conv import conv2d

WEIGHT = torch.linspace(-1, 1, 108).view(4, 3, 3, 3)


def mixed(inputs):
    low, high = conv2d(inputs[0], WEIGHT * torch.tensor(2.0)).chunk(2, 1)
    values, places = (low.mul_(3) + high).max(1)
    return [F.layer_norm(values, values.shape[-1:]).unsqueeze_(0), places[:, 1:], torch.cat([inputs[1], inputs[1]])]


def arguments():
    return [torch.rand(1, 3, 9, 8), torch.randint(9, (7, 5), dtype=torch.uint8)[torch.randint(1, 4, ()) :][:3, 1:]]


def test_records_torch_s_operators_among_the_kernels():
    _, replay = program.record(mixed, arguments())
    calls = [arguments() for _ in range(4)]
    torch.testing.assert_close(list(map(replay, calls)), list(map(mixed, calls)), rtol=0, atol=0)


def test_buffers_are_used_again():
    def chain(inputs):
        for _ in range(10):
            inputs = [inputs[0].sin()]
        return inputs

    assert program.record(chain, [torch.rand(1024)])[1].nbytes == 2 * 4096


def test_an_empty_buffer_frees_no_other():
    def function(inputs):
        first, empty = inputs[0].sin(), inputs[0][:0].neg()
        return [torch.cat([first, inputs[0].cos(), empty])]

    x = torch.rand(64)
    assert torch.equal(program.record(function, [x])[1]([x])[0], function([x])[0])


@pytest.mark.parametrize(
    "function", [lambda x: x * x.max().item(), lambda x: x[1:], lambda x: x.new_ones(2**26 + 1)[:1] + x]
)
def test_refuses_what_it_cannot_repeat(function):
    x = torch.rand(5)
    results, replay = program.record(lambda inputs: [function(inputs[0])], [x])
    assert replay is None
    assert torch.equal(results[0], function(x))


def test_repeats_a_call_of_nearly_256_mib():
    """A frame of 4096×1024 needs over half of that."""
    x = torch.rand(5)
    _, replay = program.record(lambda inputs: [inputs[0].new_ones(2**26 - 1024)[:1] + inputs[0]], [x])
    assert torch.equal(replay([-x])[0], 1 - x)
