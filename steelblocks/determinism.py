"""What a GPU back end does about `torch.use_deterministic_algorithms`."""

import warnings

import torch


def must_be_repeatable(what: str) -> bool:
    """Whether to leave a fast path that adds in no fixed order. With `warn_only=True` it is kept, with a warning."""
    if not torch.are_deterministic_algorithms_enabled():
        return False
    if torch.is_deterministic_algorithms_warn_only_enabled():
        warnings.warn(f"{what} is not deterministic on a GPU unless warn_only=False", stacklevel=2)
        return False
    return True
