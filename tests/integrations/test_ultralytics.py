import copy
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from steelblocks import DLKA, ECA, LWGA, SDEP, RepConv, SobelStem
from tests.onnx_runtime import onnx, operators, run
from tests.weights import as_if_trained

ultralytics = pytest.importorskip("ultralytics")
integration = pytest.importorskip("steelblocks.integrations.ultralytics")
tasks = ultralytics.nn.tasks


@pytest.fixture(scope="module", autouse=True)
def _registered():
    integration.register()
    integration.register()


def parse(*rows, **settings):
    return tasks.parse_model({"nc": 2, "backbone": list(rows), "head": [], **settings}, 3, verbose=False)


def test_widths_and_repeats_are_scaled():
    layers, saved = parse(
        [-1, 1, "SobelStem", [64, {"edges": "laplacian"}]],
        [-1, 6, "steelblocks.RepConv", [1024]],
        [0, 4, "steelblocks.LWGA", ["conv"]],
        [[-1, 1], 1, "Concat", [1]],
        [-1, 1, "DLKA", [[3, 3], 1, "product"]],
        [-4, 1, "SDEP", []],
        [-1, 1, "Conv", [32]],
        scales={"s": [0.5, 0.5, 96]},
        scale="s",
    )
    assert (layers[0].edges.kind, layers[0].reduce.conv.out_channels) == ("laplacian", 32)
    assert [(unit.dense.conv.in_channels, unit.dense.conv.out_channels) for unit in layers[1]] == [
        (32, 48),
        (48, 48),
        (48, 48),
    ]
    assert [(unit.channels, unit.mode) for unit in layers[2]] == [(32, "conv")] * 2
    assert layers[4].project_out.in_channels == 80
    assert layers[5].depthwise.conv.in_channels == layers[6].conv.in_channels == 48
    assert [layer.i for layer in layers] == list(range(7))
    assert saved == [0, 1, 1]


def test_ultralytics_keeps_its_own_repconv():
    layers, _ = parse([-1, 1, "ECA", []], [-1, 1, "RepConv", [3, 3]])
    assert [type(layer) for layer in layers] == [ECA, tasks.RepConv]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([-1, 1, "steelblocks.Sobel", []], "cannot name steelblocks.Sobel; the blocks are DLKA, "),
        ([-1, 1, "SobelStem", []], "layer 1: the first argument of SobelStem must be its output width"),
        ([[-1, 0], 1, "ECA", []], "layer 1: ECA reads one layer"),
        ([-1, 1, "LWGA", []], "layer 1: LWGA .* multiple of 16, got 24"),
        ([-1, 1, "SDEP", [256]], "layer 1: SDEP with .256., after the input width 24"),
    ],
)
def test_bad_rows(row, message):
    with pytest.raises(ValueError, match=message):
        parse([-1, 1, "Conv", [24]], row)


@torch.no_grad()
def test_the_example_fuses_without_changing_its_output():
    images = torch.rand(2, 3, 96, 160)
    model = as_if_trained(tasks.DetectionModel(integration.EXAMPLE, verbose=False), images)
    assert {DLKA, ECA, LWGA, SDEP, RepConv, SobelStem} <= {type(module) for module in model.modules()}
    assert model.stride.tolist() == [8, 16, 32]
    fused = copy.deepcopy(model).fuse(verbose=False)
    assert all(module.merged is not None for module in fused.modules() if isinstance(module, RepConv))
    assert_close(fused(images)[0], model(images)[0], atol=1e-3, rtol=1e-4)


TRAIN = """
import numpy, torch
from pathlib import Path
from PIL import Image
from ultralytics import YOLO
from steelblocks.integrations.ultralytics import EXAMPLE, register

for folder in ("images", "labels"):
    Path(folder).mkdir()
for index in range(4):
    pixels = numpy.random.default_rng(index).integers(0, 128, (64, 64, 3), numpy.uint8)
    pixels[16:48, 16:48] += 127
    Image.fromarray(pixels).save(f"images/{index}.png")
    Path(f"labels/{index}.txt").write_text("0 0.5 0.5 0.5 0.5")
Path("data.yaml").write_text("train: images\\nval: images\\nnames: [patch]")

register()
model = YOLO(EXAMPLE)
model.add_callback("on_train_start", lambda trainer: torch.save(trainer.model.state_dict(), "start.pt"))
model.train(
    data="data.yaml", epochs=2, imgsz=64, batch=4, nbs=4, workers=0, device="cpu", plots=False, warmup_epochs=0,
    optimizer="AdamW", lr0=0.01, project=Path.cwd(), name="run",
)
model.fuse()
model.save("fused.pt")
"""

RELOAD = """
import torch
from ultralytics import YOLO
from steelblocks.integrations.ultralytics import register

register()
torch.manual_seed(0)
images = torch.rand(2, 3, 96, 160)
with torch.no_grad():
    torch.save((images, YOLO("fused.pt").model(images)[0]), "outputs.pt")
YOLO("run/weights/last.pt").export(format="onnx", imgsz=64, dynamic=True, simplify=False)
"""


def test_train_fuse_save_reload_and_export(tmp_path):
    """In processes of their own, because Ultralytics' trainer changes torch's global settings."""
    (tmp_path / "settings/Ultralytics").mkdir(parents=True)
    (tmp_path / "settings/Ultralytics/Arial.ttf").touch()  # or it tries to download one, even when told it is offline
    for script, extra in ((TRAIN, {}), (RELOAD, {"ULTRALYTICS_SAFE_LOAD": "true"})):
        environment = os.environ | {"YOLO_CONFIG_DIR": str(tmp_path / "settings"), **extra}
        done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-3000:]
    start, (images, reloaded) = torch.load(tmp_path / "start.pt"), torch.load(tmp_path / "outputs.pt")
    trained = tasks.load_checkpoint(tmp_path / "run/weights/last.pt")[0]
    for layer in trained.model:
        if layer.type.startswith("steelblocks."):
            key, weight = next(layer.named_parameters(f"model.{layer.i}"))
            assert not torch.equal(weight.half(), start[key].half()), key
    proto = onnx.load(tmp_path / "run/weights/last.onnx")
    assert "GridSample" in operators(proto)
    with torch.no_grad():
        expected = trained(images)[0]
        best = tasks.load_checkpoint(tmp_path / "run/weights/best.pt")[0](images)[0]
    assert_close(run(proto, images), expected, atol=1e-3, rtol=1e-4)
    assert_close(reloaded, best, atol=0.05, rtol=1e-2)  # Ultralytics saves the merged weights in half precision
