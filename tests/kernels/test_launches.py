"""How many kernels a training step launches, and compiles. Nothing is compiled to find out."""

import pytest
import torch

from steelblocks import LWGA, ConvBnAct, RepConv, SobelStem, create_model
from tests.gpusim import dry_run
from tests.gpusim.costs import call_counted
from tests.kernels.cases import Case, launch_only
from tests.maps import feature_map


@pytest.mark.parametrize(
    ("make", "channels", "most"),
    [
        pytest.param(lambda: ConvBnAct(64, 64), 64, 6, id="ConvBnAct"),
        pytest.param(lambda: RepConv(64, 64), 64, 10, id="RepConv"),
        pytest.param(lambda: LWGA(64, "conv"), 64, 45, id="LWGA"),
        pytest.param(lambda: SobelStem(3, 16), 3, 25, id="SobelStem"),
    ],
)
def test_launches_of_a_training_step(make, channels, most):
    """Ours and torch's together."""
    with dry_run() as launches:
        call_counted(launches, make(), [(2, channels, 16, 16)], train=True)
    names = [launch if isinstance(launch, str) else launch.kernel.__name__ for launch in launches]
    assert len(names) <= most, " ".join(names)
    assert not all(isinstance(launch, str) for launch in launches)


@pytest.mark.parametrize("name", ["yolo11n", "yolo11n-llr", "efas-yolo-n"])
def test_a_short_last_batch_compiles_nothing_new(name):
    with torch.device("meta"):
        model = create_model(name, 6).to(memory_format=torch.channels_last)

    def specialisations(batch):
        with dry_run() as launches:
            launch_only(Case(name, lambda: (model, feature_map(batch, 3, 640, 640, grad=False)), torch.float16))
        return set(launches)

    compiled = specialisations(32)
    assert compiled
    for batch in (1, 13):
        assert not sorted(new.kernel.__name__ for new in specialisations(batch) - compiled), f"in a batch of {batch}"
