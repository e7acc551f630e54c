"""With TRITON_INTERPRET=1 the triton back end takes CPU tensors. Triton reads that when it is imported."""

import os
import subprocess
import sys

import numpy as np
import pytest
import triton

SCRIPT = """
import torch
from steelblocks import DLKA, LWGA, RepConv, SobelStem, backends, use_backend

torch.manual_seed(0)
torch.backends.cudnn.allow_tf32 = False
model = torch.nn.Sequential(SobelStem(3, 16), RepConv(16, 16), LWGA(16, "conv"), DLKA(16, (1, 1), zero_offsets=False))
x = torch.randn(2, 3, 9, 12, requires_grad=True)
results = []
for backend in ("reference", "triton"):
    with use_backend(backend), backends.recording() as served:
        y = model(x)
        results.append([y, *torch.autograd.grad(y, x, y.cos())])
served.pop("conv", None)  # whose kernels are for inference
assert served.keys() >= {"sobel_stem", "norm_act", "pixel_mlp", "strip_gate", "selective_kernel", "deform_conv"}, served
assert all(names == {"triton"} for names in served.values()), served
torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
"""


@pytest.mark.skipif(
    triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="this interpreter makes a loop's bound an integer in a way that this NumPy refuses",
)
def test_blocks_train_in_the_interpreter():
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
