import numpy as np
import pytest
from scipy.stats import binomtest

from steelblocks.harness.data import Sample
from steelblocks.harness.detect import Detections
from steelblocks.harness.metrics import SCORES, confusion_matrix, measure

A, B = [0, 0, 10, 10], [20, 20, 40, 30]


def truth(*rows):
    rows = np.array(rows, np.float32).reshape(-1, 5)
    return Sample(None, 100, 100, rows[:, :4], rows[:, 4].astype(int), b"", 255)


def found(*rows):
    rows = np.array(rows, float).reshape(-1, 6)
    return Detections(rows[:, :4], rows[:, 5], rows[:, 4].astype(int))


@pytest.mark.parametrize(
    ("samples", "detections", "ap50", "precision", "recall"),
    [
        ([truth([*A, 0], [*B, 0])], [found([*A, 0, 0.9], [*B, 0, 0.8])], 1, 1, 1),
        ([truth([*A, 0], [*B, 0])], [found([*A, 0, 0.9])], 51 / 101, 1, 0.5),
        ([truth([*A, 0]), truth()], [found([*A, 0, 0.6]), found([*A, 0, 0.9])], 0.5, 0.5, 1),
        ([truth([*A, 0])], [found()], 0, 0, 0),
    ],
    ids=["perfect", "one of two", "a higher score on a clean image", "nothing found"],
)
def test_known_scores(samples, detections, ap50, precision, recall):
    summary = measure(samples, detections, ["a", "absent"]).summary
    assert [summary[key] for key in ("map50", "precision", "recall")] == pytest.approx([ap50, precision, recall])
    assert [summary["per_class"]["absent"][key] for key in ("boxes", *SCORES)] == [0, None, None, None, None]


def test_a_thousand_boxes_found_exactly_score_one():
    boxes = [[10 * i, 0, 10 * i + 8, 8, 0] for i in range(1000)]
    summary = measure([truth(*boxes)], [found(*([*box, 0.9] for box in boxes))], ["pit"]).summary
    assert [summary[key] for key in SCORES] == [1, 1, 1, 1]


def test_a_class_with_nothing_over_the_threshold_has_no_precision():
    detections = found([*A, 0, 0.9], [*B, 0, 0.5], [*A, 1, 0.1])
    summary = measure([truth([*A, 0], [*B, 1])], [detections], "ab").summary
    assert summary["threshold"] > 0.5
    assert summary["per_class"]["b"]["precision"] == 0
    assert summary["precision"] <= 0.5


@pytest.mark.parametrize("defects", [0, 1])
def test_false_alarms_are_counted_by_class_and_for_clean_images(defects):
    samples = [truth()] * 4 + [truth([*A, 0])] * defects
    detections = [found([*A, 1, 0.95], [*B, 1, 0.9]), found([*A, 0, 0.01]), found(), found()]
    detections += [found([*B, 1, 0.9], [*A, 0, 0.8])] * defects
    summary = measure(samples, detections, "ab").summary
    rows = [summary, *summary["per_class"].values()]
    assert [row["false_alarms"] for row in rows] == [2 + defects, 0, 2 + defects]
    assert [row["false_alarms_per_1000_clean"] for row in rows] == [250, 0, 250]
    assert (summary["clean_images"], summary["map50"]) == (4, 1 if defects else None)


