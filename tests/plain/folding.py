"""BatchNorm folding for plain modules, as a careful user would do before inference."""

import copy

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def fold_batch_norms(module, *example):
    """A copy of `module` in evaluation mode, with each BatchNorm that reads a convolution's output folded into it.

    The pairs are found by running `example`. Then each part that has a `merge()` method is asked to simplify itself.
    """
    folded = copy.deepcopy(module).eval()
    outputs, pairs, hooks = {}, {}, []

    def note_output(conv, inputs, output):
        outputs[output] = conv

    def note_pair(norm, inputs):
        if inputs[0] in outputs:
            pairs[outputs[inputs[0]]] = norm

    for part in folded.modules():
        if isinstance(part, nn.Conv2d):
            hooks.append(part.register_forward_hook(note_output))
        elif isinstance(part, nn.BatchNorm2d):
            hooks.append(part.register_forward_pre_hook(note_pair))
    with torch.no_grad():
        folded(*example)
    for hook in hooks:
        hook.remove()

    replacements = {conv: fuse_conv_bn_eval(conv, norm) for conv, norm in pairs.items()}
    replacements |= {norm: nn.Identity() for norm in pairs.values()}
    for parent in list(folded.modules()):
        for name, child in list(parent.named_children()):
            setattr(parent, name, replacements.get(child, child))
    for part in list(folded.modules()):
        if hasattr(part, "merge"):
            part.merge()
    return folded.eval()
