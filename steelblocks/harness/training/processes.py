"""Where a run computes: the device, and the other processes that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor
from torch.backends import cudnn


def choose_device(name: str | None) -> torch.device:
    """ "cpu", "cuda" or "cuda:N". By default this process's GPU, if there are any."""
    kind, _, number = (name or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if (kind, number) == ("cpu", ""):
        return torch.device("cpu")
    number = number or os.environ.get("LOCAL_RANK", "0")
    if kind != "cuda" or not number.isdecimal():
        raise ValueError(f"unknown device {name!r}; expected cpu, cuda or cuda:N")
    if int(number) >= torch.cuda.device_count():
        raise ValueError(f"there is no device cuda:{number}; torch finds {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(int(number))
    return torch.device("cuda", int(number))


@dataclass(frozen=True)
class Processes:
    """Rank 0 validates and writes the files."""

    device: torch.device
    rank: int = 0
    count: int = 1

    def seed(self, *numbers: int) -> None:
        """Seeds torch for the CPU and this device, and differently in each process."""
        seed = int(np.random.default_rng([*numbers, self.rank]).integers(2**32))
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def add_up(self, value: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(value)
        return value

    def from_first(self, value: Any) -> Any:
        """Rank 0's value."""
        holder = [value]
        if self.count > 1:
            distributed.broadcast_object_list(holder)
        return holder[0]


@contextmanager
def join_processes(device: torch.device) -> Iterator[Processes]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Processes(device)
        return
    if is_ours := not distributed.is_initialized():
        # The others wait while rank 0 validates, which takes a while on a large set.
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    yield Processes(device, distributed.get_rank(), distributed.get_world_size())
    if is_ours:
        distributed.destroy_process_group()


@contextmanager
def set_for_training(name: str | None) -> Iterator[torch.device]:
    """Gives `choose_device`'s, with torch set for a run. Its settings and generators are then put back."""
    current, benchmark = torch.cuda.current_device() if torch.cuda.is_initialized() else 0, cudnn.benchmark
    device = choose_device(name)
    try:
        cudnn.benchmark = True
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
            yield device
    finally:
        cudnn.benchmark = benchmark
        if device.type == "cuda":
            torch.cuda.set_device(current)
