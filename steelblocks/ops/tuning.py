"""Whether our kernel or cuDNN's runs a layer, by timing both on the user's own GPU."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from steelblocks._torch import sleep_on_device

Way = Callable[[], Tensor]

CALLS, ROUNDS = 4, 2
SLEEP_CYCLES = 2_000_000  # about a millisecond


class _State(threading.local):
    is_tuning = False


_state = _State()
_ours_won: dict[Hashable, bool] = {}


@contextmanager
def tuning() -> Iterator[None]:
    """Inside, this thread times each kind of layer that the process has not timed yet. That waits for the device."""
    previous, _state.is_tuning = _state.is_tuning, True
    try:
        yield
    finally:
        _state.is_tuning = previous


def device_seconds(way: Way) -> float:
    """The time of a warm call without the host's share, which a CUDA graph does not pay.

    The device sleeps while the host queues the calls, and then runs them back to back.
    """
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for cycles in (SLEEP_CYCLES, 8 * SLEEP_CYCLES):
        sleep_on_device(cycles)
        start.record()
        for _ in range(CALLS):
            way()
        end.record()
        was_host_ahead = not start.query()
        end.synchronize()
        if was_host_ahead:
            break
    return start.elapsed_time(end) / (1e3 * CALLS)


def _is_faster(ours: Way, theirs: Way) -> bool:
    ours(), theirs()  # to compile the one, and plan the other
    best = [math.inf, math.inf]
    for _ in range(ROUNDS):
        best = [min(seconds, device_seconds(way)) for seconds, way in zip(best, (ours, theirs), strict=True)]
    return best[0] <= best[1]


def run_faster(layer: Hashable, input: Tensor, ours: Way, theirs: Way, prefer_ours: bool) -> Tensor:
    """The result of whichever way was timed as the faster. Neither may change its operands.

    One timing serves a kind of layer on inputs within a factor of two in size, for the rest of the process. Without
    one, `prefer_ours` decides. So it does whenever torch is asked for repeatable results, since timings differ from
    run to run, and the two ways round differently.
    """
    if not (torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic):
        key = layer, input.device, input.dtype, input.numel().bit_length()
        if key in _ours_won:
            prefer_ours = _ours_won[key]
        elif _state.is_tuning and not (input.is_cuda and torch.cuda.is_current_stream_capturing()):
            prefer_ours = _ours_won.setdefault(key, _is_faster(ours, theirs))
    return ours() if prefer_ours else theirs()
