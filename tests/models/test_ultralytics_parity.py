"""YOLO11 against the whole model of the installed Ultralytics."""

import pytest
import torch
from torch.testing import assert_close

from steelblocks import create_model
from tests.weights import as_if_trained


def peer_model(name, num_classes=80, in_channels=3):
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    return tasks.DetectionModel(f"{name}.yaml", ch=in_channels, nc=num_classes, verbose=False)


@pytest.mark.parametrize(
    ("config", "dtype", "tolerance"),
    [(("yolo11n", 80, 3), torch.float32, 1e-4), (("yolo11l", 6, 1), torch.float64, 1e-9)],
    ids=["n", "l-grey-fp64"],
)
def test_state_dict_and_decoded_output(config, dtype, tolerance):
    images = torch.rand(2, config[2], 64, 96)
    peer, ours = as_if_trained(peer_model(*config), images), create_model(*config).eval()
    ours.load_state_dict(peer.state_dict())
    ours, peer, images = ours.to(dtype), peer.to(dtype), images.to(dtype)
    assert list(ours.state_dict()) == list(peer.state_dict())
    with torch.no_grad():
        actual, expected = ours(images), peer(images)[0]
        assert (peer(images.flip(3))[0] - expected).abs().max() > 0.1  # the output does depend on the image
    assert_close(actual[:, :4], expected[:, :4], atol=tolerance, rtol=tolerance)
    assert_close(actual[:, 4:], expected[:, 4:], atol=0, rtol=tolerance)


def test_training_maps_gradients_and_statistics():
    images = torch.rand(2, 3, 96, 128)
    peer, ours = as_if_trained(peer_model("yolo11n", 6), images).train(), create_model("yolo11n", 6)
    ours.load_state_dict(peer.state_dict())
    raw = peer(images)
    expected = torch.cat([raw["boxes"], raw["scores"]], 1)
    actual = torch.cat([level.flatten(2) for level in ours(images)], 2)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    grad = torch.randn_like(expected)
    actual.backward(grad)
    expected.backward(grad)
    assert_close(ours.state_dict(), peer.state_dict(), atol=1e-5, rtol=1e-4)
    for (name, mine), theirs in zip(ours.named_parameters(), peer.parameters(), strict=True):
        assert mine.requires_grad == theirs.requires_grad, name
        if mine.requires_grad:
            assert (mine.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm() + 1e-3, name


def test_initial_class_biases():
    ours, peer = create_model("yolo11n", 6).state_dict(), peer_model("yolo11n", 6).state_dict()
    for key in ("cv3.0.2.bias", "cv3.1.2.bias", "cv3.2.2.bias", "dfl.conv.weight"):
        assert_close(ours[f"model.23.{key}"], peer[f"model.23.{key}"])
