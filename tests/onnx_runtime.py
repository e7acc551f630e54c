"""A user's own export, and ONNX Runtime to run it."""

import io

import pytest
import torch

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def export(model, inputs, dynamo, opset=None):
    """Every input's batch, height and width are dynamic."""
    names = [f"input{index}" for index in range(len(inputs))]
    if dynamo:
        dynamic = tuple(dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC) for _ in inputs)
        options = {"input_names": names, "opset_version": opset, "dynamic_shapes": dynamic, "verbose": False}
        return torch.onnx.export(model, inputs, **options).model_proto
    file, axes = io.BytesIO(), {name: {axis: f"{name}_{axis}" for axis in (0, 2, 3)} for name in names}
    torch.onnx.export(model, inputs, file, input_names=names, opset_version=opset, dynamic_axes=axes, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def operators(proto):
    """The graph's operator types, once it has been found valid and wholly standard."""
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    return {node.op_type for node in proto.graph.node}


def run(proto, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])
