"""Cases in which the report, or `tune`, once said something else than the converted model does."""

import dataclasses

import pytest
import torch
from torch import nn

from harness.judges.sides import OURS, export, snr
from harness.models.graphs import INT8, QAT_INT8, ByFunction, annotate, aten, derived, every_op
from harness.models.small import Net
from torchao_pt2e_fix import calibrate, explain, prepare_pt2e, tune
from torchao_pt2e_fix.report.ranking import first_order

pytestmark = pytest.mark.usefixtures("without_gradients")


def batches(*shape, count=4):
    return [torch.randn(shape) for _ in range(count)]


def reported(net, inputs, quantizer=None):
    model = prepare_pt2e(export(net, inputs[0]), quantizer or every_op(INT8))
    return explain(calibrate(model, inputs), inputs=inputs)


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.parametrize(("size", "is_ruined"), [(640, True), (1, False)])
def test_a_constant_table_along_the_first_axis_is_no_signal(size, is_ruined):
    net = Net(lambda m, x: m.fc(x) + m.table, fc=nn.Linear(8, 4), table=torch.rand(20, 4) * size)
    report = reported(net, batches(1, 8))
    assert report.sqnr > 35
    assert (report.outputs["output"] < 0) == is_ruined


@pytest.mark.parametrize(
    ("layer", "is_a_layer"),
    [
        (lambda: nn.GRUCell(8, 8), True),
        (lambda: nn.RNNCell(8, 8), True),
        (lambda: nn.LayerNorm([4, 8]), False),
    ],
)
def test_an_op_with_a_learned_matrix_is_left_in_float(layer, is_a_layer):
    net = Net(
        lambda m, x: (m.layer(x) + m.other.weight).sin(), layer=layer(), other=nn.Linear(8, 4)
    )
    report = reported(
        net, batches(4, 8), ByFunction(lambda nodes: annotate(nodes["sin"], output=INT8))
    )
    assert [len(x.sites) for x in report.findings if x.kind == "left-in-float"] == [1] * is_a_layer


@pytest.mark.parametrize(
    ("between", "is_left"), [(lambda h: h[..., :-1], True), (torch.relu, False)]
)
def test_qat_names_a_norm_behind_a_slice_of_a_conv(between, is_left):
    net = Net(
        lambda m, x: m.norm(between(m.conv(x))), conv=nn.Conv1d(2, 2, 2), norm=nn.BatchNorm1d(2)
    )
    model = OURS.prepare_qat(export(net, torch.randn(3, 2, 5)), every_op(QAT_INT8))
    assert ("norm-left" in kinds(explain(model))) == is_left


@pytest.mark.parametrize("function", [lambda _: 1 / 0, lambda _: (torch.ones(3), torch.zeros(3))])
def test_a_derived_spec_that_fails_is_named(function):
    def annotator(nodes):
        x, weight, bias = (linear := nodes["linear"]).args
        spec = dataclasses.replace(
            derived((x, linear), (weight, linear)), derive_qparams_fn=function
        )
        annotate(linear, {x: INT8, weight: INT8, bias: spec}, INT8)

    report = reported(nn.Linear(8, 8), batches(4, 8), ByFunction(annotator))
    (finding,) = (x for x in report.findings if x.kind == "doubtful-spec")
    assert finding.sites[0].name == "(bias, linear)"
    assert "not-simulated" in kinds(report)


def test_a_lack_of_memory_is_not_taken_for_a_lack_of_gradients(monkeypatch):
    monkeypatch.setattr(first_order, "_projections", lambda *_: torch.empty(2**50))
    report = reported(nn.Linear(8, 8), batches(4, 8))
    assert "allocate" in next(x.message for x in report.findings if x.kind == "not-simulated")


def test_the_summary_keeps_the_end_of_a_long_name():
    layers = nn.ModuleDict(
        {"very_long_name_" * 9: nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])}
    )
    net = Net(lambda m, x: sum(layer(x) for layer in [*m.layers.values()][0]), layers=layers)

    def annotator(nodes):
        for node in (x for x in nodes.values() if x.target is aten.linear.default):
            annotate(node, {node.args[1]: INT8})

    text = str(reported(net, batches(4, 8), ByFunction(annotator)))
    assert "name_.0, weight: fit_weights" in text
    assert "name_.1, weight: fit_weights" in text


@pytest.mark.parametrize(
    "lower", [lambda model: model, lambda model: export(model, torch.ones(4, 8))]
)
def test_the_lowered_model_of_tune_starts_afresh(lower):
    net, inputs = (
        Net(lambda m, x: m.fc(m.h.add_(x)), fc=nn.Linear(8, 8), h=torch.zeros(4, 8)),
        batches(4, 8),
    )

    def score(model):
        return 0 * float(sum(map(model, inputs)).sum())

    tuned = tune(
        export(net, inputs[0]),
        every_op(INT8),
        inputs,
        score=score,
        max_drop=0,
        lower=lambda x: lower(x).forward,
    )
    assert snr(net(inputs[0]), tuned.lowered(inputs[0])) > 20


@pytest.mark.parametrize("raises", [False, True])
def test_no_probe_stops_a_run_whose_quantized_model_is_lucky(raises):
    net, inputs = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), batches(4, 8)

    def score(model):
        """Like an accuracy near chance, at which any other model happens to do better."""
        decibels = snr(net(inputs[0]), model(inputs[0]))
        if raises and decibels < 20:
            raise ValueError("Only one class is predicted.")
        return 0.5 if decibels > 100 else 0.55 if decibels > 20 else 0.6

    assert tune(export(net, inputs[0]), every_op(INT8), inputs, score=score, max_drop=0.01).reached
