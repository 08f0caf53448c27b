"""`tune` with small quantizers of our own. test/backends has it with shipped ones."""

import copy
import gc
import json
import math
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from harness.judges.sides import export, snr
from harness.models.graphs import INT8, INT16, ByFunction, annotate, every_op
from harness.models.small import Net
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
from torchao_pt2e_fix.tuning.scoring import InputSampler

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
    assert result.reached
    assert result.float_score == 0
    assert result.trials[0].score < -0.1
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
    assert f"{result.parameter}=[" in str(result)
    assert "4 of 6 convs and linears" in str(result)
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
    assert result.trials[0].score < -0.5
    assert result.reached
    assert result.cost.narrow_layers > 5


def test_a_score_that_exports_the_model_leaves_the_ranking_to_the_batches():
    def score(model):
        return closeness(torch.export.export(nn.Sequential(model), (X,)).module())

    assert [x.recipe for x in tuned(score).trials] == [x.recipe for x in tuned().trials]


@pytest.mark.parametrize(("calls", "kept"), [(16, range(16)), (100, range(0, 100, 8))])
def test_the_sample_is_spread_over_the_calls_and_outlives_a_refilled_buffer(calls, kept):
    sample, buffer = InputSampler(), torch.zeros(())
    for call in range(calls):
        sample(None, (buffer.fill_(call),), {})
    assert [int(args[0]) for args, _ in sample.calls] == list(kept)


def test_a_model_that_is_done_takes_one_trial(capsys):
    result = tuned(max_drop=5, progress=False)
    assert (result.reached, result.recipe, len(result.trials)) == (True, [], 1)
    assert capsys.readouterr().err == ""


@pytest.mark.filterwarnings("ignore:pattern-unused")
def test_installed_patterns_apply_where_they_fit():
    install(Options(keep_float=["encoder", "0"]))
    result = tuned()
    assert result.reached
    assert result.trials[0].cost.narrow_layers == 5
    with pytest.raises(AnnotationError, match="'encoder' matches no"):
        tuned(options=Options(keep_float=["encoder"]))


def test_curing_everything_is_no_success():
    result = tuned(max_drop=0, max_trials=60)
    assert not result.reached
    assert "No recipe" in result.reason
    assert "Not reached" in str(result)
    assert result.score == max(x.score for x in result.trials) > result.trials[0].score
    assert all(trial.cost.narrow_layers for trial in result.trials)


@pytest.mark.parametrize("budget", [1, 3])
def test_the_budget(budget):
    result = tuned(max_drop=0, max_trials=budget)
    assert len(result.trials) == budget
    assert "max_trials" in result.reason


def test_a_wide_quantizer_that_harms_gives_the_plain_model():
    two_bits = type(INT8)(**{**vars(INT8), "quant_min": -2, "quant_max": 1})
    plain = tuned(max_trials=1).model(X)
    result = tuned(
        lambda model: min(snr(plain, model(X)), 99) - 200 * ("quantize" in model.code),
        wide=every_op(two_bits),
    )
    assert not result.reached
    assert result.recipe == []
    assert len(result.trials) > 3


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
    assert len(result.trials) == 2
    assert words in result.reason
    assert result.error
    assert result.score == closeness(result.model) > result.trials[0].score
    with pytest.raises((KeyboardInterrupt, RuntimeError)):
        tuned(failing_at(1, failure))


