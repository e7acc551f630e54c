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
