"""A checkpoint's detector as an ONNX file that says how to feed it."""

import copy
import io
import json
import tempfile
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from steelblocks import __version__, portable_onnx
from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.export.agreement import Errors, detector_of, largest_errors, typical_errors
from steelblocks.harness.export.qdq import quantise
from steelblocks.harness.files import write_atomically
from steelblocks.inference.deploy import calibrated_layers
from steelblocks.nn.repconv import merge_repconvs

OPSETS = range(14, 21)
ALLOWED = Errors(boxes=0.05, scores=1e-3)
ALLOWED_IN_INT8 = Errors(boxes=2.5, scores=0.05)  # on average


def _metadata(checkpoint: Checkpoint) -> dict[str, str]:
    model, size = detector_of(checkpoint), checkpoint.image_size
    if checkpoint.pixel_max > 255:
        sixteen_bits: dict[str, object] = {"divide_16_bit_by": checkpoint.pixel_max, "clip_to": [0, 1]}
    else:  # it was trained on 8-bit images, so it knows no sensor
        sixteen_bits = {"divide_16_bit_by": None, "16_bit": "divide by the sensor's largest value: 4095 for 12 bits"}
    metadata = {
        "steelblocks_version": __version__,
        "model": model.config,
        "classes": checkpoint.classes,
        "image_size": size,
        "scale": checkpoint.scale,
        "fitted_sizes": checkpoint.fitted_sizes,
        "stride": model.strides[-1],
        "preprocessing": {
            "layout": "NCHW",
            "channels": {1: "grey", 3: "RGB"}.get(model.in_channels, "as trained"),
            "resize": "long side to image_size, or both sides by scale; bilinear, and by area below half size",
            "pad": "centred, to a square of image_size or to any multiples of stride",
            "pad_value": 114 / 255,
            "divide_8_bit_by": 255,
            **sixteen_bits,
        },
        "thresholds": checkpoint.thresholds_or(),
        "nms_iou": checkpoint.nms_iou,
        "output": "batch × (centre x, centre y, width, height in input pixels, then class scores) × points, before NMS",
        # For Ultralytics, which reads them as Python literals.
        "names": dict(enumerate(checkpoint.classes)),
        "imgsz": [size, size],
        "channels": model.in_channels,
    }
    # Python would not join the two escapes that JSON writes for an emoji, so only a lone surrogate is escaped.
    texts = {key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()}
    return {key: text.encode(errors="backslashreplace").decode() for key, text in texts.items()}


def _trace(model: nn.Module, channels: int, opset: int, size: int | None = None) -> onnx.ModelProto:
    """By the TorchScript exporter, which takes a second where the one built on torch.export takes half a minute."""
    merged = copy.deepcopy(model)
    merge_repconvs(merged)
    file = io.BytesIO()
    axes = {"images": {0: "batch", 2: "height", 3: "width"}, "detections": {0: "batch", 2: "points"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they tell of what might go wrong, and `largest_errors` finds what did
        torch.onnx.export(
            merged,
            (torch.zeros(1, channels, size or 128, size or 160),),
            file,  # type: ignore[arg-type]
            input_names=["images"],
            output_names=["detections"],
            dynamic_axes=None if size else axes,
            opset_version=opset,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def _session(proto: onnx.ModelProto, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    try:
        return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise ValueError(f"this ONNX Runtime cannot run the graph; try opset 18 ({error})") from error


def _runner(proto: onnx.ModelProto) -> Callable[[Tensor], Tensor]:
    session = _session(proto, onnxruntime.SessionOptions())
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _folded(proto: onnx.ModelProto) -> onnx.ModelProto:
    """With its constants worked out, since TensorRT and OpenCV want each filter as a stored tensor."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        # The higher levels bring in operators that only ONNX Runtime has.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = f"{folder}/folded.onnx"
        _session(proto, options)
        graph = onnx.load(options.optimized_model_filepath).graph
    del graph.value_info[:]
    proto.graph.CopyFrom(graph)
    return proto


@torch.no_grad()
def export_onnx(
    checkpoint: Checkpoint, path: Path, opset: int, portable: bool, fixed_size: bool = False, precision: str = "fp32"
) -> Errors:
    """Writes a graph of any batch and image size, once ONNX Runtime agrees with PyTorch at two of them.

    Args:
        checkpoint: As `read_checkpoint` gives it.
        portable: Leaves DeformConv out at opsets 19 and 20 too.
        fixed_size: The graph takes only one image, of the checkpoint's size.
        precision: "int8" quantises the convolutions, by the checkpoint's ranges.
    """
    if opset not in OPSETS:
        raise ValueError(f"the opset must be from {OPSETS[0]} to {OPSETS[-1]}, got {opset}")
    model, size = detector_of(checkpoint), checkpoint.image_size
    ranges = checkpoint.calibration() if precision == "int8" else None
    with portable_onnx() if portable else nullcontext():
        proto = _folded(_trace(model, model.in_channels, opset, size if fixed_size else None))
    shapes = [(1, model.in_channels, size, size)]
    if not fixed_size:
        shapes.append((2, model.in_channels, 96, 224))
        batch, rows, _ = proto.graph.output[0].type.tensor_type.shape.dim
        batch.Clear()  # any size still; if it had a name, Ultralytics would ignore `imgsz`
        rows.dim_value = 4 + model.num_classes
    onnx.helper.set_model_props(proto, _metadata(checkpoint))
    onnx.checker.check_model(proto)
    run = _runner(proto)
    errors = [largest_errors("ONNX Runtime", run, model, shape, ALLOWED) for shape in shapes]
    if ranges is not None:
        quantise(proto.graph, calibrated_layers(model, torch.zeros(1, model.in_channels, 64, 64), ranges))
        onnx.checker.check_model(proto)
        run = _runner(proto)
        errors = [typical_errors("ONNX Runtime in INT8", run, model, shape, ALLOWED_IN_INT8) for shape in shapes]
    boxes, scores = zip(*errors, strict=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, proto.SerializeToString())
    return Errors(max(boxes), max(scores))
