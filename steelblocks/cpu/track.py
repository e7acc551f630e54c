from torch import Tensor

from steelblocks.cpu import native


def update(statistics: Tensor, mean: Tensor, variance: Tensor, batches: Tensor, momentum: float, unbias: float) -> None:
    native.track_statistics(statistics, mean, variance, batches, momentum, unbias)
