"""The alternatives to our blocks, each set up to run as fast as it can."""

import functools
import importlib

import pytest
import torch

import steelblocks
from benchmarks.report import OURS
from steelblocks import backends
from steelblocks.bench.measure import fastest
from steelblocks.bench.peers import TOLERANCES, onnx_file, onnxruntime_step, openvino_step
from tests.plain.folding import fold_batch_norms

FORMATS = (torch.channels_last, torch.contiguous_format)


def contests(cases, peers_of=lambda case: case.targets, turns=1):
    """Gives a test each case with each contender, ours first. The reference back end has only the last turn."""
    pairs = [
        pytest.param(case, name, id=f"{case.name}-{name}" + f"-turn{turn}" * (turns > 1))
        for case in cases
        for turn in range(1, turns + 1)
        for name in (OURS, *peers_of(case))
        if name != "reference" or turn == turns
    ]
    return pytest.mark.parametrize(("case", "contender"), pairs)


def check(workload, contender, answer):
    """A peer's result shows that it does the same work; its gradients are autograd's own."""
    if contender in (OURS, "cuda"):
        return workload.check(answer)
    return workload.check(answer[:1], TOLERANCES[workload.dtype])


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
    options = {"autotune_local_cache": False, "freezing": not workload.case.training}
    wrap = functools.partial(torch.compile, dynamic=False, options=options)
    return workload.step(module, best_format(workload, module), wrap=wrap)


def reference(workload):
    return workload.reference()


def cuda(workload):
    """Our own CUDA C++ kernels."""
    if reason := backends.missing_reason("cuda"):
        pytest.skip(reason)
    return steelblocks.use_backend("cuda")(workload.ours())


def _exported(workload, runtime):
    """The plain block, but ours where it has a deformable convolution or an unpooling, which torch cannot export."""
    kinds = steelblocks.DeformConv2d, steelblocks.DLKA, steelblocks.LWGA
    module = workload.module if isinstance(workload.module, kinds) else plain_block(workload)
    return runtime(onnx_file(module, workload.inputs), workload.inputs)


def onnxruntime(workload):
    return _exported(workload, onnxruntime_step)


def openvino(workload):
    """In fp32, as ours is."""
    pytest.importorskip("openvino")
    return _exported(workload, openvino_step)


PEERS = {peer.__name__: peer for peer in (plain, compiled, reference, cuda, onnxruntime, openvino)}
