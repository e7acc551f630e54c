"""The processes that stand in for a GPU. Triton chooses between interpreting and compiling when it is imported."""

import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import torch

_SETTINGS = {"interpreter": {"TRITON_INTERPRET": "1"}, "compiler": {"TRITON_INTERPRET": "0"}}


def _start(kind):
    torch.set_num_threads(1)
    importlib.import_module(f"tests.kernels.{kind}").install()


@functools.cache
def _pool(kind):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (kind,))


def call_in(kind, function, *args):
    """Calls a module-level function in the "interpreter" or the "compiler" process, which lasts for the whole run."""
    with mock.patch.dict(os.environ, _SETTINGS[kind], CUDA_VISIBLE_DEVICES=""):
        future = _pool(kind).submit(function, *args)
    try:
        return future.result()
    except BrokenProcessPool:
        _pool.cache_clear()
        raise
