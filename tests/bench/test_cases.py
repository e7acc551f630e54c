"""Every benchmark case on a small map: ours and the peers pass the check, and a wrong answer does not."""

from dataclasses import replace

import pytest
import torch

from benchmarks import peers
from benchmarks.report import OURS, Report
from steelblocks.bench.cases import GPU_BATCH_SIZE, cases
from steelblocks.bench.measure import SavedMemory
from steelblocks.bench.workload import Workload, WrongResultError

CPU = torch.device("cpu")
CASES = {case.name: replace(case, shape=(2, case.shape[1], 6, 7)) for case in cases(CPU)}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_ours_and_the_plain_block_pass(case):
    workload = Workload(case, CPU)
    assert workload.check(workload.ours()()) < 1e-3
    assert workload.check(workload.step(peers.plain_block(workload), torch.channels_last)()[:1]) < 1e-4


@pytest.mark.parametrize("name", ["deform_dw5-training", "stem-inference", "stem-training", "repconv_16to8-deployed"])
def test_half_precision_passes(name):
    workload = Workload(CASES[name], CPU, torch.float16)
    answer = workload.ours()()
    assert answer[0].dtype == torch.float16
    assert workload.check(answer) > 1e-5


def test_onnx_runtime_passes():
    workload = Workload(CASES["deform_dw7-inference"], CPU)
    assert workload.check(peers.onnxruntime(workload)()) < 1e-5


@pytest.mark.parametrize(("name", "norms"), [("repconv_64-deployed", 0), ("stem-inference", 1)])
def test_the_plain_block_is_folded_for_inference(name, norms):
    """The stem's first BatchNorm follows fixed filters, not a convolution module."""
    plain = peers.plain_block(Workload(CASES[name], CPU))
    assert sum(isinstance(module, torch.nn.BatchNorm2d) for module in plain.modules()) <= norms


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda t: t * 1.001, "the result"),
        (0, lambda t: t * torch.nan, "the result"),
        (0, lambda t: t[:1], "the result"),
        (2, lambda t: t * 1.1, "gradient 1"),
    ],
)
def test_a_wrong_answer_is_refused(index, spoil, message):
    workload = Workload(CASES["deform_dw5-training"], CPU)
    answer = workload.ours()()
    answer[index] = spoil(answer[index])
    with pytest.raises(WrongResultError, match=message):
        workload.check(answer)


def test_a_gpu_has_the_same_cases_at_its_own_batch_size():
    on_gpu = cases(torch.device("cuda"))
    assert [case.name for case in on_gpu] == list(CASES)
    assert {case.shape[0] for case in on_gpu} == {GPU_BATCH_SIZE}
    assert {peer for case in on_gpu for peer in case.targets} == {"plain", "compiled"}


def test_saved_memory_counts_each_storage_once():
    x, saved = torch.ones(100, requires_grad=True), SavedMemory()
    with saved:
        (x[:50] * x[50:]).exp()
    assert saved.bytes == 4 * (100 + 50)


def test_the_report_pools_turns_and_sets_ratios_against_targets():
    report, case = Report(CPU), CASES["stem-training"]
    report.add(case, "plain", [0.9, 1.0], 0.0, 800)
    assert report.table() == []
    report.add(case, OURS, [0.2], 0.0, 100)
    report.add(case, "plain", [5.0], 0.0, 800)
    assert [line.split()[-3:] for line in report.table()[2:]] == [["5.00x", "6x", "MISSED"], ["8.00x", "4x", "met"]]
