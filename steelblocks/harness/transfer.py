"""Starting a detector from another's weights."""

import re
from collections.abc import Sequence

import torch

from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.models import Detector

_CLASS_ROWS = re.compile(r"model\.23\.cv3\.\d\.2\.(weight|bias)")


@torch.no_grad()
def transfer(source: Checkpoint, model: Detector, classes: Sequence[str]) -> float:
    """Copies the tensors that fit, and the outputs of the classes that both name. Gives the share of values copied."""
    old, new, copied = source.model.state_dict(), model.state_dict(), 0
    old_rows = {name: row for row, name in enumerate(source.classes)}
    rows = [row for row, name in enumerate(classes) if name in old_rows]
    for name, tensor in new.items():
        if name not in old:
            continue
        if _CLASS_ROWS.fullmatch(name):
            if tensor.shape[1:] == old[name].shape[1:]:
                tensor[rows] = old[name][[old_rows[classes[row]] for row in rows]]
                copied += tensor[rows].numel()
        elif tensor.shape == old[name].shape:
            copied += tensor.copy_(old[name]).numel()
        elif name == "model.0.conv.weight" and tensor.shape[0] == old[name].shape[0]:
            # Between one input channel and three: a grey picture gives what it gave before.
            copied += tensor.copy_(old[name].sum(1, keepdim=True) / tensor.shape[1]).numel()
    share = copied / sum(tensor.numel() for tensor in new.values())
    if share < 0.25:
        raise ValueError(f"the weights are of a {source.model.config['name']}, and fit only {share:.0%} of this model")
    return share
