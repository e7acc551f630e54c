import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from steelblocks.harness.detect import Detections
from steelblocks.harness.predictor import Prediction
from steelblocks.harness.report.draw import save_picture
from steelblocks.harness.report.results import write_csv
from tests.harness.sets import put


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    marked = ["=1+1", "+x", "-x", "@x", " =x", "007", "1e5", "3-4", "MAR1", "10%", "True", "#N/A", "'x"]
    plain = ["pit", "1_chongkong", "rolled-in_scale", "mark", "3 pits", 'a;=b,"c"', "9" * 5000 + "x"]
    count = len(marked + plain)
    found = Detections(np.zeros((count, 4)), np.ones(count), np.arange(count))
    write_csv(tmp_path / "a.csv", [Prediction(Path("=a.png"), found)], marked + plain)
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [row["class"] for row in rows] == [f"'{name}" for name in marked] + plain
    assert rows[0]["image"] == "'=a.png"


@pytest.mark.parametrize("gap", [14, 250], ids=["crowded", "apart"])
def test_no_caption_or_outline_hides_a_small_defect(tmp_path, gap):
    starts = [(x * (24 + gap), y * (24 + gap)) for x in range(12) for y in range(4)]
    boxes = np.hstack([starts, np.add(starts, 24)])
    found = Detections(boxes.astype(float), np.full(48, 0.5), np.zeros(48, int))
    source = put(tmp_path / "a.png", np.full((1024, 4096), 80, np.uint8))
    save_picture(tmp_path / "b.jpg", source, 255, found, ["rolled-in_scale"])
    coloured = np.ptp(np.array(Image.open(tmp_path / "b.jpg")), axis=2) > 40
    assert max(coloured[y1 + 3 : y2, x1 + 3 : x2].mean() for x1, y1, x2, y2 in boxes) == 0
    assert coloured.sum() > 20_000
    assert coloured[1024:].any() == (gap == 14)  # the key, for boxes that had no room for a name
