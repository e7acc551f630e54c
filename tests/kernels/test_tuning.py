"""The choice between our convolutions and cuDNN's, by a clock that the tests set."""

from unittest import mock

import pytest
import torch

from steelblocks import ConvBnAct, deploy, use_backend
from steelblocks.ops import tuning
from tests.kernels.cases import Case, emulate_strictly, launch_only, launches_of
from tests.kernels.test_inference import convolution, joined

LAYERS = {
    "_dense_conv": convolution((2, 24, 5, 7), 40, skip=True),
    "_depthwise_conv": convolution((2, 72, 5, 4), 72, groups=72, skip=True),
    "joined": joined(2, (6, 12), [(16, 2), (8, 1), (24, 3), (40, 1)], 24),
}


@pytest.fixture(autouse=True)
def _nothing_timed_yet(monkeypatch):
    monkeypatch.setattr(tuning, "_ours_won", {})


def clock_for(monkeypatch, launches, is_ours_faster):
    def seconds(way):
        way()
        return 1 if (launches[-1].binary.name != "_epilogue") == is_ours_faster else 2

    monkeypatch.setattr(tuning, "device_seconds", clock := mock.Mock(side_effect=seconds))
    return clock


@pytest.mark.parametrize("is_ours_faster", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_the_faster_way_is_kept_and_gives_the_right_result(monkeypatch, name, is_ours_faster):
    function, *args = LAYERS[name]()
    with use_backend("reference"):
        expected = function(*args)
    with emulate_strictly() as launches:
        clock = clock_for(monkeypatch, launches, is_ours_faster)
        with tuning.tuning():
            results, timings = [function(*args)], clock.call_count
            launches.clear()
            results.append(function(*args))
        results.append(function(*args))
    assert clock.call_count == timings > 0
    ours = name.replace("joined", "_dense_conv")
    assert [launch.binary.name for launch in launches] == [ours if is_ours_faster else "_epilogue"] * 2
    torch.testing.assert_close(results, [expected] * 3, atol=5e-3, rtol=5e-3)


def choice(size=4, is_cuda=False):
    input = mock.Mock(device="device", dtype=torch.float16, is_cuda=is_cuda, numel=lambda: size)
    return tuning.run_faster("layer", input, lambda: "ours", lambda: "theirs", prefer_ours=True)


@pytest.fixture
def clock(monkeypatch):
    """Says that cuDNN is the faster."""
    monkeypatch.setattr(tuning, "device_seconds", clock := mock.Mock(side_effect=lambda way: way() == "ours"))
    return clock


def test_only_a_deployed_model_s_first_calls_are_timed_and_never_in_a_capture(clock):
    assert choice() == "ours"
    with tuning.tuning(), mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
        assert choice(is_cuda=True) == "ours"
    assert not clock.called
    with tuning.tuning():
        assert choice(4) == "theirs"
    assert [choice(size) for size in (3, 7, 8)] == ["ours", "theirs", "ours"]


@pytest.mark.parametrize(
    "repeatable",
    [
        lambda: mock.patch("torch.are_deterministic_algorithms_enabled", return_value=True),
        lambda: torch.backends.cudnn.flags(deterministic=True),
    ],
)
def test_repeatable_results_depend_on_no_timing(clock, repeatable):
    with tuning.tuning():
        assert choice(4) == "theirs"
        clock.reset_mock()
        with repeatable():
            assert choice(4) == choice(64) == "ours"
    assert not clock.called


@pytest.mark.parametrize(("channels", "kernel"), [(64, "_dense_conv"), (512, "_epilogue")])
def test_without_a_timing_cudnn_keeps_the_heavy_layers(channels, kernel):
    case = Case("", convolution((1, channels, 80, 80), channels), backward=False)
    assert [launch.binary.name for launch in launches_of(lambda: launch_only(case))] == [kernel]


@pytest.mark.gpu
def test_the_clock_leaves_out_the_host():
    def slow_host():
        sum(range(5000))
        return small.add(1)

    small, large = torch.ones(8, device="cuda"), torch.ones(2**26, device="cuda")
    ways = [slow_host, lambda: large.add(1)]
    assert tuning._is_faster(*ways)
    assert not tuning._is_faster(*reversed(ways))


@pytest.mark.gpu
def test_deploy_times_each_layer_once():
    block = ConvBnAct(32, 32, 3).cuda().eval()
    x = torch.randn(2, 32, 40, 40, device="cuda").contiguous(memory_format=torch.channels_last)
    deployed = deploy(block)
    with torch.no_grad():
        first, *later = [deployed(x) for _ in range(4)]
        torch.testing.assert_close(first, block(x), atol=1e-2, rtol=1e-2)
    assert len(tuning._ours_won) == 1
    assert all(torch.equal(first, result) for result in later)
