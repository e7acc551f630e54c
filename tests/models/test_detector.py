import json
import math

import pytest
import torch
from torch.testing import assert_close

from steelblocks import create_model, list_models
from steelblocks.models import Switches
from steelblocks.models.head import decode
from tests.weights import as_if_trained

NAMES = ["yolo11n", "yolo11n-llr", "efas-yolo-n"]


@pytest.fixture(scope="module")
def baseline():
    torch.manual_seed(0)
    return as_if_trained(create_model("yolo11n", 6), torch.rand(2, 3, 64, 96))


def test_names():
    assert len(set(list_models())) == 15
    assert {*NAMES, "yolo11x-llr", "efas-yolo-l"} < set(list_models())


@pytest.mark.parametrize("name", NAMES)
def test_outputs_and_gradients_of_a_grey_model(name):
    model, images = create_model(name, 5, in_channels=1), torch.rand(2, 1, 32, 96)
    maps = model(images)
    assert [level.shape for level in maps] == [(2, 69, 32 // s, 96 // s) for s in model.strides]
    assert all(level.is_contiguous() for level in maps)
    sum((level * torch.randn_like(level)).sum() for level in maps).backward()
    assert [key for key, p in model.named_parameters() if p.grad is None] == ["model.23.dfl.conv.weight"]
    assert model.eval()(images).shape == (2, 9, 63)
    assert model(images[:0]).shape == (0, 9, 63)


def test_memory_format_changes_no_value(baseline):
    images = torch.rand(2, 3, 64, 96)
    assert_close(baseline(images.contiguous(memory_format=torch.channels_last)), baseline(images))


def test_decoding_by_hand():
    boxes = [torch.zeros(1, 64, 8 // cell, 12 // cell) for cell in (1, 2, 4)]
    classes = [torch.zeros(1, 2, *box.shape[2:]) for box in boxes]
    for side, distance in enumerate((1, 2, 3, 15)):  # left, top, right and bottom of row 2, column 5 at stride 16
        boxes[1][0, 16 * side + distance, 2, 5] = 100
    classes[1][0, 1, 2, 5] = math.log(3)
    point = decode(boxes, classes)[0, :, 8 * 12 + 2 * 6 + 5]
    assert_close(point, torch.tensor([16 * 6.5, 16 * 9.0, 16 * 4, 16 * 17, 0.5, 0.75]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_logits_are_decoded_in_fp32(dtype):
    boxes = [torch.randn(1, 64, 1, 320 // cell).to(dtype) for cell in (1, 2, 4)]
    classes = [box[:, :3] for box in boxes]
    with torch.autocast("cpu", dtype):
        actual = decode(boxes, classes)
    expected = decode([box.double() for box in boxes], [logits.double() for logits in classes])
    assert_close(actual, expected.float(), atol=1e-3, rtol=0)


@torch.no_grad()
def test_autocast_and_half_weights_give_fp32(baseline):
    images, half = torch.rand(1, 3, 64, 96), create_model("yolo11n", 6).eval().bfloat16()
    half.load_state_dict(baseline.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        mixed = baseline(images)
    for actual in (mixed, half(images.bfloat16())):
        assert actual.dtype == torch.float32
        assert (actual - baseline(images))[:, :4].abs().mean() < 0.5  # pixels


def test_config_rebuilds_the_model_through_json():
    model = create_model("efas-yolo-n", 4, 1, sdep=False, dlka=True, dlka_kernel_sizes=(3, 5), repconv=True)
    config = json.loads(json.dumps(model.config))
    twin = create_model(**config)
    twin.load_state_dict(model.state_dict())
    assert config == model.config == twin.config
    assert (twin.num_classes, twin.in_channels) == (4, 1)


def test_options_that_add_no_parameter_reach_the_block():
    options = {"dlka": True, "dlka_dilation": 3, "dlka_zero_offsets": False, "dlka_outer_skip": True}
    block = create_model("yolo11n", **options).model[10].m[0].eval()
    assert block.attn.far.deform.dilation == (3, 3)
    assert block.attn.far.offset.weight.any()
    x = torch.randn(1, 128, 3, 4)
    attended = x + block.attn(x)
    assert_close(block(x), attended + block.ffn[1](block.ffn[0](attended)))


@pytest.mark.parametrize("mode", ["extra", "replace"])
def test_sdep_routes(mode):
    layer = create_model("efas-yolo-n", sdep_mode=mode).model[15].eval()
    main, lateral = torch.randn(1, 128, 4, 4), torch.randn(1, 64, 4, 4)
    plain = [lateral] if mode == "extra" else []
    assert_close(layer(main, lateral), torch.cat([main, *plain, layer.sdep(lateral)], 1))


def test_switches_are_values():
    assert {Switches(lwga=True, lwga_layers=[19, 13])} == {Switches(lwga=True, lwga_layers=(13, 19))}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "yolo11"}, "unknown model 'yolo11'; expected one of yolo11n, "),
        ({"num_classes": 0}, "num_classes must be an integer from 1 to 100000, got 0"),
        ({"num_classes": 10**9}, "num_classes must be"),
        ({"in_channels": 1.0}, "in_channels must be an integer"),
        ({"sobel": True}, "unknown switch 'sobel'; expected one of dlka, "),
        ({"dlka": "false"}, "dlka must be one of False, True, got 'false'"),
        ({"dlka_gate": "tanh"}, "dlka_gate must be one of 'sigmoid', 'product'"),
        ({"dlka_dilation": True}, "dlka_dilation must be one of 1, 2, ..., 32"),
        ({"dlka_kernel_sizes": (4, 5)}, "dlka_kernel_sizes must be a list of values from 1, 3, ..., 31"),
        ({"dlka_kernel_sizes": [5]}, "must be two sizes"),
        ({"lwga_layers": 16}, "lwga_layers must be a list"),
        ({"lwga_layers": []}, "one layer or more"),
        ({"lwga_layers": [16, 16]}, "each once"),
        ({"stem_edges": "canny"}, "stem_edges='canny' would have no effect, because stem is off"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        create_model(**{"name": "yolo11n-llr"} | arguments)


@pytest.mark.parametrize(
    ("images", "error", "message"),
    [
        (torch.zeros(1, 3, 200, 224), ValueError, "multiples of 32, got 200×224"),
        (torch.zeros(1, 3, 32, 0), ValueError, "multiples of 32"),
        (torch.zeros(1, 1, 32, 32), ValueError, "N×3×H×W"),
        (torch.zeros(3, 32, 32), ValueError, "N×3×H×W"),
        (torch.zeros(1, 3, 32, 32, dtype=torch.uint8), TypeError, "floating-point images"),
    ],
)
def test_bad_images(baseline, images, error, message):
    with pytest.raises(error, match=message):
        baseline(images)
