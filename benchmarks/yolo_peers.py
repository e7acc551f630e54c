"""Ultralytics' YOLO11n, with our yolo11n's weights, as a step of inference or of training."""

import io
import warnings

import pytest
import torch

from benchmarks.peers import onnx_step
from steelblocks.harness.data.images import to_input


def as_ultralytics(ours):
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    model = tasks.DetectionModel("yolo11n.yaml", nc=ours.config["num_classes"], verbose=False)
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


def onnxruntime(ours, images):
    model, file = _fused(ours), io.BytesIO()
    model.model[-1].export, model.model[-1].format = True, "onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about tracing, which is how Ultralytics exports
        torch.onnx.export(model, (images.contiguous(),), file, dynamo=False, opset_version=18)
    return onnx_step(file.getvalue(), [images])


INFERENCE_PEERS = {peer.__name__: peer for peer in (ultralytics, ultralytics_graph, onnxruntime)}


def ultralytics_training(ours, batch, device, memory_format):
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
        with torch.autocast(device.type, enabled=on_gpu):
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
