"""The Triton back end, installed as `steelblocks.kernels`: one module for each operation."""

import triton  # noqa: F401  (the back end is missing if this fails)