def test_nan_fails_its_trial_and_for_the_float_model_is_refused():
    result = tuned(failing_at(2, lambda: math.nan))
    assert result.reached
    assert "NaN, which fails" in str(result.trials[0])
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
    assert len(alive) > 5
    assert max(alive) == 2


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
        ({"max_trials": 2.5}, "max_trials"),
        ({"max_drop": torch.ones(2)}, "max_drop"),
        ({"wide": [every_op(INT16)], "score": pytest.fail}, "wide must be one quantizer"),
        ({"lower": "xnnpack"}, "lower must be a function"),
        ({"cost": 3}, "cost must be a function"),
    ],
)
def test_bad_arguments(settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tuned(**settings)


def test_numbers_from_numpy_and_torch_and_a_score_that_sets_the_mode():
    def score(model):
        was_training = model.training
        result = closeness(model.eval())
        model.train(was_training)
        return numpy.float32(result)

    for max_drop, max_trials in [
        (numpy.float32(0.02), numpy.int64(9)),
        (torch.tensor(0.02), torch.tensor(9)),
    ]:
        result = tuned(score, max_drop, max_trials=max_trials)
        assert result.reached
        assert score(result.model) == result.score


def test_the_cost_counts_multiply_adds():
    layers = [nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(6, 2, 2, 2), nn.Linear(12, 5)]
    net, x = nn.Sequential(*layers), torch.randn(3, 4, 8, 8)
    with FlopCounterMode(display=False) as counter:
        net(x)
    options = Options(keep_float=["2"])
    result = tune(
        export(net, x), every_op(INT8), [x], score=lambda _: 0, max_drop=0, options=options
    )
    assert result.cost.multiply_adds == counter.get_total_flops() // 2
    assert result.cost.cured_multiply_adds == 3 * 2 * 12 * 12 * 5
    assert f"{result.cost.multiply_adds / 1e6:.4g} M multiply-adds" in " ".join(str(result).split())


def test_of_two_layers_that_are_as_noisy_the_cheap_one_is_cured():
    def step(m, x):
        return m.small(x) + m.large(x.repeat(1, 64))

    def annotator(nodes):
        for name in ("linear", "linear_1"):
            annotate(nodes[name], {nodes[name].args[1]: INT8})

    torch.manual_seed(0)
    small, large = nn.Linear(8, 64), nn.Linear(512, 64)
    large.weight.data *= 1.2
    net = Net(step, small=small, large=large)

    def score(model):
        return -float((model(X) - net(X)).square().mean())

    settings = {"score": score, "progress": False}
    plain = tune(export(net, X), ByFunction(annotator), [X], max_drop=1, **settings).score
    result = tune(export(net, X), ByFunction(annotator), [X], max_drop=-0.8 * plain, **settings)
    assert (result.reached, result.recipe) == (True, ["small:linear:0"])


def test_all_of_wide_is_shown_and_wins_only_by_cost():
    def by_narrow_ops(model):
        return model.code.count("torch.int8")

    shown, chosen = (
        tuned(wide=every_op(INT16), cost=cost, widen_io=True) for cost in (None, by_narrow_ops)
    )
    assert shown.all_wide.score > shown.score > -0.02
    assert f"With all of wide: score {shown.all_wide.score:.6g}" in str(shown)
    assert (chosen.reached, chosen.recipe, chosen.measured_cost) == (True, ["*"], 0)
    assert chosen.score == closeness(chosen.model) == shown.all_wide.score


class Lowered(nn.Module):
    """Stands for a backend, whose error is `factor` times that of the converted model."""

    def __init__(self, model, factor=1.0):
        super().__init__()
        self.model, self.factor = model, factor

    def forward(self, x):
        return EXPECTED + (self.model(x) - EXPECTED) * self.factor


def test_the_lowered_model_decides_and_few_are_lowered():
    lowered = []

    def lower(model):
        lowered.append(Lowered(model, 0.9))
        return lowered[-1]

    result = tuned(lower=lower)
    assert result.reached
    assert result.lowered is lowered[-1]
    assert result.lowered.model is result.model
    assert result.score == closeness(result.lowered) > closeness(result.model)
    assert len(lowered) == 2 < len(result.trials)


def test_a_plain_model_that_passes_once_lowered_is_done():
    result = tuned(lower=lambda model: Lowered(model, 0.01))
    assert (result.reached, result.recipe, len(result.trials)) == (True, [], 1)
    assert result.trials[0].score < -0.1


@pytest.mark.parametrize("failure", ["its score", "lower raises", "only the price tells"])
def test_a_winner_that_fails_once_lowered_is_no_winner(failure):
    winner = tuned(max_drop=0.05)

    def lower(model):
        if model.code.count("int8") >= winner.model.code.count("int8"):
            if failure == "lower raises" and model.code.count("int8") == winner.model.code.count(
                "int8"
            ):
                raise NotImplementedError
            if failure == "only the price tells":
                return torch.zeros_like
            return Lowered(model, 1 if closeness(model) < -0.05 else 0.06 / -closeness(model))
        return Lowered(model)

    result = tuned(max_drop=0.05, lower=lower)
    assert result.reached
    assert closeness(result.lowered) >= -0.05
    assert set(result.recipe) > set(winner.recipe)


def test_if_no_lowered_model_passes_it_is_not_reached():
    result = tuned(lower=lambda model: Lowered(model, 1e3))
    assert not result.reached
    assert result.score == closeness(result.lowered) > result.trials[0].lowered_score


def test_cost_gets_the_lowered_model_and_chooses_among_those_that_pass():
    def dearest_first(lowered):
        return lowered.model.code.count("int8")

    cheapest, result = tuned(max_drop=0.05), tuned(max_drop=0.05, lower=Lowered, cost=dearest_first)
    costs = [x.measured_cost for x in result.trials if x.measured_cost is not None]
    assert result.measured_cost == dearest_first(result.lowered) == min(costs) < max(costs)
    assert len(result.recipe) > len(cheapest.recipe)


def test_a_trial_that_cannot_be_converted_fails_and_the_search_goes_on():
    class Picky(ByFunction):
        def prepare_obs_or_fq_callback(self, model, observers):
            calls.append(1)
            if len(calls) == 2:
                raise NotImplementedError("no such op")

    calls = []
    quantizer = Picky(every_op(INT8).function)
    result = tune(export(outlier_net(), X), quantizer, [X], score=closeness, max_drop=0.02)
    assert result.reached
    assert result.error is None
    assert "fails: converting it raised NotImplementedError('no such op')" in str(result.trials[1])
    assert "1 failed, the first because converting it raised" in result.reason


@pytest.mark.parametrize("has_a_write", [False, True], ids=["replayed", "run for each trial"])
def test_a_quantizer_that_annotates_only_once_and_marks_the_graph(has_a_write):
    class Once(ByFunction):
        is_used = False

        def annotate(self, model):
            runs.append(1)
            if not self.is_used:
                super().annotate(model)
                list(model.graph.nodes)[-2].meta["custom"]["mark"] = True
            self.is_used = True
            return model

    def step(m, x):
        return (m.last.copy_(x) if has_a_write else x, m.body(x))[1]

    runs, quantizer = [], Once(every_op(INT8).function)
    exported = export(Net(step, body=outlier_net(), last=X * 0), X)
    list(exported.graph.nodes)[-2].meta["custom"] = {"own": 1}
    result = tune(exported, quantizer, [X], score=closeness, max_drop=0.02)
    assert (result.reached, result.cost.narrow_layers) == (True, 4)
    assert len(runs) == (len(result.trials) if has_a_write else 1)
    assert not quantizer.is_used
    assert list(exported.graph.nodes)[-2].meta["custom"] == {"own": 1}


def test_a_loss_that_was_not_negated_is_refused_but_luck_is_not():
    with pytest.raises(ValueError, match="score rises as the model gets worse.*negate a loss"):
        tuned(lambda model: -closeness(model))
    plain = tuned(max_trials=1).model(X)
    lucky = tuned(lambda model: -float((model(X) - plain).norm()))
    assert lucky.reached
    assert lucky.score > lucky.float_score + 0.02


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda m, x: nn.functional.dropout(m.fc(x), 0.1), r"dropout .*model\.eval\(\) before"),
        (
            lambda m, x: nn.functional.dropout(m.fc(x), training=False) + torch.rand_like(x),
            "rand_like .*draws random",
        ),
    ],
)
def test_a_float_model_that_is_random_is_refused(step, words):
    with pytest.raises(ValueError, match=f"other results each time.*{words}"):
        tuned(exported=export(Net(step, fc=nn.Linear(8, 8)), X))


def test_eval_on_a_norm_that_was_exported_in_train_mode_is_refused():
    exported = export(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8)), X)
    with pytest.raises(RuntimeError, match="batch_norm .*exported in train mode"):
        tuned(lambda model: closeness(model.eval()), exported=exported)


@pytest.mark.parametrize("has_a_layer_outside", [False, True])
def test_layers_in_a_subgraph_are_counted_and_explained(has_a_layer_outside):
    def step(m, x):
        x = m.outside(x) if has_a_layer_outside else x * 2
        return torch.cond(x.sum() > 0, lambda x: m.inside(x), lambda x: -x, (x,))

    exported = export(Net(step, outside=nn.Linear(8, 8), inside=nn.Linear(8, 8)), X, strict=True)
    if has_a_layer_outside:
        result = tuned(max_drop=9, exported=exported)
        assert (result.cost.narrow_layers, result.cost.layers) == (1, 2)
        assert "in a subgraph" in result.reason
    else:
        with pytest.raises(ValueError, match="quantizes no weight.*in a subgraph.*torch.where"):
            tuned(exported=exported)
