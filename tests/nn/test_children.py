"""Every child of every block and detector can be hooked, subclassed, replaced or set otherwise, as in plain PyTorch."""

import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import steelblocks
from steelblocks import ConvBnAct, RepConv
from steelblocks.models import blocks, head
from steelblocks.nn.lwga import SelfAttention
from steelblocks.nn.repconv import merge_repconvs
from tests.maps import assert_all_close, feature_map, result_and_gradients
from tests.weights import as_if_trained

BLOCKS = {
    "conv": lambda: ConvBnAct(16, 16, 3),
    "repconv": lambda: RepConv(16, 16),
    "sdep": lambda: steelblocks.SDEP(16),
    "eca": lambda: steelblocks.ECA(16),
    "stem": lambda: steelblocks.SobelStem(),
    **{f"dlka-{gate}": lambda gate=gate: steelblocks.DLKA(16, (3, 3), gate=gate) for gate in ("sigmoid", "product")},
    **{f"lwga-{mode}": lambda mode=mode: steelblocks.LWGA(16, mode) for mode in ("conv", "pooled", "full")},
    "c3k2": lambda: blocks.C3k2(16, 16, repconv=True),
    "c3k": lambda: blocks.C3k(16),
    "sppf": lambda: blocks.SPPF(16, 16),
    "psa": lambda: blocks.C2PSA(128),
    "head": lambda: head.Branch(ConvBnAct(16, 8), ConvBnAct(8, 8), 8, 4, 0),
}
FUSERS = ("repconv", "stem")
CONTAINERS = (nn.ModuleList, nn.ModuleDict, head.Bins)  # which nothing calls


def children(model):
    return {name: child for name, child in model.named_modules() if name and type(child) not in CONTAINERS}


def subclass(child):
    kind = type(child)
    child.__class__ = type("Bent", (kind,), {"forward": lambda self, *args: kind.forward(self, *args).tanh()})


def patch(child):
    child.forward = lambda *args: type(child).forward(child, *args).tanh()


def setting(**values):
    def edit(child):
        for name, value in values.items():
            setattr(child, name, value(child) if callable(value) else value)

    return edit


# For each kind of child: changes to it in place, and functions that give its replacement.
EDITS = {
    nn.Module: {
        "hook": lambda child: child.register_forward_hook(lambda module, args, output: output.tanh()),
        "subclass": subclass,
        "patch": patch,
    },
    ConvBnAct | RepConv | SelfAttention: {"wrapped": lambda child: nn.Sequential(child, nn.Tanh())},
    ConvBnAct: {"activation": setting(activation="gelu")},
    nn.Conv2d: {
        "bias": setting(bias=lambda conv: nn.Parameter(torch.randn(conv.out_channels)) if conv.bias is None else None),
        "replicate": setting(padding_mode="replicate"),
        "same": setting(padding=lambda conv: "same" if conv.stride == (1, 1) else list(conv.padding)),
        "dilated": setting(dilation=2, padding=lambda conv: conv.kernel_size[0] - 1, stride=lambda c: c.stride[:1]),
        "larger": lambda conv: nn.Conv2d(conv.in_channels, conv.out_channels, 5, conv.stride, 2, bias=False),
        "pruned": lambda conv: prune.l1_unstructured(conv, "weight", 0.5),
    },
    nn.BatchNorm2d: {
        "no-affine": setting(weight=None, bias=None),
        "no-statistics": setting(running_mean=None, running_var=None),
        "other-mode": setting(training=lambda norm: not norm.training, eps=0.5),
        "group-norm": lambda norm: nn.GroupNorm(1, norm.num_features),
    },
}


def edited(original, places):
    """A label and a copy for each edit of each child."""
    pickled = pickle.dumps(original)
    for place, kind in itertools.product(places, EDITS):
        for label, edit in EDITS[kind].items() if isinstance(original.get_submodule(place), kind) else ():
            model = pickle.loads(pickled)
            if isinstance(replacement := edit(model.get_submodule(place)), nn.Module):
                model.set_submodule(place, replacement)
            yield f"{place}: {label}", model


def calling_everything(model):
    """The oracle: a hook that does nothing takes a module out of every fused path."""
    for child in children(model).values():
        child.register_forward_hook(lambda *_: None)
    return model


def example(name):
    return feature_map(2, {"stem": 3, "psa": 128}.get(name, 16), 6, 4)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_changed_child_counts(name, training):
    x = example(name)
    original = as_if_trained(BLOCKS[name](), x).train(training)

    def outcome(model):
        with torch.set_grad_enabled(training):
            return result_and_gradients(model, x)[:2] if training else [model(x)]

    # What lies within a unit is tested with that unit, unless a kernel reads it from outside.
    inner = [
        f"{p}." for p, c in children(original).items() if isinstance(c, ConvBnAct | RepConv) and name not in FUSERS
    ]
    places = [place for place in children(original) if not place.startswith(tuple(inner))]
    if name in ("lwga-pooled", "lwga-full"):
        places = [place for place in places if place.startswith("context")]
    for label, model in edited(original, places):
        try:
            assert_all_close(outcome(model), outcome(calling_everything(model)), 1e-3)
        except Exception as error:
            raise AssertionError(label) from error


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.parametrize("name", BLOCKS)
def test_each_hook_alone_fires_once(name, kind):
    x, calls = example(name), []
    model = as_if_trained(BLOCKS[name](), x)
    for place, child in children(model).items():
        with getattr(child, f"register_{kind}")(lambda *_, place=place: calls.append(place)):
            with torch.set_grad_enabled("backward" in kind):
                output = model(x)
            if "backward" in kind:
                output.sum().backward()
    assert calls == list(children(model))


@pytest.mark.parametrize("training", [False, True])
def test_a_detector_calls_every_module_that_is_hooked(training):
    model = steelblocks.create_model("efas-yolo-n", 2, dlka=True, lwga=True, repconv=True).train(training)
    calls = []
    for place, child in children(model).items():
        child.register_forward_hook(lambda *_, place=place: calls.append(place))
    with torch.no_grad():
        model(torch.rand(2, 3, 64, 64))
    assert sorted(calls) == sorted(children(model))


def test_a_branch_is_hooked_without_the_skip_round_it():
    block, x = steelblocks.SDEP(16).eval(), example("sdep")
    expected = x + block.depthwise(2 * x)
    block.depthwise.register_forward_pre_hook(lambda module, args: 2 * args[0])
    assert_all_close([block(x)], [expected])


def test_a_changed_repconv_merges_to_the_same_function_or_not_at_all():
    x = example("repconv")
    original = as_if_trained(BLOCKS["repconv"](), x)
    for label, model in edited(original, children(original)):
        expected = model.eval()(x)
        merge_repconvs(model)
        torch.testing.assert_close(model(x), expected, msg=label)


def test_dlka_takes_one_gate_for_all_channels():
    block, x = steelblocks.DLKA(16, (3, 3)), example("dlka")
    block.mix = nn.Conv2d(16, 1, 1)
    context = block.far(block.near(nn.functional.gelu(block.project_in(x))))
    assert_all_close([block(x)], [x + context * block.mix(context).sigmoid()])
