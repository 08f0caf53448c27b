"""How `tune` calls the user's functions, and what it shows beside its result."""

import pytest
import torch
from torch import nn

from harness.judges.sides import export, snr
from harness.models.graphs import INT8, INT16, every_op
from harness.models.small import Net
from torchao_pt2e_fix import calibrate, explain, fit_ranges, prepare_pt2e, tune

pytestmark = pytest.mark.usefixtures("without_gradients")
X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def as_a_list(model):
    return lambda x: [model(x)]


@pytest.mark.parametrize("knows_the_list", [False, True])
def test_a_score_may_expect_the_float_models_result_or_the_lowered_ones(knows_the_list):
    net = mlp()

    def score(model):
        is_lowered = not isinstance(model, torch.fx.GraphModule)
        result = model(X)[0] if knows_the_list and is_lowered else model(X)
        return min(snr(net(X), result), 99)

    tuned = tune(export(net, X), every_op(INT8), [X], score=score, max_drop=70, lower=as_a_list)
    assert tuned.score == tuned.trials[0].score > 30


@pytest.mark.parametrize("cost", [None, lambda lowered: 1])
def test_wide_alone_is_lowered_and_shown_and_a_lack_of_cost_is_said(cost):
    net = mlp()
    tuned = tune(
        export(net, X),
        every_op(INT8),
        [X],
        score=lambda model: min(snr(net(X), model(X)), 99),
        max_drop=70,
        wide=every_op(INT16),
        lower=as_a_list,
        cost=cost,
        widen_io=True,
    )
    assert tuned.recipe == []
    assert tuned.all_wide.lowered_score > tuned.score + 20
    assert "once lowered" in str(tuned).partition("With all of wide")[2]
    assert ("No time was measured" in str(tuned)) == (cost is None)


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_all_calls_work_in_inference_mode(is_made_inside):
    def make():
        def step(m, x):
            return m.net(x) + m.state.copy_(x * 0.1)

        return Net(step, net=mlp(), state=torch.zeros_like(X))

    net = make()
    with torch.inference_mode():
        net, x = make() if is_made_inside else net, X.clone()

        def score(model):
            return min(snr(net(x), model(x)), 99)

        tuned = tune(
            export(net, x), every_op(INT8), [x], score=score, max_drop=57, fit_weights=True
        )
        assert tuned.error is None
        assert tuned.score > tuned.trials[0].score
        prepared = calibrate(prepare_pt2e(export(net, x), every_op(INT8)), [x * 20])
        before = explain(prepared, inputs=[x]).sqnr
        assert explain(fit_ranges(prepared, [x]), inputs=[x]).sqnr > before + 3
