from torch import Tensor

from steelblocks.cpu import native


def track(statistics: Tensor, mean: Tensor, variance: Tensor, batches: Tensor, momentum: float, unbias: float) -> None:
    native.track(statistics=statistics, mean=mean, variance=variance, batches=batches, momentum=momentum, unbias=unbias)
