"""The benchmarks' gates fail on a package that is broken on purpose."""

import dataclasses
import sys
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch

import torchao_pt2e_fix as fix
from benchmarks import matrix, steps
from harness.backends.lowering import is_old_executorch, lowered, run_apart
from harness.judges import against_stock, prepare_time
from harness.judges.against_stock import Case, attempt, judge
from harness.judges.matrix import Row
from harness.judges.sides import OURS, STOCK
from harness.models.graphs import ByFunction

pytestmark = [
    pytest.mark.usefixtures("without_gradients"),
    pytest.mark.skipif(is_old_executorch(), reason="it lacks some of these backends' passes"),
]
OPTIONS, MIXED, TUNE = fix.Options, fix.MixedQuantizer, fix.tune


def crash(*args, **kwargs):
    raise RuntimeError("sabotaged")


def test_the_matrix_fails_if_calibrate_raises(monkeypatch, capsys):
    command = "matrix --quantizers x86-inductor --models state --calls calibrate"
    monkeypatch.setattr(sys, "argv", command.split())
    monkeypatch.setattr(matrix.gc, "freeze", lambda: None)
    monkeypatch.setattr(matrix.logging, "disable", lambda level: None)
    assert matrix.main() == 0
    monkeypatch.setattr(fix, "calibrate", crash)
    assert matrix.main() == 1
    assert "sabotaged" in capsys.readouterr().out


def tune_once(*args, **settings):
    return TUNE(*args, **settings | {"max_trials": 1})


@pytest.mark.parametrize(
    ("call", "name", "idle", "words"),
    [
        ("keep_float", "Options", lambda **_: OPTIONS(), "still quantized"),
        ("isolate", "Options", lambda **_: OPTIONS(), "still shares"),
        ("mixed", "MixedQuantizer", lambda a, b, widen: MIXED(a, b, widen=[]), "the other's"),
        ("fit_weights", "convert_pt2e", lambda model, **_: OURS.convert(model), "no weight"),
        ("fit_ranges", "fit_ranges", lambda model, batches: model, "gains nothing"),
        ("tune", "tune", tune_once, "no better"),
    ],
)
def test_a_cell_fails_if_its_call_does_nothing(monkeypatch, call, name, idle, words):
    row = Row("qualcomm-8a8w" if call == "isolate" else "samsung", "state")
    assert row.cell(call).fault == ""
    monkeypatch.setattr(fix, name, idle)
    assert words in row.cell(call).fault


def test_the_matrix_fails_if_an_export_that_is_not_quantized_gives_no_warning(monkeypatch):
    row = Row("cadence-fused", "convnet")
    assert row.cell("export").fault == ""
    monkeypatch.setattr(fix.pipeline, "find_lack_of_annotations", lambda *_: [])
    assert "does not warn" in row.cell("export").fault


def annotating_nothing(model, quantizer):
    return OURS.prepare_ptq(model, ByFunction(len))


@pytest.mark.parametrize("prepare", [annotating_nothing, crash])
def test_never_worse_fails_if_prepare_quantizes_nothing_or_crashes(prepare):
    flow = OURS._replace(prepare_ptq=prepare, prepare_qat=prepare)
    assert judge(Case.of(0), flow, lambda case: attempt(case, STOCK)).faults


def test_never_worse_runs_ours_where_stock_raises():
    failed = against_stock.Result(error="RecursionError()")
    others = (lambda case: failed), (lambda case: attempt(case, OURS))  # stock, the last release
    assert not judge(Case.of(1), OURS, *others).faults
    assert judge(Case.of(1), OURS._replace(convert=crash), *others).faults


def test_never_worse_reads_the_output_of_the_pte():
    sound = attempt(Case.of(0), OURS)
    assert sound.lowered_decibels
    ruined = dataclasses.replace(sound, lowered_decibels=dict.fromkeys(sound.lowered_decibels, 0))
    assert not against_stock.faults_against("stock", sound, sound)
    assert against_stock.faults_against("stock", sound, ruined)


def test_never_worse_gives_up_on_a_pte_that_takes_too_long_and_goes_on():
    x = torch.randn(2, 4)
    pte = lowered(torch.nn.ReLU(), (x,))
    with pytest.raises(BrokenProcessPool):
        run_apart(pte, (x,), seconds=1e-6)
    assert torch.equal(run_apart(pte, (x,))[0], x.relu())


def test_never_worse_holds_the_time_of_prepare_to_the_last_releases():
    assert prepare_time.is_too_slow(42, [0.1, 0.2])
    assert not prepare_time.is_too_slow(0.2, [0.1, 0.2])


def test_each_step_has_a_case_on_which_it_matters():
    assert set(steps.steps()) == steps.CASES.keys() | steps.WATCHING
