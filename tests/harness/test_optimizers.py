import copy

import pytest
import torch
from torch import nn

from steelblocks.harness.training.optimizers import make_optimizer
from steelblocks.harness.training.recipe import Recipe


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_muon_equals_torchs_on_dense_filters_and_adamw_on_the_rest(memory_format):
    dense = [torch.randn(shape) for shape in ((8, 6, 3, 3), (8, 6, 3, 3), (24, 8, 1, 1))]
    rest = [torch.randn(8, 1, 3, 3), torch.randn(8, 3, 3, 3), torch.randn(8)]
    ours = [nn.Parameter(x.clone(memory_format=memory_format) if x.dim() == 4 else x.clone()) for x in dense + rest]
    theirs = [nn.Parameter(x) for x in copy.deepcopy([x.flatten(1) for x in dense] + rest)]
    optimizer = make_optimizer(ours, Recipe(optimizer="muon", weight_decay=0.1))
    for group in optimizer.param_groups:
        group["lr"] = 0.01
    muon = torch.optim.Muon(theirs[:3], 0.01, 0.1, 0.937, adjust_lr_fn="match_rms_adamw")
    groups = [{"params": theirs[3:5]}, {"params": theirs[5:], "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, 0.01, (0.937, 0.999), weight_decay=0.1)
    for _ in range(4):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.reshape(other.shape).contiguous()
        for each in (optimizer, muon, adamw):
            each.step()
    for start, mine, other in zip(dense, ours, theirs, strict=False):  # torch's is in bf16
        assert (mine.flatten(1) - other).norm() < 0.03 * (start.flatten(1) - other).norm()
    torch.testing.assert_close(ours[3:], theirs[3:])
