import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from steelblocks import DeformConv2dPack, ModulatedDeformConv2dPack, deploy, explain
from tests.maps import assert_all_close, feature_map, result_and_gradients
from tests.onnx_runtime import export, operators, run
from tests.plain.deform_conv import PlainPack

both = pytest.mark.parametrize("kind", [DeformConv2dPack, ModulatedDeformConv2dPack])


def trained(kind, *args, **kwargs):
    pack = kind(*args, **kwargs)
    for parameter in pack.parameters():
        nn.init.normal_(parameter, 0, 0.1)
    return pack


@both
@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize("arguments", [(12, 8, 3, 1, 1), (12, 8, (2, 3), (2, 1), (0, 2), (1, 2), 2, 3)])
def test_equals_plain(kind, arguments, layout):
    pack, x = trained(kind, *arguments), feature_map(2, 12, 27, 29, layout=layout)
    actual = result_and_gradients(pack, x)
    assert actual[0].is_contiguous() == x.is_contiguous()
    assert_all_close(actual, result_and_gradients(PlainPack(pack), x), 5e-5)


def test_keys_and_start():
    first, second = (
        DeformConv2dPack(32, 64, 3, groups=2),
        ModulatedDeformConv2dPack(32, 64, 3, groups=2, deformable_groups=4),
    )
    shapes = [{key: tuple(x.shape) for key, x in pack.state_dict().items()} for pack in (first, second)]
    assert shapes == [
        {"weight": (64, 16, 3, 3), "conv_offset.weight": (18, 32, 3, 3), "conv_offset.bias": (18,)},
        {"weight": (64, 16, 3, 3), "bias": (64,), "conv_offset.weight": (108, 32, 3, 3), "conv_offset.bias": (108,)},
    ]
    x = torch.randn(1, 32, 5, 6)
    for pack, bound, mask in ((first, (6 / 144) ** 0.5, 1), (second, 288**-0.5, 0.5)):
        assert 0.99 * bound < pack.weight.abs().max() <= bound
        assert_close(pack(x), mask * F.conv2d(x, pack.weight, groups=2))


@both
def test_built_on_meta_and_reset_in_any_order(kind):
    pack = kind(4, 4, 3, device="meta", dtype=torch.float64).to_empty(device="cpu")
    for module in pack.modules():
        module.reset_parameters()
    assert {parameter.dtype for parameter in pack.parameters()} == {torch.float64}
    assert not any(parameter.any() for parameter in pack.conv_offset.parameters())


@both
@pytest.mark.parametrize("other", ["0.conv2.conv_offset_mask", "0.conv2_offset"])
def test_other_names_of_the_offsets_load(kind, other):
    source, target = (nn.Sequential(nn.ModuleDict({"conv2": trained(kind, 4, 4, 3)})) for _ in range(2))
    state = {key.replace("0.conv2.conv_offset", other): x for key, x in source.state_dict().items()}
    keys = list(state)
    target.load_state_dict(state)
    assert list(state) == keys
    assert_close(target.state_dict(), source.state_dict())
    del state[f"{other}.bias"]
    assert target.load_state_dict(state, strict=False) == (["0.conv2.conv_offset.bias"], [])


def test_a_neighbour_with_the_old_name_keeps_its_weights():
    source, target = (
        nn.ModuleDict({"a": trained(DeformConv2dPack, 4, 4, 3), "a_offset": nn.Conv2d(4, 18, 3)}) for _ in range(2)
    )
    target.load_state_dict(source.state_dict())
    assert_close(target.state_dict(), source.state_dict())


def test_bad_arguments():
    with pytest.raises(ValueError, match="has no bias"):
        DeformConv2dPack(4, 4, 3, bias=True)
    with pytest.raises(ValueError, match="deform_groups must divide in_channels 4, got 3"):
        ModulatedDeformConv2dPack(4, 4, 3, deform_groups=3)


@both
def test_autocast_gives_the_dtype_of_a_convolution(kind):
    pack, x = trained(kind, 4, 4, 3), torch.randn(2, 4, 7, 8)
    with torch.autocast("cpu"):
        actual = result_and_gradients(pack, x)
    assert [x.dtype for x in actual[:2]] == [torch.bfloat16, torch.float32]
    assert_all_close(actual[:2], result_and_gradients(pack, x)[:2], 5e-2)


@both
def test_fx_compile_and_deploy(kind):
    model, x = nn.Sequential(trained(kind, 4, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval(), torch.randn(2, 4, 7, 8)
    deployed, compiled = deploy(model), torch.compile(model, backend="aot_eager", fullgraph=True)
    for form in (torch.fx.symbolic_trace(model), compiled, *[deployed] * 4):
        assert_close(form(x), model(x))
    assert "as written" not in explain(deployed)
    assert_close(torch.fx.symbolic_trace(model[0])(x), model[0](x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "dynamo"), [(DeformConv2dPack, False), (ModulatedDeformConv2dPack, True)])
def test_onnx(kind, dynamo):
    pack, x = trained(kind, 4, 6, 3, deform_groups=2).eval(), torch.randn(3, 4, 9, 6)
    proto = export(pack, (torch.randn(2, 4, 7, 8),), dynamo)
    assert "DeformConv" in operators(proto)
    assert_close(run(proto, x), pack(x), atol=1e-4, rtol=1e-4)
