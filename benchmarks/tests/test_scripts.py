"""The parts of benchmarks/ that would give a wrong figure without failing."""

import copy
import json
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import ablations, chart, paired_runs, shipped, tables
from benchmarks.commands import Prediction
from benchmarks.detectors import check_backward, checked_inference, deployed, detector
from benchmarks.report import OURS, Report
from benchmarks.targets import block_cases
from steelblocks import backends, create_model
from steelblocks.bench.check import WrongResultError


@pytest.mark.parametrize(("name", "expected"), [("yolo11n-llr", 7.75), ("efas-yolo-n", 5.565)])
def test_gflops(name, expected):
    assert ablations.gflops(create_model(name, 6).eval()) == pytest.approx(expected, abs=0.005)


def test_a_detector_with_a_wrong_output_is_refused():
    def spoiled(model, images):
        return lambda: [deployed(model, images)()[0] * 1.5]

    with pytest.raises(WrongResultError, match=r"yolo11n: .* the box centres"):
        checked_inference(create_model("yolo11n", 6).eval(), spoiled, (1, 3, 32, 32))


def test_a_fault_in_one_layer_s_half_precision_gradients_is_refused():
    """At this size one jump may move a gradient by 14%; at the benchmark's, by 0.9%."""
    model, images = copy.deepcopy(detector("yolo11n")), torch.rand(2, 3, 160, 160)
    assert check_backward(model, images, half=True) < 0.05

    def spoil(layer, inputs, output):
        if backends.choice.name != "reference":
            output.register_hook(lambda grad: grad * 1.3)

    model.model[-2].register_forward_hook(spoil)
    with pytest.raises(WrongResultError, match="gradient"):
        check_backward(model, images, half=True)


def test_a_command_s_detections_are_held_to_the_reference(tmp_path):
    prediction = Prediction(tmp_path, 2, 64)
    best = [points[points[:, 4].topk(3).indices] for points in prediction.points]
    assert prediction.error(best) == 0
    assert prediction.error([rows + torch.tensor([0.01, 0, 0, 0, 0]) for rows in best]) > 1e-3
    assert prediction.error([rows * torch.tensor([1, 1, 1, 1, 0.99]) for rows in best]) > 1e-3


def test_the_chart_shows_the_latest_speed_ups_of_a_report(tmp_path, monkeypatch):
    cpu, paths = torch.device("cpu"), [tmp_path / name for name in ("old.json", "new.json", "chart.svg")]
    case = next(case for case in block_cases(cpu) if case.name == "deform_dw5-inference")
    for path, seconds in zip(paths, (1, 2), strict=False):
        report = Report(cpu)
        for contender, time in ((OURS, seconds), ("plain", 50), ("onnxruntime", 3)):
            report.add(case, contender, [time], 0.0, 0)
        report.write(path)
    monkeypatch.setattr("sys.argv", ["chart", *map(str, paths[:2]), "--out", str(paths[2])])
    chart.main()
    texts = [text.text for text in ElementTree.parse(paths[2]).iterfind(".//{*}text")]
    assert "1.50× ONNX Runtime" in texts
    assert texts.count("not timed") == 25


def test_the_manual_shows_the_committed_results(pytestconfig, capsys):
    results, page = (pytestconfig.rootpath / x for x in ("benchmarks/results/amd-epyc-zen5.json", "docs/benchmarks.md"))
    tables.print_tables(json.loads(results.read_text())["cases"])
    figures = [line.split("|", 2)[2] for line in capsys.readouterr().out.splitlines() if "**" in line]
    assert len(figures) > 50
    assert [row for row in figures if row not in page.read_text(encoding="utf-8")] == []


@pytest.mark.parametrize(
    ("results", "print_figures", "page"),
    [
        ("shipped.json", shipped.print_tables, "steelblocks/weights/README.md"),
        ("paired.json", paired_runs.print_table, "docs/benchmarks.md"),
    ],
)
def test_the_accuracy_tables_show_the_committed_results(pytestconfig, capsys, results, print_figures, page):
    root = pytestconfig.rootpath
    print_figures(json.loads((root / "benchmarks/results/accuracy" / results).read_text(encoding="utf-8")))
    rows = [line for line in capsys.readouterr().out.splitlines() if "0." in line]
    assert rows
    assert [row for row in rows if row not in (root / page).read_text(encoding="utf-8")] == []
