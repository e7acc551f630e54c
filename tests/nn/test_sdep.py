import pytest
import torch

from steelblocks import SDEP
from tests.maps import LAYOUTS, assert_all_close, feature_map, result_and_gradients, widened
from tests.plain import stem as plain
from tests.weights import as_if_trained


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_equals_plain(layout, training):
    x = feature_map(2, 20, 9, 7, layout=layout)
    block = as_if_trained(SDEP(20), x).train(training)
    oracle = plain.from_block(block).double()
    assert_all_close(result_and_gradients(block, x), result_and_gradients(oracle, *widened(x)))
    assert_all_close(list(block.buffers()), list(oracle.buffers()))
    with torch.no_grad():
        assert_all_close([block(x)], [oracle(x.double())])


def test_parameter_count():
    assert sum(parameter.numel() for parameter in SDEP(64).parameters()) == 704
