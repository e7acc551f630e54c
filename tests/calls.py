from torch.utils._python_dispatch import TorchDispatchMode


class Calls(TorchDispatchMode):
    """Records the calls of our operators whose names start with one of `prefixes`."""

    def __init__(self, prefixes=("",)):
        super().__init__()
        self.ours, self.prefixes = [], tuple(f"steelblocks::{prefix}" for prefix in prefixes)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name().startswith(self.prefixes):
            self.ours.append((operator, args, kwargs or {}))
        return operator(*args, **kwargs or {})

    def names(self):
        return [operator.name().removeprefix("steelblocks::") for operator, _, _ in self.ours]


def record_algorithms(monkeypatch):
    """The algorithm whose result each pass of a convolution kept. One that is redone is right, however wrong it was."""
    from steelblocks.cpu import native

    names, kept = ("direct", "narrow", "winograd", "depthwise"), []  # in the order of csrc/cpu/stencil.h
    for name in ("conv_forward", "conv_input_grad", "conv_weight_grad"):
        kernel = getattr(native, name)
        monkeypatch.setattr(native, name, lambda run=kernel, **named: kept.append(names[run(**named)]))
    return kept
