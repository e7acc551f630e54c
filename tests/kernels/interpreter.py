"""Makes Triton's interpreter report what it would otherwise hide: stray addresses, and races between programs."""

import numpy as np
import torch
from triton.runtime import interpreter


def _tensors(value):
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) and value.numel() else []


class Accesses:
    """The addresses that each program of one launch reads, writes and updates atomically."""

    def __init__(self, name, arguments):
        self.name, self.log = name, {"read": [], "write": [], "atomic": []}
        spans = [
            (t.data_ptr(), t.element_size() * sum((n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True)))
            for t in _tensors(arguments)
        ]
        spans = np.array(sorted(spans), dtype=np.int64)
        self.firsts, self.lasts = spans[:, 0], np.maximum.accumulate(spans.sum(1))

    def note(self, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        span = np.searchsorted(self.firsts, addresses, "right") - 1
        assert ((span >= 0) & (addresses <= self.lasts[span])).all(), f"{self.name}: a {kind} outside its tensors"
        x, y, z = interpreter.interpreter_builder.grid_idx
        self.log[kind].append(np.stack([addresses, np.full_like(addresses, x + (y << 31) + (z << 47))]))

    def check_races(self):
        """An address that one program writes plainly is its own, and nobody reads what is being updated."""
        read, write, atomic = (np.hstack([np.empty((2, 0), np.int64), *entries]) for entries in self.log.values())
        assert not np.isin(read[0], atomic[0]).any(), f"{self.name}: reads what it updates atomically"
        if write.size:
            addresses, owners = write[:, write[0].argsort()]
            touched, programs = np.hstack([read, write, atomic])
            nearest = np.searchsorted(addresses, touched).clip(max=len(addresses) - 1)
            shared = (addresses[nearest] == touched) & (owners[nearest] != programs)
            assert not shared.any(), f"{self.name}: one program touches what another writes"


def install():
    np.seterr(all="ignore")  # masked lanes and infinite inputs overflow, as they do on a GPU
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    launch, patch_language = executor.__call__, interpreter._patch_lang
    running, patched, patch_as_shipped = [], {}, interpreter._patch_lang_tensor

    def checked_launch(self, *args, **kwargs):
        running[:] = [Accesses(self.fn.__name__, (*args, *kwargs.values()))]
        patched.clear()
        launch(self, *args, **kwargs)
        running[0].check_races()

    def patch_once(function):
        """The interpreter spends milliseconds patching the language again at every call of a device function."""
        package = function.__module__.startswith("triton.") and function.__module__
        if package not in patched:
            patched[package] = patch_language(function)
        return patched[package]

    def patch_tensor(tensor, scope):
        """Triton 3.6 makes a loop's bound an integer in a way that NumPy 2.4 refuses."""
        patch_as_shipped(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def watch(method, kind, pointers, mask):
        original = getattr(builder, method)

        def watched(self, *args, **kwargs):
            running[0].note(kind, args[pointers], args[mask])
            return original(self, *args, **kwargs)

        setattr(builder, method, watched)

    executor.__call__, interpreter._patch_lang = checked_launch, patch_once
    interpreter._patch_lang_tensor = patch_tensor
    watch("create_masked_load", "read", 0, 1)
    watch("create_masked_store", "write", 0, 2)
    watch("create_atomic_rmw", "atomic", 1, 3)
