import copy
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn

import steelblocks
from steelblocks import ConvBnAct, RepConv, create_model, deploy, explain
from tests.inference.models import Model, deployed_and_checked, lines_of, unit
from tests.maps import assert_all_close
from tests.weights import as_if_trained


def trained_detector(name, **switches):
    return as_if_trained(create_model(name, 6, **switches), torch.rand(2, 3, 96, 128))


def assert_same_detections(actual, expected, tolerance=1e-4):
    assert_all_close(actual.split([4, 6], 1), expected.split([4, 6], 1), tolerance)


@pytest.mark.parametrize(
    ("name", "switches"),
    [("yolo11n", {}), ("yolo11n-llr", {}), ("efas-yolo-n", {}), ("efas-yolo-n", {"sdep_mode": "replace"})],
)
@torch.no_grad()
def test_detectors(name, switches):
    model, images = trained_detector(name, **switches), torch.rand(2, 3, 160, 224)
    expected, state = model(images), copy.deepcopy(model.state_dict())
    deployed = deploy(model.train())
    assert model.training
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    first, *later = (deployed(images) for _ in range(3))
    assert_same_detections(first, expected)
    assert all(torch.equal(result, first) for result in later)
    assert not [line for line in lines_of(deployed) if line.startswith("concatenation") or "upsample" in line]
    with steelblocks.use_backend("reference"):
        assert_same_detections(deployed(images), expected)


@torch.no_grad()
def test_an_edited_detector():
    model, images = trained_detector("yolo11n"), torch.rand(1, 3, 64, 64)
    model.model[11] = nn.Upsample(scale_factor=2, mode="bilinear")
    assert_same_detections(deploy(model)(images), model.eval()(images))


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5", "regnet_y_400mf"])
def test_torchvisions_models(name):
    lines = lines_of(deployed_and_checked(torchvision.models.get_model(name, num_classes=5), (2, 3, 64, 64), calls=3))
    assert not [line for line in lines if line.startswith("batch_norm") or "conv2d" in line]


def test_a_transformer():
    model = torchvision.models.VisionTransformer(16, 4, 1, 2, 16, 32)
    nn.init.normal_(model.heads.head.weight)
    assert "linear + gelu" in lines_of(deployed_and_checked(model, (2, 3, 16, 16), train=False))


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("duplicate", [deploy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_deployed_too(duplicate, half):
    fast, x = deploy(unit(), half), torch.randn(1, 8, 5, 5)
    before = [fast(x) for _ in range(3)][-1]
    twin = duplicate(fast)
    twin[1].weight.neg_()
    assert_all_close([twin.forward(x) for _ in range(3)] + [fast(x)], [-before] * 3 + [before])
    assert lines_of(twin)[0] == "convolution + batch_norm"


def test_it_is_still_the_model():
    model = nn.Sequential(unit(), RepConv(8, 8))
    fast, x = deploy(model), torch.randn(1, 8, 5, 5)
    assert isinstance(fast, nn.Sequential)
    assert repr(fast) == repr(model)
    assert_all_close([fast[:1](x), fast(x)], [model.eval()[0](x), model(x)])
    assert [x.data_ptr() for x in fast.state_dict().values()] == [
        x.data_ptr() for x in fast.state_dict(keep_vars=True).values()
    ]
    model.load_state_dict(safetensors.torch.load(safetensors.torch.save(fast.state_dict())))
    with pytest.raises(TypeError, match="that `deploy` gave"):
        explain(model)


def test_a_container_and_a_patched_model():
    x, patched = torch.randn(1, 8, 5, 5), Model(None, a=unit())
    patched.forward = lambda x: x + 1
    assert torch.equal(deploy(patched)(x), x + 1)
    fast = deploy(nn.ModuleDict({"student": unit()}))
    fast["student"](x)
    assert "student is planned" in explain(fast)


class Foreign(nn.Module):
    """Shares a block, taps a Sequential, calls `view`, and holds torchvision's deformable convolution."""

    def __init__(self):
        super().__init__()
        self.entry = nn.Sequential(nn.Conv2d(3, 18, 3, padding=1), nn.BatchNorm2d(18), nn.ReLU())
        self.first = self.again = RepConv(18, 18)
        self.deform = torchvision.ops.DeformConv2d(18, 4, 3, padding=1)
        self.hooked = ConvBnAct(4, 4)
        self.hooked.bn.register_forward_hook(lambda module, args, result: -result)
        self.dropout = nn.Dropout()

    def forward(self, x):
        x = self.again(self.first(self.entry(x) + self.entry[0](x)))
        return self.dropout(self.hooked(self.deform(x, x))).view(len(x), -1)


def test_any_model():
    x = torch.rand(2, 3, 9, 8, requires_grad=True)
    model = as_if_trained(Foreign(), x)
    deployed = deploy(model)
    assert deployed.first is deployed.again
    assert type(deployed.deform) is steelblocks.DeformConv2d
    assert type(model.deform) is torchvision.ops.DeformConv2d
    results = [m(x) for m in (deployed, model)]
    with torch.no_grad():
        assert_all_close([deployed(x) for _ in range(3)], [results[1]] * 3)
    assert_all_close(*([result, *torch.autograd.grad(result.sum(), x)] for result in results))


def test_a_batchnorm_without_running_statistics_stays():
    block, x = RepConv(4, 4).eval(), torch.rand(2, 4, 5, 5)
    block.identity = nn.BatchNorm2d(4, track_running_stats=False)
    assert_all_close([deploy(block)(x)], [block.eval()(x)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["yolo11n", "yolo11n-llr", "efas-yolo-n"])
@torch.no_grad()
def test_half_precision_takes_and_gives_fp32(name, device):
    model = trained_detector(name).to(device)
    deployed = deploy(model, half=True if device == "cpu" else None)
    assert {p.dtype for p in deployed.parameters() if p.dim() > 1} == {torch.float16}
    batches = [
        torch.rand(1, 3, 96, width, device=device) for width in ((96,) if device == "cpu" else (96, 96, 128, 96, 96))
    ]
    for images, result in zip(batches, [deployed(images) for images in batches], strict=True):
        assert result.dtype == torch.float32
        assert_same_detections(result, model(images), 0.03)


def test_half_precision_is_checked_as_such_although_its_results_are_fp32():
    x = torch.randn(2, 8, 5, 5)
    fast = deploy(as_if_trained(nn.Sequential(*(nn.Sequential(unit(), nn.ReLU()) for _ in range(16))), x), half=True)
    fast(x)
    assert explain(fast).startswith("The model is planned")


def test_the_first_call_of_a_process_is_planned():
    """It imports the kernels on the way."""
    code = (
        "import torch, steelblocks; fast = steelblocks.deploy(steelblocks.RepConv(4, 4));"
        "fast(torch.rand(1, 4, 5, 5)); print(steelblocks.explain(fast))"
    )
    assert (
        "is planned" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )
