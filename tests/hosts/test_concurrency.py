"""Threads, forked workers, and DistributedDataParallel."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional
from torch import nn
from torch.utils.data import DataLoader

from tests.hosts.model import assert_same, every_block, images, step


@pytest.fixture
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_threads_share_a_model_from_its_first_call():
    inputs = [images(1, 12 + index, 40 - index) for index in range(16)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(torch.no_grad()(every_block().__call__), inputs))
    assert_same(actual, list(map(every_block(), inputs)))


def test_threads_train_models_of_their_own():
    inputs = [images(2, 12 + index, 20) for index in range(4)]
    expected = [step(every_block(), x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(step, [every_block() for _ in inputs], inputs)), expected)


@pytest.mark.usefixtures("_two_threads")
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@torch.no_grad()
def test_workers_forked_after_the_kernels_have_used_threads():
    model = every_block()
    inputs = [images(2, 64, 64) for _ in range(2)]
    expected = [model(x) for x in inputs]
    loader = DataLoader(inputs, None, collate_fn=model, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert_same(list(loader), expected)


class SharedNorm(nn.BatchNorm2d):
    """SyncBatchNorm's formula on the CPU, where torch has no kernels for it."""

    def forward(self, x):
        def mean(values):
            total = torch.distributed.nn.functional.all_reduce(values.mean((0, 2, 3), keepdim=True))
            return total / dist.get_world_size()

        centred = x - mean(x)
        normalised = centred * (mean(centred.square()) + self.eps).rsqrt()
        return normalised * self.weight[:, None, None] + self.bias[:, None, None]


def replica(rank, folder, device):
    """Two steps on half the batch each give the gradients of one process on all of it."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=2), 2, rank)
    whole, model = every_block().to(device), every_block().to(device)
    if device == "cuda":
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    for module in model.modules():
        if type(module) is nn.BatchNorm2d:
            module.__class__ = SharedNorm
    parallel = nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        x = images(4).to(device)
        assert_same(step(model, x.chunk(2)[rank], parallel)[1], step(whole, x)[1])
    if device == "cpu":  # and with the fused BatchNorms, the mean of the halves' gradients
        model = every_block()
        halves = [step(every_block(), half)[1] for half in x.chunk(2)]
        parallel = nn.parallel.DistributedDataParallel(model)
        actual = step(model, x.chunk(2)[rank], parallel)[1]
        assert_same(actual, {name: (halves[0][name] + halves[1][name]) / 2 for name in actual})
    dist.destroy_process_group()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_distributed_data_parallel_with_shared_statistics(tmp_path, device):
    torch.multiprocessing.spawn(replica, (tmp_path, device), nprocs=2)
