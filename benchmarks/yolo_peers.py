"""Ultralytics' YOLO11n, with our yolo11n's weights, as a step of inference or of training."""

import pytest
import torch

from steelblocks.bench.peers import onnx_file, onnxruntime_step, openvino_step
from steelblocks.harness.data.images import to_input


def as_ultralytics(ours):
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    model = tasks.DetectionModel("yolo11n.yaml", ch=ours.in_channels, nc=ours.config["num_classes"], verbose=False)
    model.load_state_dict(ours.state_dict())
    return model


def _fused(ours):
    return as_ultralytics(ours).eval().fuse(verbose=False).requires_grad_(False)


def ultralytics(ours, images):
    """Fused and channels-last; on a GPU, in half precision."""
    dtype = torch.float16 if images.is_cuda else torch.float32
    model, images = _fused(ours).to(images.device, dtype, memory_format=torch.channels_last), images.to(dtype)
    return torch.inference_mode()(lambda: [model(images)[0]])


def ultralytics_graph(ours, images):
    """The same, replayed from a CUDA graph, with no copy in or out."""
    step, graph = ultralytics(ours, images), torch.cuda.CUDAGraph()
    for _ in range(3):
        step()
    with torch.cuda.graph(graph):
        answer = step()

    def replay(keep_weights=step):
        graph.replay()
        return answer

    return replay


def _onnx(ours, images):
    model = _fused(ours)
    model.model[-1].export, model.model[-1].format = True, "onnx"
    return onnx_file(model, [images], opset=18)


def onnxruntime(ours, images):
    return onnxruntime_step(_onnx(ours, images), [images])


def compiled(ours, images):
    torch.compiler.reset()
    model = _fused(ours).to(memory_format=torch.channels_last)
    with torch.inference_mode():
        model(images)  # which caches its anchors
    model = torch.compile(model, dynamic=False, options={"freezing": True})
    return torch.inference_mode()(lambda: [model(images)[0]])


def openvino_fp32(ours, images):
    pytest.importorskip("openvino")
    return openvino_step(_onnx(ours, images), [images])


def openvino(ours, images):
    """As it comes: in bf16, where the processor has it."""
    pytest.importorskip("openvino")
    return openvino_step(_onnx(ours, images), [images], precision=None)


def openvino_int8(ours, images):
    """Quantised by NNCF, with the arithmetic that decodes the boxes left in floating point."""
    nncf, core = pytest.importorskip("nncf"), pytest.importorskip("openvino").Core()
    decoding = nncf.IgnoredScope(patterns=[r"/model\.23/(Add|Sub|Mul|Div|dfl|Sigmoid|Concat).*"], validate=False)
    batches = nncf.Dataset([torch.rand(images.shape).numpy() for _ in range(4)])
    model = core.read_model(_onnx(ours, images))
    model = nncf.quantize(model, batches, preset=nncf.QuantizationPreset.MIXED, ignored_scope=decoding)
    return openvino_step(model, [images], precision=None)


INFERENCE_PEERS = {
    peer.__name__: peer
    for peer in (ultralytics, ultralytics_graph, compiled, onnxruntime, openvino_fp32, openvino, openvino_int8)
}


def ultralytics_training(ours, batch, device, memory_format, bf16=False):
    """What its trainer does with a loaded batch, at a learning rate of 0."""
    model = as_ultralytics(ours).to(device, memory_format=memory_format).train()
    from ultralytics.cfg import get_cfg
    from ultralytics.utils.torch_utils import ModelEMA

    model.args = get_cfg()
    average, on_gpu = ModelEMA(model), device.type == "cuda"
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, weight_decay=0, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=on_gpu)
    low, high, label, image = (batch.boxes / torch.tensor([batch.pixels.shape[1]] * 4 + [1, 1])).split([2, 2, 1, 1], 1)
    labels = {"bboxes": torch.cat([(low + high) / 2, high - low], 1), "cls": label, "batch_idx": image.flatten()}

    def step():
        given = {key: value.to(device, non_blocking=True) for key, value in labels.items()}
        given["img"] = to_input(batch.pixels, 3, device).contiguous(memory_format=memory_format)
        with torch.autocast(device.type, enabled=on_gpu or bf16):
            terms, _ = model.loss(given)
        scaler.scale(terms.sum()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        average.update(model)
        return terms.detach() / batch.total

    return step
