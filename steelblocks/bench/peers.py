"""What a user could run in place of a block, each on as many threads as torch has."""

import contextlib
import functools
import importlib
import importlib.util
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks import DeformConv2d, use_backend
from steelblocks.bench.workload import Step, Workload

# torch's channels-last BatchNorm loses digits on large maps, and torchvision holds coordinates in half precision.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.1}


def onnx_file(module: nn.Module, inputs: Sequence[Tensor], opset: int = 19) -> bytes:
    """For just these shapes. From opset 19 on, a deformable convolution is the runtime's own."""
    file: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about tracing
        torch.onnx.export(module, tuple(x.contiguous() for x in inputs), file, dynamo=False, opset_version=opset)
    return file.getvalue()


def onnxruntime_step(model: bytes, inputs: Sequence[Tensor]) -> Step:
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # Its threads may spin during a run, but not afterwards, when they would slow the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {given.name: x.contiguous().numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: [torch.from_numpy(session.run(None, feed)[0])]


def openvino_step(model: Any, inputs: Sequence[Tensor], precision: str | None = "f32") -> Step:
    """`model` is an ONNX file's bytes, or OpenVINO's own. Without a precision it chooses one itself."""
    core, settings = importlib.import_module("openvino").Core(), {"INFERENCE_NUM_THREADS": str(torch.get_num_threads())}
    settings |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    compiled = core.compile_model(core.read_model(model) if isinstance(model, bytes) else model, "CPU", settings)
    request, arrays = compiled.create_infer_request(), [x.contiguous().numpy() for x in inputs]
    return lambda: [torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])]


def _torchvision(workload: Workload) -> Step:
    function = importlib.import_module("torchvision.ops").deform_conv2d

    def wrap(conv: Any) -> Callable[..., Tensor]:
        return lambda x, offset: function(x, offset, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation)

    return workload.step(workload.module, torch.contiguous_format, wrap=wrap)


def _compiled(workload: Workload) -> Step:
    torch.compiler.reset()
    wrap = functools.partial(torch.compile, dynamic=False, options={"freezing": not workload.case.training})
    return use_backend("reference")(workload.step(workload.module, workload.case.memory_format, wrap=wrap))


def at_hand(workload: Workload, compile: bool) -> Iterator[tuple[str, Step]]:
    """The installed peers, each once it has given the right result. One that cannot run the case is left out."""
    makers: dict[str, Callable[[], Step]] = {}
    if isinstance(workload.module, DeformConv2d):
        makers["torchvision"] = lambda: _torchvision(workload)
    if workload.device.type == "cpu" and not workload.case.training:
        file = functools.cache(lambda: onnx_file(workload.module, workload.inputs))
        makers["onnxruntime"] = lambda: onnxruntime_step(file(), workload.inputs)
        makers["openvino"] = lambda: openvino_step(file(), workload.inputs)
    makers = {name: make for name, make in makers.items() if importlib.util.find_spec(name)}
    for name, make in (makers | {"torch.compile": lambda: _compiled(workload)} if compile else makers).items():
        with contextlib.suppress(Exception):
            step = make()
            workload.check(step()[:1], TOLERANCES[workload.dtype])
            yield name, step
