"""What a figure was measured on."""

import platform
from importlib import metadata

import torch

import steelblocks


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}"
    threads = torch.get_num_threads()
    return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {threads} thread{'s' * (threads != 1)}"


def versions(*packages: str) -> dict[str, str]:
    """Those of steelblocks, Python, torch and the named packages."""
    found = {"steelblocks": steelblocks.__version__, "python": platform.python_version(), "torch": torch.__version__}
    for package in packages:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found
