"""Where a step's time goes."""

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

CALLS = 3
NAME_LENGTH = 80  # a C++ template's name can take thousands


def kernel_times(step, device):
    """Each kernel's launches in one warm step, and their total time, longest first. On a CPU, torch's operators."""
    on_gpu = device.type == "cuda"
    for _ in range(CALLS):
        step()
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        for _ in range(CALLS):
            step()
    kernels = {}
    for event in profiler.key_averages():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            totals = kernels.setdefault(event.key[:NAME_LENGTH], {"launches": 0, "microseconds": 0})
            totals["launches"] += event.count / CALLS
            totals["microseconds"] += (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / CALLS
    return dict(sorted(kernels.items(), key=lambda item: -item[1]["microseconds"]))
