import numpy as np
import pytest
from scipy.special import expit

from steelblocks.harness.metrics import measure
from steelblocks.harness.thresholds import choose_thresholds, thresholds_for_recall
from tests.harness.test_metrics import A, B, found, truth


def frames(defective, clean, box=A):
    """From the best score in each."""
    samples = [truth([*A, 0])] * len(defective) + [truth()] * len(clean)
    return samples, [found([*box, 0, score]) if score else found() for score in (*defective, *clean)]


@pytest.mark.parametrize("box", [A, [0, 0, 10, 3]], ids=["boxed well", "boxed loosely"])
@pytest.mark.parametrize(
    ("defective", "clean", "least", "most"),
    [
        ([0.5, 0.6, 0.7, 0.8] * 2, [0.05, 0.03] + [0.01] * 55, 0.08, 0.25),
        ([0.06, 0.08, 0.1, 0.2] * 2, [0.004] * 57, 0.012, 0.04),
        ([0.9], [0] * 9, 0.03, 0.5),
        ([0.002] + [0.5] * 7, [0.02] * 57, 0.04, 0.25),
        ([0.5] * 8, [0.8] + [0.02] * 56, 0.04, 0.25),
    ],
    ids=["a gap", "faint scores", "one defect", "one that cannot be found", "one odd clean frame"],
)
def test_a_threshold_keeps_a_margin_on_both_sides(defective, clean, least, most, box):
    (threshold,) = choose_thresholds(*frames(defective, clean, box), 1)
    assert least < threshold < most


def test_a_few_defects_give_a_threshold_that_holds_on_other_frames():
    rng, held, held_at_edges = np.random.default_rng(0), 0, np.zeros(2)
    for _ in range(40):
        defective, clean = expit(rng.normal(0, 0.7, 18)), expit(rng.exponential(0.7, 126) - 5.5)
        (chosen,) = choose_thresholds(*frames(defective[:8], clean[:57]), 1)
        holds = [
            (defective[8:] > threshold).sum() >= 9 and (clean[57:] > threshold).sum() <= 2
            for threshold in (chosen, defective[:8].min(), clean[:57].max())
        ]
        held, held_at_edges = held + holds[0], held_at_edges + holds[1:]
    assert held >= 38 > held_at_edges.max()


def test_without_clean_frames_false_boxes_decide_for_each_class():
    samples = [truth([*A, 0], [*A, 1], [*A, 2])] * 30
    detections = [found([*A, 0, 0.9], [*B, 0, 0.6], [*A, 1, 0.2], [*B, 1, 0.05], [*B, 2, 0.5], [*B, 3, 0.5])] * 30
    first, second, never_found, absent = choose_thresholds(samples, detections, 4)
    assert (0.6 < first < 0.9, 0.05 < second < 0.2, never_found, absent) == (True, True, 0.25, 0.25)


@pytest.mark.parametrize(("recall", "reached"), [(0.01, 0.1), (0.3, 0.3), (0.7, 0.7), (0.71, 0.8), (1, 0.9)])
def test_a_recall_gets_the_strictest_threshold_that_gives_it(recall, reached):
    samples, detections = frames(np.arange(10) / 10, [0.08])
    thresholds = thresholds_for_recall(samples, detections, recall, [0.5, 0.6])
    summary = measure(samples, detections, "ab", thresholds).summary
    assert (summary["defect_recall"], summary["false_alarms"], thresholds[1]) == (reached, 0, 0.6)
