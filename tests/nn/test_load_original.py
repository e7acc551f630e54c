import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from steelblocks import DLKA, ECA, LWGA, ConvBnAct, RepConv, load_original
from tests.maps import assert_all_close
from tests.plain.originals import Dlka, LwgaNetBlock, RepVggBlock
from tests.weights import as_if_trained

vgg = partial(RepConv, activation="relu", eps=1e-5)


def trained(module):
    return as_if_trained(module, torch.randn(4, 16, 12, 12))


def ultralytics(*args, fused=False, **kwargs):
    block = trained(pytest.importorskip("ultralytics.nn.modules").RepConv(*args, **kwargs))
    if fused:
        block.fuse_convs()
        block.forward = block.forward_fuse
    return block


def timm(merged=False):
    block = trained(pytest.importorskip("timm.models.byobnet").RepVggBlock(16, 16))
    if merged:
        block.reparameterize()
    return block


# The original, our block, and what a state dict needs to be told.
PAIRS = {
    "dlka": (lambda: Dlka(16), lambda: DLKA(16, dilation=3, gate="product"), {}),
    "dlka-dilation": (lambda: Dlka(16, 2), lambda: DLKA(16, gate="product"), {"dilation": 2}),
    **{
        f"lwga-{mode}-{name}": (
            partial(LwgaNetBlock, 16, stage, activation),
            partial(LWGA, 16, mode, activation=name, eps=1e-5),
            told,
        )
        for stage, mode in enumerate(("conv", "pooled", "full"), 1)
        for name, activation, told in (("gelu", nn.GELU, {}), ("relu", nn.ReLU, {"activation": "relu"}))
    },
    "repvgg": (lambda: RepVggBlock(16, 16), lambda: vgg(16, 16), {}),
    "repvgg-strided": (lambda: RepVggBlock(16, 8, 2, 4), lambda: vgg(16, 8, 2, groups=4), {}),
    "repvgg-deployed": (lambda: RepVggBlock(16, 16, deployed=True), lambda: RepConv(16, 16, activation="relu"), {}),
    "timm": (timm, lambda: vgg(16, 16), {}),
    "timm-merged": (lambda: timm(merged=True), lambda: vgg(16, 16), {}),
    "ultralytics": (lambda: ultralytics(16, 16), lambda: RepConv(16, 16, identity=False, eps=1e-5), {"eps": 1e-5}),
    "ultralytics-bn": (lambda: ultralytics(16, 16, bn=True), lambda: RepConv(16, 16, eps=1e-5), {"eps": 1e-5}),
    "ultralytics-fused": (lambda: ultralytics(16, 16, fused=True), lambda: RepConv(16, 16), {}),
    "same-keys": (lambda: pytest.importorskip("timm.layers").EcaModule(16), lambda: ECA(16), {}),
}


@pytest.mark.parametrize("given", ["module", "state"])
@pytest.mark.parametrize("name", PAIRS)
@torch.no_grad()
def test_a_block_equals_its_original(name, given):
    theirs, ours, told = PAIRS[name]
    original, block, x = trained(theirs()), ours(), torch.randn(2, 16, 18, 14)
    state, random = original.state_dict(), torch.get_rng_state()
    keys = list(state)
    load_original(block, original) if given == "module" else load_original(block, state, **told)
    assert list(state) == keys
    assert torch.equal(torch.get_rng_state(), random)
    actual = block.eval()(x)
    for training in (False, True):
        exact = [copy.deepcopy(each).double().train(training)(x.double()) for each in (block, original)]
        assert_all_close(exact[:1], exact[1:], 1e-12)
    assert_all_close([actual], [original.double()(x.double())], 1e-6)


def test_a_model_in_which_some_blocks_were_swapped():
    shared = RepVggBlock(16, 16)
    layers = [RepVggBlock(16, 16) for _ in range(9)]
    original = trained(nn.Sequential(nn.Conv2d(16, 16, 1), shared, *layers, LwgaNetBlock(16, 2), shared, Dlka(16)))
    x = torch.randn(2, 16, 8, 8)
    for source in (original, original.state_dict()):
        with torch.device("meta"):
            model = copy.deepcopy(original).to("meta")
            model[1] = model[12] = vgg(16, 16)
            model[11], model[13] = LWGA(16, eps=1e-5), DLKA(16, dilation=3, gate="product")
        load_original(model, source, assign=True)
        assert_all_close([model.eval()(x)], [original(x)])


