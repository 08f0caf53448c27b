"""`tune` with small quantizers of our own. test/backends has it with shipped ones."""

import copy
import gc
import json
import math
import weakref

import pytest
import torch
from torch import nn

from harness.graphs import INT8, INT16, every_op
from harness.models import Net
from harness.sides import export, snr
from torchao_pt2e_fix import (
    AnnotationError,
    MixedQuantizer,
    Options,
    calibrate,
    convert_pt2e,
    install,
    prepare_pt2e,
    tune,
)
from torchao_pt2e_fix.tuning.sampling import Sample

X = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))


def outlier_net():
    """Of six layers, the third gives one huge channel, which the fourth ignores."""
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8) for _ in range(6)]
    layers[2].bias.data[0], layers[3].weight.data[:, 0] = 300, 0
    return nn.Sequential(*layers[:2], nn.Tanh(), *layers[2:])


EXPECTED = outlier_net()(X).detach()


@torch.no_grad()
def closeness(model):
    return -float((model(X) - EXPECTED).norm() / EXPECTED.norm())


def tuned(score=closeness, max_drop=0.02, exported=None, **settings):
    exported = exported or export(outlier_net(), X)
    return tune(exported, every_op(INT8), iter([X]), score=score, max_drop=max_drop, **settings)


@pytest.mark.parametrize("wide", [None, every_op(INT16)], ids=["float", "wide"])
def test_the_cheapest_recipe_that_passes_and_its_real_score(wide, capsys):
    exported = export(outlier_net(), X)
    before = exported.code, copy.deepcopy(exported.state_dict())
    result = tuned(exported=exported, wide=wide)
    assert result.reached and result.float_score == 0 and result.trials[0].score < -0.1
    assert result.score == closeness(result.model) >= -0.02
    assert sorted(json.loads(json.dumps(result.recipe))) == ["3:linear:0", "4:linear:0"]
    assert (result.cost.narrow_layers, result.cost.layers) == (4, 6)
    assert result.cost.weight_bytes == sum(x.nbytes for x in result.model.state_dict().values())
    assert exported.code == before[0]
    assert not any("quantization_annotation" in node.meta for node in exported.graph.nodes)
    torch.testing.assert_close(exported.state_dict(), before[1], atol=0, rtol=0)
    quantizer = (
        MixedQuantizer(every_op(INT8), wide, widen=result.recipe) if wide else every_op(INT8)
    )
    options = Options(keep_float=() if wide else result.recipe)
    by_hand = convert_pt2e(calibrate(prepare_pt2e(exported, quantizer, options=options), [X]))
    assert torch.equal(by_hand(X), result.model(X))
    assert f"{result.parameter}=[" in str(result) and "4 of 6 convs and linears" in str(result)
    assert capsys.readouterr().err.count("tune: trial") == len(result.trials)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tensor_that_clips_only_on_the_scored_data_is_cured_first(mode):
    """The gate's input is tiny, and as good as exact, on the batch that calibrates."""

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))
            self.gate = nn.Linear(8, 8, bias=False)

        def forward(self, x, gate):
            return self.body(x) + self.gate(gate)

    def score(model):
        with mode():
            return -float((model(X, gate=X) - net(X, X)).norm() / net(X, X).norm())

    torch.manual_seed(0)
    net = Gated()
    exported = torch.export.export(net, (X,), {"gate": X}).module()
    batches = [{"x": X, "gate": X / 1000}]
    result = tune(exported, every_op(INT8), batches, score=score, max_drop=0.05, max_trials=3)
    assert result.trials[0].score < -0.5 and result.reached and result.cost.narrow_layers > 5


def test_a_score_that_exports_the_model_leaves_the_ranking_to_the_batches():
    def score(model):
        return closeness(torch.export.export(nn.Sequential(model), (X,)).module())

    assert [x.recipe for x in tuned(score).trials] == [x.recipe for x in tuned().trials]


@pytest.mark.parametrize(("calls", "kept"), [(16, range(16)), (100, range(0, 100, 8))])
def test_the_sample_is_spread_over_the_calls_and_outlives_a_refilled_buffer(calls, kept):
    sample, buffer = Sample(), torch.zeros(())
    for call in range(calls):
        sample(None, (buffer.fill_(call),), {})
    assert [int(args[0]) for args, _ in sample.calls] == list(kept)


