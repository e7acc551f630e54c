"""The alternatives to our blocks, each set up to run as fast as it can."""

import functools
import importlib

import pytest
import torch

import steelblocks
from benchmarks.report import OURS
from steelblocks import backends
from steelblocks.bench.measure import fastest
from tests.plain.folding import fold_batch_norms

FORMATS = (torch.channels_last, torch.contiguous_format)
# torch's channels-last BatchNorm loses digits on large maps, and torchvision holds coordinates in half precision.
PEER_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.1}


def contests(cases, peers_of=lambda case: case.targets):
    """Gives a test each case with each contender, ours first."""
    pairs = [pytest.param(case, name, id=f"{case.name}-{name}") for case in cases for name in (OURS, *peers_of(case))]
    return pytest.mark.parametrize(("case", "contender"), pairs)


def check(workload, contender, answer):
    """A peer's result shows that it does the same work; its gradients are autograd's own."""
    if contender in (OURS, "cuda"):
        return workload.check(answer)
    return workload.check(answer[:1], PEER_TOLERANCES[workload.dtype])


def plain_block(workload):
    """tests/plain has one module for each module of steelblocks.nn; for inference, BatchNorm is folded."""
    name = type(workload.module).__module__.rpartition(".")[2]
    plain = importlib.import_module(f"tests.plain.{name}").from_block(workload.module).to(workload.device)
    if workload.case.training:
        return plain.train()
    return fold_batch_norms(plain, *(x[:1] for x in workload.inputs))


def best_format(workload, module):
    if isinstance(workload.module, steelblocks.DeformConv2d):
        return torch.contiguous_format  # torchvision would begin by copying any other
    return FORMATS[fastest([workload.step(module, memory_format) for memory_format in FORMATS])]


def plain(workload):
    module = plain_block(workload)
    return workload.step(module, best_format(workload, module))


def compiled(workload):
    torch.compiler.reset()  # or blocks of one class would count as recompilations
    module = plain_block(workload)
    # It tunes afresh in each process: a choice that was cached while others shared the GPU could be a poor one.
    wrap = functools.partial(torch.compile, dynamic=False, options={"autotune_local_cache": False})
    return workload.step(module, best_format(workload, module), wrap=wrap)


def reference(workload):
    return workload.reference()


def cuda(workload):
    """Our own CUDA C++ kernels."""
    if reason := backends.missing_reason("cuda"):
        pytest.skip(reason)
    return steelblocks.use_backend("cuda")(workload.ours())


def onnx_step(model, inputs):
    """A step of a serialised ONNX model, on as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads may spin during a run, but not afterwards, when they would slow the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {given.name: x.contiguous().numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: [torch.from_numpy(session.run(None, feed)[0])]


def onnxruntime(workload):
    """ONNX Runtime's own DeformConv operator."""
    from onnx import TensorProto, helper, numpy_helper

    conv, (x, offset) = workload.module, workload.inputs
    window = {"strides": conv.stride, "pads": 2 * conv.padding, "dilations": conv.dilation}
    graph = helper.make_graph(
        [helper.make_node("DeformConv", ["x", "weight", "offset"], ["y"], group=conv.groups, **window)],
        "deform_conv",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, t.shape) for name, t in (("x", x), ("offset", offset))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(conv.weight.detach().numpy(), "weight")],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 19)])
    return onnx_step(model.SerializeToString(), workload.inputs)


PEERS = {peer.__name__: peer for peer in (plain, compiled, reference, cuda, onnxruntime)}