def test_an_ultralytics_model_has_its_own_eps():
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    original = as_if_trained(tasks.DetectionModel("yolov9t.yaml", verbose=False), x := torch.rand(2, 3, 64, 64))
    model = copy.deepcopy(original)
    for path, layer in original.named_modules():
        if type(layer).__name__ == "RepConv":
            model.set_submodule(path, RepConv(layer.c1, layer.c2, identity=False))
    load_original(model, original.state_dict())
    assert any(isinstance(layer, RepConv) for layer in model.modules())
    assert_close(model.eval()(x)[0], original(x)[0], atol=1e-3, rtol=1e-4)


def test_other_keys_are_reported_as_torch_does():
    original = nn.ModuleDict({"block": RepVggBlock(4, 4), "head": nn.Linear(4, 2, False)})
    model = nn.ModuleDict({"block": vgg(4, 4), "added": ECA(4)})
    with pytest.raises(RuntimeError, match=r"head\.weight"):
        load_original(model, original)
    assert tuple(load_original(model, original, strict=False)) == (["added.conv.weight"], ["head.weight"])


def changed(original, **layers):
    for path, layer in layers.items():
        setattr(original, path, layer)
    return original


def blurred_otherwise():
    block = LwgaNetBlock(16, 2)
    block.MRA.max_m2.filt.fill_(1 / 16)
    return block


def merged():
    block = vgg(16, 16).eval()
    block.reparameterize()
    return block


lwga, repvgg = partial(LWGA, 16, eps=1e-5), partial(RepVggBlock, 16, 16)
# The original, our block, and the error for a module and, where it is another, for a state dict.
MISFITS = [
    (repvgg, lambda: vgg(16, 16, eps=1e-3), "eps=1e-05"),
    (repvgg, lambda: vgg(16, 16, activation="silu"), "ReLU; the block has activation='silu'", "activation='relu'"),
    (repvgg, lambda: vgg(16, 16, identity=False), "identity=True"),
    (repvgg, lambda: vgg(16, 16, groups=2), r"shape \(16, 8, 3, 3\) for rbr_dense.conv.weight"),
    (repvgg, merged, "has been merged"),
    (repvgg, lwga, "no place for rbr_dense"),
    (lambda: changed(repvgg(), se=nn.Conv2d(16, 16, 1)), lambda: vgg(16, 16), "no place for se.weight"),
    (lambda: changed(repvgg(), rbr_dense=nn.Identity()), lambda: vgg(16, 16), "nothing for dense.conv.weight"),
    (lambda: ultralytics(16, 16), lambda: RepConv(16, 16, eps=1e-5), "identity=False"),
    (lambda: ultralytics(16, 16, bn=True), lambda: RepConv(16, 16), "eps=1e-05", "no key shows the original's eps"),
    (lambda: Dlka(16), lambda: DLKA(16, dilation=3), "gate='product'"),
    (lambda: Dlka(16), lambda: DLKA(16, gate="product"), r"dilation=\(3, 3\)", "dilation=3"),
    (lambda: Dlka(16), lambda: DLKA(16, (3, 7), 3, "product"), "needs the shape"),
    (lambda: LwgaNetBlock(16, 3), lwga, "mode='full'"),
    (lambda: LwgaNetBlock(16, 2), lambda: LWGA(16), "eps=1e-05"),
    (lambda: LwgaNetBlock(96, 2, nn.ReLU), lambda: LWGA(96, eps=1e-5), "ReLU", "no key shows the original's activ"),
    (lambda: LwgaNetBlock(16, 2, length=9), lwga, "11 long"),
    (lambda: LwgaNetBlock(16, 2, ratio=4), lwga, "for mlp.0.weight"),
    (blurred_otherwise, lwga, "fixed blur"),
    (lambda: RepVggBlock(16, 8, 2), lambda: vgg(16, 8), r"stride=\(2, 2\)", None),
    (lambda: ConvBnAct(16, 8, activation="relu"), lambda: ConvBnAct(16, 8), "outputs differ", None),
]


@pytest.mark.parametrize("misfit", MISFITS, ids=lambda misfit: misfit[2])
def test_a_block_that_would_differ_is_named_and_nothing_is_loaded(misfit):
    theirs, ours, *messages = misfit
    original, model = nn.Sequential(RepVggBlock(4, 4, deployed=True), theirs()), nn.Sequential(vgg(4, 4), ours())
    before = copy.deepcopy(model.state_dict())
    for source, message in ((original, messages[0]), (original.state_dict(), messages[-1])):
        if message is not None:
            with pytest.raises(ValueError, match=f"at '1' would not equal .*{message}"):
                load_original(model, source, strict=False)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_what_is_no_state_dict_is_refused():
    original, block = repvgg(), vgg(16, 16)
    for source, message in (("weights.pth", "got str"), ({"model": original.state_dict()}, "checkpoint with 'model'")):
        with pytest.raises(TypeError, match=message):
            load_original(block, source)
    with pytest.raises(TypeError, match="describe a state dict"):
        load_original(block, original, eps=1e-5)
