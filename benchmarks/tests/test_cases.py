"""Every benchmark case on a small map: ours and the peers pass the check, and a wrong answer does not."""

from dataclasses import replace

import pytest
import torch

from benchmarks import peers
from benchmarks.report import OURS, Report, table
from benchmarks.targets import block_cases
from steelblocks.bench.cases import GPU_BATCH_SIZE
from steelblocks.bench.check import Expected, WrongResultError
from steelblocks.bench.measure import SavedMemory
from steelblocks.bench.workload import Workload

CPU = torch.device("cpu")
CASES = {case.name: replace(case, shape=(2, case.shape[1], 6, 7)) for case in block_cases(CPU)}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_ours_and_the_plain_block_pass(case):
    workload = Workload(case, CPU)
    assert workload.check(workload.ours()()) < 1e-3
    if "plain" in case.targets:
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


def without_last_row(x):
    return torch.cat([x[..., :-1, :], 0 * x[..., -1:, :]], -2)


@pytest.mark.parametrize("name", ["lwga_conv-training", "convbnact-training"])
def test_in_half_precision_a_fault_of_a_few_percent_in_any_tensor_is_refused(name):
    workload = Workload(replace(CASES[name], shape=(4, 64, 24, 24)), CPU, torch.float16)
    answer = workload.ours()()
    workload.check(answer)
    largest = max(gradient.norm() for gradient in answer[1:])
    faults = [(0, answer[0] * 1.005), (1, without_last_row(answer[1]))]
    faults += [(index, x * 1.05) for index, x in enumerate(answer) if x.norm() > largest / 100]
    assert len(faults) > 0.7 * len(answer)
    for index, spoiled in faults:
        with pytest.raises(WrongResultError):
            workload.check([*answer[:index], spoiled, *answer[index + 1 :]])


def test_an_overflow_in_torch_s_answer_excuses_nothing_and_boxes_hide_no_score():
    exact = torch.cat([torch.full((1, 4, 9), 600.0), torch.full((1, 2, 9), 0.01)], 1)
    with pytest.raises(WrongResultError):
        Expected([exact], [exact * torch.inf]).check("", [exact * 1.3])
    with pytest.raises(WrongResultError, match="the scores"):
        Expected([exact], [exact]).check("", [exact + 1e-3])


def test_a_gpu_has_the_same_cases_at_its_own_batch_size():
    on_gpu = block_cases(torch.device("cuda"))
    assert [case.name for case in on_gpu if case.shape[0] == GPU_BATCH_SIZE] == list(CASES)
    assert {case.label for case in on_gpu if case.shape[0] == 2} == {"repconv_64", "repconv_16to8", "convbnact"}
    assert len({case.name for case in on_gpu}) == len(on_gpu)
    assert {peer for case in on_gpu for peer in case.targets} == {"plain", "compiled"}


def test_saved_memory_counts_each_storage_once():
    x, saved = torch.ones(100, requires_grad=True), SavedMemory()
    with saved:
        (x[:50] * x[50:]).exp()
    assert saved.bytes == 4 * (100 + 50)


def test_the_report_pools_turns_and_sets_ratios_against_targets():
    report, case = Report(CPU), CASES["stem-training"]
    report.add(case, "plain", [0.9, 1.0], 0.0, 800)
    assert table(report.results()) == []
    report.add(case, OURS, [0.2], 0.0, 100)
    report.add(case, "plain", [5.0], 0.0, 800)
    assert [line.split()[-3:] for line in table(report.results())[2:]] == [
        ["5.00x", "6x", "MISSED"],
        ["8.00x", "4x", "met"],
    ]