@pytest.mark.parametrize("spread", [4, 50], ids=["overlapping", "apart"])
@pytest.mark.parametrize("crowds", [(), (2,)], ids=["single", "crowds"])
def test_scores_equal_a_plain_run_of_pycocotools(spread, crowds):
    COCO, COCOeval = pytest.importorskip("pycocotools.coco").COCO, pytest.importorskip("pycocotools.cocoeval").COCOeval
    rng, samples, detections, boxes, results = np.random.default_rng(0), [], [], [], []
    for image in range(8):
        sized = np.hstack([rng.uniform(0, spread, (2 * image, 2)), 20 + rng.uniform(0, spread, (2 * image, 2))]).round()
        labels = rng.choice([0, 2, 3], len(sized))
        samples.append(truth(*([x, y, x + w, y + h, c] for (x, y, w, h), c in zip(sized, labels, strict=True))))
        samples[-1].crowds = crowds * (image > 1)
        guesses = [
            (box + rng.normal(0, 2, 4), c, round(rng.random(), 1))
            for box, c in zip(sized, labels, strict=True)
            for _ in "ab"
        ]
        guesses += [(rng.uniform(10, 40, 4), rng.integers(4), rng.random() / 2) for _ in range(5)]
        detections.append(found(*([x, y, x + w, y + h, c, score] for (x, y, w, h), c, score in guesses)))
        boxes += [
            (image, c, box, i in samples[-1].crowds) for i, (box, c) in enumerate(zip(sized, labels, strict=True))
        ]
        results += [{"image_id": image, "category_id": c, "bbox": list(box), "score": s} for box, c, s in guesses]
    coco = COCO()
    entries = [
        {"image_id": i, "category_id": c, "bbox": list(b), "area": b[2] * b[3], "iscrowd": k} for i, c, b, k in boxes
    ]
    coco.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(8)],
        "categories": [{"id": label} for label in range(4)],
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
    }
    coco.createIndex()
    peer = COCOeval(coco, coco.loadRes(results), "bbox")
    peer.evaluate()
    peer.accumulate()
    peer.summarize()
    summary = measure(samples, detections, list("abcd")).summary
    assert 0.1 < summary["map50_95"] < summary["map50"] < 1
    assert [summary["map50_95"], summary["map50"]] == pytest.approx(peer.stats[:2])
    assert summary["per_class"]["c"]["map50_95"] == pytest.approx(peer.eval["precision"][:, :, 2, 0, 2].mean())


def test_confusion_matrix():
    samples = [truth([*A, 0], [*B, 1]), truth([*A, 1]), truth()]
    detections = [found([*A, 0, 0.9], [*B, 0, 0.8], [*A, 1, 0.7]), found([*A, 1, 0.1]), found([*A, 0, 0.5])]
    assert confusion_matrix(samples, detections, 2).tolist() == [[1, 0, 0], [1, 0, 1], [1, 1, 0]]


def test_an_operating_point_counts_defects_and_frames_with_intervals():
    samples = [truth([*A, 0], [*B, 1]), truth([*A, 0]), truth([*A, 0]), *[truth()] * 7]
    detections = [found([*A, 0, 0.5], [*B, 1, 0.5]), found([*A, 0, 0.2]), found([0, 0, 10, 4, 0, 0.9])]
    detections += [found([*A, 1, 0.7], [*B, 1, 0.7]), found([*A, 1, 0.5]), *[found()] * 5]
    metrics = measure(samples, detections, "ab", [0.3, 0.6])
    keys = "defect_recall", "frame_recall", "false_alarms", "false_alarms_per_1000_clean"
    assert [metrics.summary[key] for key in keys] == pytest.approx([1 / 4, 2 / 3, 3, 1000 / 7])
    assert [metrics.summary["per_class"]["b"][key] for key in ("conf", *keys)] == pytest.approx(
        [0.6, 0, 0, 2, 1000 / 7]
    )
    for row, key, count, total, unit in (
        (metrics.summary, "defect_recall", 1, 4, 1),
        (metrics.summary["per_class"]["a"], "false_alarms_per_1000_clean", 0, 7, 1000),
    ):
        expected = binomtest(count, total).proportion_ci(method="wilson")
        assert row[f"{key}_interval"] == pytest.approx([unit * end for end in expected], rel=1e-4)
    assert metrics.wrong == [(1, "passed", 1, 0), (3, "flagged", 0, 2), (2, "boxes", 1, 1), (0, "boxes", 1, 0)]
    looser = measure(samples, detections, "ab", [0.3, 0.6], iou=0.3).summary
    assert (looser["defect_recall"], looser["map50"]) == (2 / 4, metrics.summary["map50"])
