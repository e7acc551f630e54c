"""Prints the time of blocks with their options, beside the code that each replaces. One thread, fp32.

python -m benchmarks.block_options
"""

import copy
import functools
import time

import torch
from timm.layers import EcaModule

from steelblocks import ECA, LWGA, RepConv, create_model, load_original
from tests.plain.originals import RepVggBlock

SECONDS = 3  # for each line


def milliseconds(calls):
    """The least of many runs, taken in turns."""
    best, end = [float("inf")] * len(calls), time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[index] = min(best[index], (time.perf_counter() - start) * 1e3)
    return best


def step(block, x):
    with torch.set_grad_enabled(block.training):
        output = block(x)
    if block.training:
        torch.autograd.grad(output, [x, *block.parameters()], x.detach())


def compare(name, ours, theirs, shape, modes=(True, False)):
    for layout in (torch.channels_last, torch.contiguous_format):
        x = torch.rand(shape).contiguous(memory_format=layout).requires_grad_()
        for training in modes:
            blocks = [copy.deepcopy(block).to(memory_format=layout).train(training) for block in (ours, theirs)]
            own, other = milliseconds([functools.partial(step, block, x) for block in blocks])
            case = f"{'×'.join(map(str, shape))}, {str(layout)[6:]}, {'training' if training else 'inference'}"
            print(f"{name}, {case}: {own:.3f} ms beside {other:.3f}, {other / own:.2f}×", flush=True)


def main():
    torch.set_num_threads(1)
    for shape in ((1, 64, 14, 14), (4, 64, 56, 56)):
        for deployed in (False, True):
            original, block = RepVggBlock(64, 64, deployed=deployed), RepConv(64, 64, activation="relu", eps=1e-5)
            load_original(block, original)
            compare("Deployed RepVGG" if deployed else "RepVGG", block, original, shape, (True, False)[deployed:])
        compare("timm's ECA of size 9", ECA(64, 9), EcaModule(kernel_size=9), shape)
        compare("LWGA with ReLU, beside GELU", LWGA(64, "conv", activation="relu"), LWGA(64, "conv"), shape)
    model = create_model("yolo11n-llr", 6).eval()
    traced, x = torch.fx.symbolic_trace(model), torch.rand(1, 3, 224, 224)
    own, other = milliseconds([functools.partial(step, each, x) for each in (traced, model)])
    print(f"A traced detector: {own:.3f} ms beside {other:.3f}")


if __name__ == "__main__":
    main()
