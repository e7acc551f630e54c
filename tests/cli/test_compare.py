import json
import shutil

import numpy as np
import pytest
from scipy import stats

from tests.cli.commands import command
from tests.harness.sets import put


def test_compare_pairs_runs_by_seed(tmp_path, finished, capsys, fails):
    def run(name, seed, score, split=None, **switches):
        record = json.loads((finished / "run.json").read_text())
        record["recipe"]["seed"], record["split"] = seed, split or record["split"]
        record["model"] |= switches
        scores = {"map50": score, "map50_95": 0.3}
        put(tmp_path / name / "run.json", json.dumps(record))
        put(
            tmp_path / name / "metrics.json",
            json.dumps({"last": scores, "best": scores}),
        )
        return tmp_path / name

    before, after = [0.60, 0.64, 0.65], [0.62, 0.69, 0.66]
    runs = [run(f"a{seed}", seed, before[seed]) for seed in (0, 1, 2)]
    runs += [run(f"b{seed}", seed, after[seed], dlka=True) for seed in (2, 0, 1)]
    assert command("compare", *runs, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert [model["model"] for model in report["models"]] == ["yolo11n", "yolo11n dlka=True"]
    assert report["models"][0]["map50"] == pytest.approx({"mean": 0.63, "std": np.std(before, ddof=1)})
    peer = stats.ttest_rel(after, before)
    assert report["tests"][0]["map50"] == pytest.approx({"difference": 0.08 / 3, "t": peer.statistic, "p": peer.pvalue})
    assert report["tests"][0]["map50_95"] == {"difference": 0, "t": None, "p": None}
    assert command("compare", *runs) == 0
    assert "0.630 ± 0.026" in capsys.readouterr().out
    fails("different data or splits", "compare", runs[0], run("c", 5, 0.9, split="another"))
    fails("repeats seed 0", "compare", runs[0], shutil.copytree(runs[0], tmp_path / "copy"))