def test_a_model_that_needs_no_cure_takes_one_trial(capsys):
    result = tuned(max_drop=5, progress=False)
    assert (result.reached, result.recipe, len(result.trials)) == (True, [], 1)
    assert capsys.readouterr().err == ""


@pytest.mark.filterwarnings("ignore:pattern-unused")
def test_installed_patterns_apply_where_they_fit():
    install(Options(keep_float=["encoder", "0"]))
    result = tuned()
    assert result.reached and result.trials[0].cost.narrow_layers == 5
    with pytest.raises(AnnotationError, match="'encoder' matches no"):
        tuned(options=Options(keep_float=["encoder"]))


def test_curing_everything_is_no_success():
    result = tuned(max_drop=0, max_trials=60)
    assert not result.reached and "No recipe" in result.reason and "Not reached" in str(result)
    assert result.score == max(x.score for x in result.trials) > result.trials[0].score
    assert all(trial.cost.narrow_layers for trial in result.trials)


@pytest.mark.parametrize("budget", [1, 3])
def test_the_budget(budget):
    result = tuned(max_drop=0, max_trials=budget)
    assert len(result.trials) == budget and "max_trials" in result.reason


def test_a_wide_quantizer_that_harms_gives_the_plain_model():
    two_bits = type(INT8)(**{**vars(INT8), "quant_min": -2, "quant_max": 1})
    plain = tuned(max_trials=1).model(X)
    result = tuned(
        lambda model: min(snr(plain, model(X)), 99) - 200 * ("quantize" in model.code),
        wide=every_op(two_bits),
    )
    assert not result.reached and result.recipe == [] and len(result.trials) > 3


def failing_at(call, failure):
    calls = []

    def score(model):
        calls.append(1)
        return failure() if len(calls) == call else closeness(model)

    return score


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("failure", "words"),
    [(interrupt, "interrupted"), (lambda: 1 / 0, "score raised ZeroDiv"), (list, "one number")],
)
def test_a_failure_loses_no_finished_trial(failure, words):
    with pytest.warns(UserWarning, match=f"Stopped after 2 finished trials.*{words}"):
        result = tuned(failing_at(4, failure))
    assert len(result.trials) == 2 and words in result.reason and result.error
    assert result.score == closeness(result.model) > result.trials[0].score
    with pytest.raises((KeyboardInterrupt, RuntimeError)):
        tuned(failing_at(1, failure))


def test_nan_fails_its_trial_and_for_the_float_model_is_refused():
    result = tuned(failing_at(2, lambda: math.nan))
    assert result.reached and "NaN, which fails" in str(result.trials[0])
    with pytest.raises(ValueError, match="nan for the float model"):
        tuned(lambda model: math.nan)


def test_no_more_than_two_converted_models_are_alive():
    models, alive = [], []

    def score(model):
        models.append(weakref.ref(model))
        alive.append(sum(ref() is not None for ref in models))
        return closeness(model)

    gc.disable()
    try:
        tuned(score, max_drop=0)
    finally:
        gc.enable()
    assert len(alive) > 5 and max(alive) == 2


@pytest.mark.filterwarnings("ignore::torchao_pt2e_fix.AnnotationWarning")
def test_a_model_with_state_scores_the_same_again():
    def score(model):
        return float(model(X).sum())

    net = Net(lambda m, x: m.total.add_(m.fc(x)) * 1, fc=nn.Linear(8, 8), total=torch.zeros(64, 8))
    result = tuned(score, max_drop=1e3, exported=export(net, X))
    with torch.no_grad():
        assert result.score == score(result.model)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"exported": outlier_net()}, "takes a GraphModule"),
        ({"exported": prepare_pt2e(export(outlier_net(), X), every_op(INT8))}, "prepared already"),
        ({"score": 0.9}, "function from a model"),
        ({"max_drop": -1}, "max_drop"),
        ({"max_drop": math.nan}, "max_drop"),
        ({"max_trials": 0}, "max_trials"),
    ],
)
def test_bad_arguments(settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tuned(**settings)
