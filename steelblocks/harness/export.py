"""A checkpoint's detector as an ONNX file that says how to feed it."""

import copy
import io
import json
import warnings
from contextlib import nullcontext
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from steelblocks import __version__, portable_onnx
from steelblocks.harness.agreement import Errors, largest_errors
from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.files import write_atomically
from steelblocks.nn.repconv import merge_repconvs

OPSETS = range(14, 21)
ALLOWED = Errors(boxes=0.05, scores=1e-3)


def _metadata(checkpoint: Checkpoint) -> dict[str, object]:
    model = checkpoint.model
    return {
        "steelblocks_version": __version__,
        "model": model.config,
        "classes": checkpoint.classes,
        "image_size": checkpoint.image_size,
        "stride": model.strides[-1],
        "preprocessing": {
            "layout": "NCHW",
            "channels": {1: "grey", 3: "RGB"}.get(model.in_channels, "as trained"),
            "resize": "long side to image_size, bilinear; by area below half size",
            "pad": "centred, to a square of image_size or to any multiples of stride",
            "pad_value": 114 / 255,
            "divide_8_bit_by": 255,
            "divide_16_bit_by": checkpoint.pixel_max,
        },
        "nms_iou": checkpoint.nms_iou,
        "output": "batch × (centre x, centre y, width, height in input pixels, then class scores) × points, before NMS",
    }


def _trace(model: nn.Module, channels: int, opset: int) -> onnx.ModelProto:
    """By the TorchScript exporter, which takes a second where the one built on torch.export takes half a minute."""
    merged = copy.deepcopy(model)
    merge_repconvs(merged)
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they tell of what might go wrong, and `largest_errors` finds what did
        torch.onnx.export(
            merged,
            (torch.zeros(1, channels, 128, 160),),
            file,  # type: ignore[arg-type]
            input_names=["images"],
            output_names=["detections"],
            dynamic_axes={"images": {0: "batch", 2: "height", 3: "width"}, "detections": {0: "batch", 2: "points"}},
            opset_version=opset,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


@torch.no_grad()
def export_onnx(checkpoint: Checkpoint, path: Path, opset: int, portable: bool) -> Errors:
    """Writes a graph of any batch and image size, once ONNX Runtime agrees with PyTorch at two of them.

    Args:
        checkpoint: As `read_checkpoint` gives it.
        portable: Leaves DeformConv out at opsets 19 and 20 too.
    """
    if opset not in OPSETS:
        raise ValueError(f"the opset must be from {OPSETS[0]} to {OPSETS[-1]}, got {opset}")
    model, size = checkpoint.model, checkpoint.image_size
    with portable_onnx() if portable else nullcontext():
        proto = _trace(model, model.in_channels, opset)
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4 + model.num_classes
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in _metadata(checkpoint).items()})
    onnx.checker.check_model(proto)
    content = proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise ValueError(f"this ONNX Runtime cannot run opset {opset}'s graph; try opset 18 ({error})") from error

    def run(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])

    shapes = (1, model.in_channels, size, size), (2, model.in_channels, 96, 224)
    boxes, scores = zip(*(largest_errors("ONNX Runtime", run, model, shape, ALLOWED) for shape in shapes), strict=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return Errors(max(boxes), max(scores))
