"""Where the extension cannot load, every way in runs on the reference, and one message names the cause."""

import subprocess
import sys

import pytest

from tests.harness.sets import write_set

CAUSES = {
    "Windows": "cpu_loader = patch.object(sys, 'platform', 'win32')",
    "was not built": "cpu_loader = patch.dict(sys.modules, {f'steelblocks._cpu_{x}': None for x in ISAS})",
    "thread pool": "cpu_loader = patch.object(steelblocks._torch, 'EXTENSION_FILE', 'libm.so.6')",
}
PROGRAM = """
import sys, warnings
from unittest.mock import patch
import torch, steelblocks
from examples.draw_scratch import draw_scratch

ISAS = "baseline", "avx2", "avx512"
{cause}
with cpu_loader:
    assert steelblocks.backends.missing_reason("cpu")
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always", steelblocks.backends.FallbackWarning)
    model, x = steelblocks.create_model("yolo11n-llr", 2, stem=True), torch.rand(2, 3, 64, 64)
    sum(level.mean() for level in model(x)).backward()
    if sys.argv[1:]:
        fast = steelblocks.deploy(model)
        for _ in range(3):
            torch.testing.assert_close(fast(x), model.eval()(x).detach(), atol=1e-3, rtol=1e-3)
        draw_scratch().save(picture := sys.argv[1] + "/a.png")
        predictor = steelblocks.Predictor(device="cpu")
        assert predictor.classes[predictor(picture).labels[0]] == "scratches"
        steelblocks.train("yolo11n", sys.argv[2], sys.argv[1] + "/run", epochs=1, image_size=64, device="cpu")
print(*(x.message for x in said if x.category is steelblocks.backends.FallbackWarning), sep="\\n")
"""


@pytest.mark.parametrize("cause", CAUSES)
def test_one_true_message(cause, tmp_path, pytestconfig):
    everything = [tmp_path, write_set(tmp_path / "data")] if cause == "Windows" else []
    program = [sys.executable, "-c", PROGRAM.format(cause=CAUSES[cause]), *everything]
    done = subprocess.run(program, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, text=True, check=True)
    (message,) = done.stdout.splitlines()
    assert cause in message
