"""What every operation gets from `Operation`, shown on the ones that have no test file for it of their own."""

import threading

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import steelblocks
from steelblocks import DLKA, DeformConv2d, RepConv, deform_conv2d, use_backend
from steelblocks.ops import deform_conv, joined_conv, reformat
from steelblocks.ops.max_pool import max_pool
from tests.calls import Calls
from tests.maps import assert_all_close, feature_map, result_and_gradients, widened


def deform(*tensors):
    return deform_conv2d(*tensors, padding=1)


def arguments(groups=2, layout="channels_last", n=2, size=(4, 5)):
    maps = [feature_map(n, channels, *size, layout=layout) for channels in (2, 18)]
    return [*maps, feature_map(2, 2 // groups, 3, 3, layout="contiguous")]


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_opcheck(layout):
    dense, x = DeformConv2d(4, 6, 3, padding=1), feature_map(2, 4, 5, 3, layout=layout)
    detector = steelblocks.create_model("yolo11n", 2).eval().requires_grad_(False)
    with Calls() as calls:
        result_and_gradients(dense, x, *(feature_map(2, channels, 5, 3, layout=layout) for channels in (18, 9)))
        for block in (DLKA(4, (1, 3)), RepConv(4, 4), RepConv(4, 4).eval()):
            result_and_gradients(block, x)
        result_and_gradients(lambda x: reformat.operation(x)[0], x)
        detector(torch.rand(1, 3, 32, 64))
        joined_conv.operation(x.detach(), x.detach(), torch.randn(3, 8, 1, 1), None, scales=[1, 1], activation="relu")
        max_pool(x.detach(), size=[2, 2], stride=[2, 2], padding=[0, 0], ceil_mode=True)
    # One call of each operator for each number of tensors given to it.
    last = {(call[0], sum(t is not None for t in call[1][-2])): call for call in calls.ours}
    names = {"conv", "deform_conv", "gate", "norm_act", "reformat"}
    expected = {
        *names,
        *(f"{name}_backward" for name in names),
        "decode",
        "head_attention",
        "joined_conv",
        "max_pool",
        "pool_pyramid",
    }
    assert {operator.name().removeprefix("steelblocks::") for operator, _, _ in last.values()} == expected
    for operator, args, kwargs in last.values():
        backward = operator.name().endswith("backward")
        args = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda t, keep=not backward: t.detach().requires_grad_(keep and t.requires_grad), args
        )
        torch.library.opcheck(operator, args, kwargs)


def test_compiles_whole_with_dynamic_shapes():
    compiled = torch.compile(deform, fullgraph=True, dynamic=True, backend="aot_eager")
    for n, size, stance in ((4, (6, 7), "default"), (5, (8, 11), "fail_on_recompile")):
        tensors = arguments(n=n, size=size)
        with torch.compiler.set_stance(stance):
            assert_all_close(result_and_gradients(compiled, *tensors), result_and_gradients(deform, *tensors))


def test_exports_without_an_opaque_node():
    module, tensors = DeformConv2d(2, 4, 3, padding=1), [x.detach() for x in arguments()[:2]]
    program = torch.export.export(module, tuple(tensors))
    assert not any(getattr(node.target, "namespace", "") == "steelblocks" for node in program.graph.nodes)
    assert_all_close([program.module()(*tensors)], [module(*tensors)])


def test_gradcheck_and_gradgradcheck():
    tensors = widened(*arguments(n=1, size=(2, 3)))
    assert torch.autograd.gradcheck(deform, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(deform, tensors, fast_mode=True)


def second_derivative(input, offset, weight):
    """The offsets depend on the input, as in any real model."""
    (grad,) = torch.autograd.grad(
        deform(input, offset + input.mean(1, True), weight).square().sum(), input, create_graph=True
    )
    return [grad, *torch.autograd.grad(grad.square().sum(), (input, offset, weight))]


def dual(input, offset, weight):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(deform(input, forward_ad.make_dual(offset, offset.cos()), weight)).tangent]


def batched_gradients(*tensors):
    result = deform(*tensors)
    return torch.autograd.grad(result, tensors, torch.stack([result, result.cos()]).detach(), is_grads_batched=True)


@pytest.mark.parametrize(
    "derive",
    [
        second_derivative,
        dual,
        batched_gradients,
        lambda *tensors: torch.func.grad(lambda *t: deform(*t).square().sum(), (0, 1, 2))(*tensors),
        lambda *tensors: torch.func.jvp(deform, tensors, tuple(x.cos() for x in tensors)),
        lambda input, offset, weight: [torch.vmap(deform, (0, 0, None))(input[:, None], offset[:, None], weight)],
    ],
    ids=["second", "forward-mode", "batched", "func.grad", "jvp", "vmap"],
)
def test_transforms_of_the_kernel_equal_fp64(derive):
    tensors = arguments()
    expected = derive(*widened(*tensors))
    assert all(x.any() for x in expected)
    assert_all_close(derive(*tensors), expected, 1e-4)


def test_flop_counter():
    tensors, forward = arguments(groups=1), 2 * 40 * (36 + 4 * 18)
    with FlopCounterMode(display=False) as counter:
        result = deform(*tensors)
        assert counter.get_total_flops() == forward
        result.sum().backward()
    assert counter.get_total_flops() == 3 * forward


def test_a_device_without_kernels_gets_the_reference():
    assert deform(*(x.to("meta") for x in arguments())).shape == (2, 2, 4, 5)


def test_backward_uses_the_back_end_of_forward():
    result = deform(*arguments())
    with use_backend("reference"), Calls() as calls:
        result.sum().backward()
    assert [operator for operator, _, _ in calls.ours] == [deform_conv.operation.backward_op]


def test_only_the_gradients_asked_for():
    input, offset, weight = arguments()
    with Calls() as calls:
        deform(input.detach(), offset, weight.detach()).sum().backward()
    operator, args, kwargs = calls.ours[-1]
    assert [grad.shape for grad in operator(*args, **kwargs)] == [offset.shape]


def test_use_backend_is_per_thread_and_restored():
    chosen, tensors = [], arguments()

    def choose():
        chosen.append(deform_conv.operation.backend(*tensors))

    with use_backend("reference"):
        choose()
        thread = threading.Thread(target=choose)
        thread.start()
        thread.join()
    choose()
    assert chosen == ["reference", "cpu", "cpu"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(
    ("name", "message"), [("cuda", "no CUDA device"), ("triton", "no CUDA device"), ("gpu", "one of")]
)
def test_a_back_end_that_is_not_there_says_why(name, message):
    with pytest.raises((RuntimeError, ValueError), match=message), use_backend(name):
        pass
