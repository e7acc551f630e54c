"""The parts of benchmarks/ that would give a wrong figure without failing."""

import pytest
import torch

from benchmarks import ablations
from benchmarks.commands import Prediction
from benchmarks.detectors import checked_inference, deployed
from steelblocks import create_model
from steelblocks.bench.workload import WrongResultError


@pytest.mark.parametrize(("name", "expected"), [("yolo11n-llr", 7.75), ("efas-yolo-n", 5.565)])
def test_gflops(name, expected):
    assert ablations.gflops(create_model(name, 6).eval()) == pytest.approx(expected, abs=0.005)


def test_a_detector_with_a_wrong_output_is_refused():
    def spoiled(model, images):
        return lambda: [deployed(model, images)()[0] * 1.5]

    with pytest.raises(WrongResultError, match="yolo11n's output"):
        checked_inference(create_model("yolo11n", 6).eval(), spoiled, (1, 3, 32, 32))


def test_a_command_s_detections_are_held_to_the_reference(tmp_path):
    prediction = Prediction(tmp_path, 2, 64)
    best = [points[points[:, 4].topk(3).indices] for points in prediction.points]
    assert prediction.error(best) == 0
    assert prediction.error([rows + torch.tensor([0.01, 0, 0, 0, 0]) for rows in best]) > 1e-3
    assert prediction.error([rows * torch.tensor([1, 1, 1, 1, 0.99]) for rows in best]) > 1e-3
