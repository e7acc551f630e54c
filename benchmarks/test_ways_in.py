"""Each way in, beside its peer, on a small and a large input that no kernel was tuned on.

The ways are the function, the modules, the deployed detectors, their ONNX files and the command line.
"""

import functools
from dataclasses import replace

import pytest
import torch
import torchvision

import steelblocks
from benchmarks import peers, yolo_peers
from benchmarks.commands import Prediction
from benchmarks.detectors import CLASS_NAMES, DEVICE, ON_GPU, OUTPUT_TOLERANCE, checked_inference, deployed, detector
from benchmarks.peers import contests
from benchmarks.report import OURS
from benchmarks.targets import TimedCase
from steelblocks.bench.peers import onnxruntime_step
from steelblocks.bench.workload import Workload, warm
from steelblocks.harness.checkpoint import Checkpoint

LARGE_BATCH = 16 if ON_GPU else 1
DETECTORS = ("yolo11n", "efas-yolo-n", "yolo11n-llr")
IMAGES = {"small": (1, 3, 96, 160), "large": (LARGE_BATCH, 3, 736, 1280)}

pytestmark = pytest.mark.usefixtures("steady_allocator")
workload_of = functools.lru_cache(maxsize=1)(Workload)


def sized(label, build, small, large, peer, **settings):
    """Two cases, from the channels, height and width of each. Nothing may be slower than its peer."""
    for size, batch, (channels, *sides) in (("small", 1, small), ("large", LARGE_BATCH, large)):
        shape = (batch, channels, *sides)
        yield TimedCase(f"{label}-{size}", functools.partial(build, channels), shape, targets={peer: 1}, **settings)


def deformable(channels):
    return steelblocks.DeformConv2d(channels, 40, 3, padding=1)


FUNCTIONS = {OURS: steelblocks.deform_conv2d, "torchvision": torchvision.ops.deform_conv2d}
FUNCTION_CASES = [
    replace(case, mode=mode, memory_format=torch.contiguous_format)
    for mode in ("inference", "training")
    for case in sized("function", deformable, (12, 11, 13), (48, 104, 136), "torchvision")
]
MODULE_CASES = [
    *sized("dlka", steelblocks.DLKA, (24, 9, 11), (80, 46, 54), "plain"),
    *sized("lwga", lambda channels: steelblocks.LWGA(channels, "pooled"), (32, 9, 11), (96, 92, 108), "plain"),
    *sized(
        "lwga",
        lambda channels: steelblocks.LWGA(channels, "pooled"),
        (32, 9, 11),
        (96, 92, 108),
        "plain",
        mode="deployed",
    ),
    *sized("stem", lambda channels: steelblocks.SobelStem(channels, 24), (1, 50, 70), (1, 1000, 2048), "plain"),
    *sized(
        "repconv",
        lambda channels: steelblocks.RepConv(channels, channels),
        (24, 9, 11),
        (48, 184, 216),
        "plain",
        mode="training",
    ),
]


def record_block(workload, contender, step, record):
    record(workload.case, contender, step, peers.check(workload, contender, warm(step)))


@contests(FUNCTION_CASES)
def test_function(case, contender, record):
    def call(conv):
        return lambda x, offset: FUNCTIONS[contender](x, offset, conv.weight, conv.bias, padding=conv.padding)

    workload = workload_of(case, DEVICE)
    record_block(workload, contender, workload.step(workload.module, case.memory_format, wrap=call), record)


@contests(MODULE_CASES)
def test_module(case, contender, record):
    workload = workload_of(case, DEVICE)
    record_block(workload, contender, workload.ours() if contender == OURS else peers.plain(workload), record)


def detector_cases(mode, peer):
    for size, shape in IMAGES.items():
        for name in DETECTORS:
            yield TimedCase(f"{name}-{size}", functools.partial(detector, name), shape, mode, targets={peer: None})


@functools.cache
def peer_step(name, shape):
    return checked_inference(detector("yolo11n"), yolo_peers.INFERENCE_PEERS[name], shape, is_peer=True)


def record_detector(case, contender, make_step, record):
    step, error = (
        checked_inference(case.build(), make_step, case.shape)
        if contender == OURS
        else peer_step(contender, case.shape)
    )
    record(case, contender, step, error)


@contests(detector_cases("deployed", "ultralytics"))
def test_deployed(case, contender, record):
    record_detector(case, contender, deployed, record)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a step of the file that `steelblocks export` writes by default, which takes images of any size."""
    from steelblocks.harness.export.onnx_file import export_onnx

    @functools.cache
    def content(model):
        path = tmp_path_factory.mktemp("onnx") / "model.onnx"
        export_onnx(Checkpoint(model, CLASS_NAMES, 64), path, opset=18, portable=False)
        return path.read_bytes()

    return lambda model, images: onnxruntime_step(content(model), [images])


@pytest.mark.skipif(ON_GPU, reason="ONNX Runtime is timed on the CPU")
@contests(detector_cases("onnx", "onnxruntime"))
def test_onnx(case, contender, exported, record):
    """The peer is Ultralytics' export for just this shape, in the same runtime."""
    record_detector(case, contender, exported, record)


COMMAND_CASES = [
    TimedCase(f"predict-{size}", functools.partial(detector, "yolo11n"), shape, "command", targets={"ultralytics": 1})
    for size, shape in (("small", (1, 3, 288, 288)), ("large", (128 if ON_GPU else 32, 3, 800, 800)))
]


@contests(COMMAND_CASES)
def test_command(case, contender, benchmark, record_times, tmp_path):
    """By the wall clock, start-up included. One run is timed, after one that compiles the kernels on a GPU."""
    prediction = Prediction(tmp_path, case.shape[0], case.shape[2])
    predict = getattr(prediction, contender)()
    benchmark.group = case.name
    error = prediction.error(benchmark.pedantic(predict, warmup_rounds=int(ON_GPU)))
    assert error <= OUTPUT_TOLERANCE
    if not benchmark.disabled:
        record_times(case, contender, benchmark.stats.stats.data, error)
