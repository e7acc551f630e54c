"""The size of every scale and every ablation, on the meta device."""

import pytest
import torch
from torch import nn

from steelblocks import ConvBnAct, create_model
from steelblocks.nn.repconv import merge_repconvs


def build(name, num_classes=6, **switches):
    with torch.device("meta"):
        return create_model(name, num_classes, **switches)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def fused_count(model):
    """After merging RepConv, and folding each ConvBnAct's two BatchNorm vectors into one bias."""
    merge_repconvs(model)
    return count(model) - sum(block.bn.num_features for block in model.modules() if isinstance(block, ConvBnAct))


@pytest.mark.parametrize(
    ("scale", "params", "fused", "entries"),
    [
        ("n", 2_624_080, 2_616_248, 499),
        ("s", 9_458_752, 9_443_760, 499),
        ("m", 20_114_688, 20_091_712, 649),
        ("l", 25_372_160, 25_340_992, 1015),
        ("x", 56_966_176, 56_919_424, 1015),
    ],
)
def test_yolo11_scales(scale, params, fused, entries):
    model = build(f"yolo11{scale}", 80)
    assert (count(model), len(model.state_dict()), fused_count(model)) == (params, entries, fused)


YOLO11N = {
    **{0: 464, 1: 4_672, 2: 6_640, 3: 36_992, 4: 26_080, 5: 147_712, 6: 87_040, 7: 295_424, 8: 346_112, 9: 164_608},
    **{10: 249_728, 13: 111_296, 16: 32_096, 17: 36_992, 19: 86_720, 20: 147_712, 22: 378_880, 23: 431_842},
}
LLR = {2: 6_944, 4: 27_200, 6: 91_648, 8: 363_520, 10: 1_015_700, 13: 115_584, 16: 59_046, 19: 183_488, 22: 755_328}
EFAS = {0: 2_919, 1: 2_336, 2: 2_744, 3: 9_280, 4: 6_640, 5: 36_992, 6: 78_848, 8: 0, 15: 704}


@pytest.mark.parametrize(("name", "changes"), [("yolo11n", {}), ("yolo11n-llr", LLR), ("efas-yolo-n", EFAS)])
def test_each_layer(name, changes):
    expected = YOLO11N | changes
    assert [count(layer) for layer in build(name).model] == [expected.get(number, 0) for number in range(24)]


@pytest.mark.parametrize(
    ("switches", "params", "fused"),
    [
        ({}, 2_591_010, 2_583_322),
        ({"dlka": True}, 3_356_982, 3_349_806),
        ({"lwga": True}, 3_068_360, 3_060_672),
        ({"repconv": True}, 2_641_554, 2_583_322),
        ({"dlka": True, "lwga": True}, 3_834_332, 3_827_156),
        ({"lwga": True, "repconv": True}, 3_118_904, 3_060_672),
        ({"dlka": True, "repconv": True}, 3_407_526, 3_349_806),
        ({"dlka": True, "lwga": True, "repconv": True}, 3_884_876, 3_827_156),
        ({"lwga": True, "lwga_layers": [13, 16, 19]}, 2_801_800, 2_794_112),
        ({"stem": True, "adaptation": True, "sdep": True}, 2_075_761, 2_069_301),
    ],
    ids=str,
)
def test_switches_on_the_baseline(switches, params, fused):
    model = build("yolo11n", **switches)
    assert (count(model), fused_count(model)) == (params, fused)


ORIGINAL_DLKA = {"dlka_gate": "product", "dlka_dilation": 3, "dlka_zero_offsets": False}


@pytest.mark.parametrize(
    ("name", "switches", "params"),
    [
        ("yolo11n", {"num_classes": 10}, 2_591_790),
        ("yolo11n", {"dlka": True, **ORIGINAL_DLKA}, 3_373_494),
        ("yolo11n", {"dlka": True, "dlka_kernel_sizes": (3, 3)}, 3_356_982 - 817_300 + 76_836),
        ("yolo11n-llr", ORIGINAL_DLKA, 3_901_388),
        ("yolo11n-llr", {"lwga_layers": (13, 16, 19)}, 3_618_316),
        ("yolo11n", {"stem": True}, 2_593_465),
        ("yolo11n", {"sdep": True}, 2_600_610),
        ("yolo11n", {"adaptation": True}, 2_068_506),
        ("efas-yolo-n", {"sdep": False}, 2_070_961),
        ("efas-yolo-n", {"adaptation": False}, 2_603_065),
        ("efas-yolo-n", {"stem": False}, 2_073_306),
        ("efas-yolo-n", {"adaptation_kernel_size": 7}, 2_077_297),
        ("efas-yolo-n", {"adaptation_kernel_size": 3}, 2_074_737),
        ("efas-yolo-n", {"stem_fusion": "texture", "stem_eca": False}, 2_075_570),
        ("efas-yolo-n", {"stem_fusion": "edges", "stem_eca": False}, 2_075_398),
        ("efas-yolo-n", {"stem_eca": False}, 2_075_758),
        ("efas-yolo-n", {"stem_fusion": "add", "stem_eca": False}, 2_075_630),
        ("efas-yolo-n", {"stem_edges": "laplacian"}, 2_075_731),
        ("efas-yolo-n", {"stem_edges": "canny"}, 2_075_731),
        ("efas-yolo-n", {"stem_edges": "learnable"}, 2_075_815),
        ("efas-yolo-n", {"sdep_mode": "replace"}, 2_071_665),
        ("efas-yolo-n", {"adaptation_keep_layer_8": True}, 2_421_873),
        ("efas-yolo-n", {"stem_strided": True}, 2_073_425),
    ],
    ids=str,
)
def test_ablations(name, switches, params):
    assert count(build(name, **switches)) == params


@pytest.mark.parametrize("name", [name for scale in "smlx" for name in (f"yolo11{scale}-llr", f"efas-yolo-{scale}")])
def test_larger_scales_of_both_papers_fit_together(name):
    model = build(name)
    assert model.eval()(torch.empty(1, 3, 64, 96, device="meta")).shape == (1, 10, 126)
    assert {(m.eps, m.momentum) for m in model.modules() if isinstance(m, nn.BatchNorm2d)} == {(1e-3, 0.03)}
