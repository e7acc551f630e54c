import copy
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from steelblocks import DLKA, ECA, LWGA, SDEP, RepConv, SobelStem, create_model, use_backend
from tests.onnx_runtime import onnx, operators, run
from tests.weights import as_if_trained

ultralytics = pytest.importorskip("ultralytics")
integration = pytest.importorskip("steelblocks.integrations.ultralytics")
tasks = ultralytics.nn.tasks
get_flops = ultralytics.utils.torch_utils.get_flops  # before `register`, as a program would import it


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


def test_strings_are_read_as_in_ultralytics_own_rows():
    layers, _ = parse(
        [-1, 1, "SobelStem", ["16", "sobel", "concat", "None"]], [-1, 1, "DLKA", [{"kernel_sizes": "(3, 5)"}]]
    )
    assert (layers[0].eca, layers[1].far.deform.kernel_size) == (None, (5, 5))


def test_rows_of_the_deformable_layers_and_the_papers_blocks():
    layers, _ = parse(
        [-1, 1, "ModulatedDeformConv2dPack", [64, 3, 2, 1]],
        [-1, 4, "DeformConv2dPack", [32, 3, {"padding": 1, "deform_groups": 2}]],
        [[-1, 0], 1, "Concat_SDEP", ["replace"]],
        [-1, 4, "C2PSA_DLKA", [96, [3, 3], {"gate": "product", "outer_skip": True}]],
        depth_multiple=0.5,
        width_multiple=0.5,
    )
    assert [unit.weight.shape[:2] for unit in layers[1]] == [(16, 32), (16, 16)]
    assert [(unit.outer_skip, unit.attn.project_out.in_channels) for unit in layers[3].m] == [(True, 24)] * 2
    first = layers[0](torch.rand(1, 3, 10, 12))
    assert layers[3](layers[2]([layers[1](first), first])).shape == (1, 48, 5, 6)


PAPERS = {"yolo11{}-llr.yaml": "yolo11{}-llr", "yolo11{}-efas.yaml": "efas-yolo-{}"}


@pytest.mark.parametrize("scale", "nsmlx")
@pytest.mark.parametrize("file", PAPERS)
def test_the_papers_files_have_the_keys_and_shapes_of_create_model(file, scale):
    with torch.device("meta"):
        theirs = tasks.parse_model(tasks.yaml_model_load(integration.MODELS / file.format(scale)), 3, False)[0]
        ours = create_model(PAPERS[file].format(scale), 6).model
    shapes = [{key: x.shape for key, x in model.state_dict().items()} for model in (theirs, ours)]
    assert shapes[0] == shapes[1]


@torch.no_grad()
@pytest.mark.parametrize("file", PAPERS)
def test_the_papers_files_give_the_outputs_of_create_model(file):
    images = torch.rand(2, 3, 64, 96)
    ours = as_if_trained(create_model(PAPERS[file].format("n"), 6), images)
    theirs = tasks.DetectionModel(integration.MODELS / file.format("n"), verbose=False).eval()
    theirs.load_state_dict(ours.state_dict())
    assert_close(theirs(images)[0], ours(images), atol=1e-3, rtol=1e-4)
    assert_close(theirs.fuse(verbose=False)(images)[0], ours(images), atol=1e-3, rtol=1e-3)


def gflops(*rows, size=64):
    layers = [*rows, [[-1], 1, "Detect", ["nc"]]]
    return get_flops(tasks.DetectionModel({"nc": 2, "backbone": layers, "head": []}, ch=1, verbose=False), size)


def test_flops_are_those_of_the_same_products_in_ultralytics_own_layers():
    plain, first = [-1, 1, "Conv", [16, 3, 2]], [-1, 1, "Conv", [16, 3, 2]]
    pixels, norm = 16 * 16, 4 * 16  # thop counts four operations for each value that a BatchNorm gives
    extra = 2e-9 * pixels * (27 * 16 * 9 - norm)
    assert gflops(first, [-1, 1, "ModulatedDeformConv2dPack", [16, 3, 2, 1]]) == pytest.approx(
        gflops(first, plain) + extra
    )
    assert gflops(first, [-1, 1, "steelblocks.C3k2", [32]]) == pytest.approx(gflops(first, [-1, 1, "C3k2", [32]]))


@pytest.mark.parametrize("name", ["steel.yaml", "yolo11n-llr.yaml", "yolo11n-efas.yaml"])
def test_flops_agree_with_torchs_counter(name):
    """Which leaves out BatchNorm, and counts the fixed filters."""
    model = tasks.DetectionModel(integration.MODELS / name, ch=1, verbose=False).eval()
    with FlopCounterMode(display=False) as counter, use_backend("reference"), torch.no_grad():
        model(torch.rand(1, 1, 96, 128))
    assert 1 < get_flops(model, (96, 128)) * 1e9 / counter.get_total_flops() < 1.12


@torch.no_grad()
def test_a_hooked_repconv_keeps_its_branches_when_fused():
    model, calls = tasks.DetectionModel(integration.EXAMPLE, verbose=False).eval(), []
    model.model[1].dense.conv.register_forward_hook(lambda *_: calls.append(None))
    model.fuse(verbose=False)(torch.rand(1, 3, 64, 64))
    assert (len(calls), model.model[2].merged is None) == (1, False)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([-1, 1, "steelblocks.Sobel", []], "cannot name steelblocks.Sobel; the blocks are DLKA, "),
        ([-1, 1, "SobelStem", []], "layer 1: the first argument of SobelStem must be its output width"),
        ([[-1, 0], 1, "ECA", []], "layer 1: ECA reads one layer"),
        ([-1, 1, "LWGA", []], "layer 1: LWGA .* multiple of 16, got 24"),
        ([-1, 1, "SDEP", [256]], "layer 1: SDEP with .256., after the input width 24"),
        ([-1, 1, "C2PSA_DLKA", [32]], "layer 1: C2PSA_DLKA .* keeps its input's width, but is asked for 32"),
        ([-1, 1, "Concat_SDEP", []], "layer 1: Concat_SDEP reads two layers"),
        ([[-1, 0], 1, "Concat_SDEP", ["both"]], "mode must be 'extra' or 'replace'"),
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
