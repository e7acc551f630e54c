"""An emulated NVIDIA GPU, which runs Triton's compiled kernels on CPU tensors. See docs/triton.md."""

from tests.gpusim.device import DEFAULT_TARGET, H100_PROCESSORS, dry_run, emulate
from tests.gpusim.faults import Fault, UnknownInstruction

__all__ = ["DEFAULT_TARGET", "H100_PROCESSORS", "Fault", "UnknownInstruction", "dry_run", "emulate"]
