"""A parameter whose every change is counted, so that what was computed from it can be dropped in time."""

from torch import Tensor, nn


class CountedParameter(nn.Parameter):
    """Its `data` shares its version counter. An ordinary parameter's has one of its own, so a write to it is unseen."""

    data = property(Tensor.detach, Tensor.data.__set__)  # type: ignore[attr-defined]


PLAIN_TYPES = frozenset({Tensor, nn.Parameter, CountedParameter})


def count_changes(module: nn.Module) -> None:
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter:
            parameter.__class__ = CountedParameter
