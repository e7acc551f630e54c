import copy
import pickle

import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn

import steelblocks
from steelblocks import ConvBnAct, RepConv, create_model, deploy
from tests.maps import assert_all_close
from tests.weights import as_if_trained


def trained_detector(name, **switches):
    return as_if_trained(create_model(name, 6, **switches), torch.rand(2, 3, 96, 128))


def assert_same_detections(actual, expected, tolerance=1e-4):
    assert_all_close(actual.split([4, 6], 1), expected.split([4, 6], 1), tolerance)


@pytest.mark.parametrize(
    ("name", "switches", "fused"),
    [
        ("yolo11n", {}, 2_583_322),
        ("yolo11n-llr", {}, 3_827_156),
        ("efas-yolo-n", {}, None),
        ("efas-yolo-n", {"sdep_mode": "replace"}, None),
    ],
)
@torch.no_grad()
def test_detectors(name, switches, fused):
    model, images = trained_detector(name, **switches), torch.rand(2, 3, 160, 224)
    expected, state = model(images), copy.deepcopy(model.state_dict())
    deployed = deploy(model.train())
    assert model.training
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert fused is None or sum(parameter.numel() for parameter in deployed.parameters()) == fused
    for same in (deployed, deploy(deployed), pickle.loads(pickle.dumps(deployed))):
        assert_same_detections(same(images), expected)
    with steelblocks.use_backend("reference"):
        assert_same_detections(deployed(images), expected)


def test_a_deployed_detector_makes_no_concatenation():
    deployed = deploy(create_model("yolo11n"))
    with torch.profiler.profile() as profile:
        deployed(torch.rand(1, 3, 64, 64))
    names = {event.name for event in profile.events()}
    assert "aten::empty_strided" in names
    assert not names & {"aten::cat", "aten::upsample_nearest2d", "aten::batch_norm", "aten::silu"}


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
    norms = [name for name, module in deployed.named_modules() if isinstance(module, nn.BatchNorm2d)]
    assert norms == ["entry.1", "hooked.bn"]
    results = [m(x) for m in (deployed, model)]
    assert_all_close(*([result, *torch.autograd.grad(result.sum(), x)] for result in results))


def test_a_sequence_is_folded_and_its_state_is_portable():
    x = torch.rand(2, 3, 6, 6)
    model = as_if_trained(nn.Sequential(nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)), RepConv(16, 16)), x)
    deployed = deploy(model)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in deployed.modules())
    assert_all_close([deployed(x)], [model(x)])
    fresh, features = RepConv(16, 16), model[0](x)
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(deploy(model[1]).state_dict())))
    assert_all_close([fresh(features)], [model[1](features)])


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
