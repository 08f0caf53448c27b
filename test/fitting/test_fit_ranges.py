"""`fit_ranges` changes only scales and zero points, and only for the better on unseen data."""

import copy
import dataclasses
import math
import warnings

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver, PlaceholderObserver

from harness.judges.sides import STOCK, export, snr
from harness.models.graphs import FIXED, INT8, QAT_INT8, ByFunction, annotate, built_by, every_op
from harness.models.small import Net
from torchao_pt2e_fix import (
    calibrate,
    convert_pt2e,
    explain,
    fit_ranges,
    prepare_pt2e,
    prepare_qat_pt2e,
    tune,
)
from torchao_pt2e_fix.compat.observers import as_converted, set_range
from torchao_pt2e_fix.fitting import ranges
from torchao_pt2e_fix.fitting.holding_out import hold_out, hold_out_pieces, sketch
from torchao_pt2e_fix.fitting.learned_ranges import LearnedRange
from torchao_pt2e_fix.fitting.samples import Samples
from torchao_pt2e_fix.graph.bounds import ANY
from torchao_pt2e_fix.graph.index import GraphIndex
from torchao_pt2e_fix.running.batches import Batches

pytestmark = pytest.mark.usefixtures("without_gradients")
HISTOGRAM = built_by(HistogramObserver)
SYMMETRIC = dataclasses.replace(INT8, qscheme=torch.per_tensor_symmetric)


def with_an_outlier(after=lambda m, y: y, **parts):
    """One channel is a hundred times as large as the others, and a tanh makes that irrelevant."""
    torch.manual_seed(0)
    gains = torch.tensor([100.0] + [1.0] * 15)
    layers = {"a": nn.Linear(16, 16), "b": nn.Linear(16, 16)}
    return Net(
        lambda m, x: after(m, m.b((m.a(x) * m.gains).tanh())), gains=gains, **layers, **parts
    )


def data(count=12, shape=(4, 8, 16)):
    generator = torch.Generator().manual_seed(count)
    return [torch.randn(shape, generator=generator) for _ in range(count)]


def activations(spec):
    def annotator(nodes):
        for node in nodes.values():
            is_float = getattr(node.meta.get("val"), "dtype", None) == torch.float32
            if node.op == "call_function" and is_float and node.users and "copy" not in node.name:
                annotate(node, output=FIXED if "sigmoid" in node.name else spec)

    return ByFunction(annotator)


def calibrated(net, batches, spec=INT8):
    return calibrate(prepare_pt2e(export(net, batches[0]), activations(spec)), batches)


def figure(net, prepared, batches, pick=lambda y: y):
    models = copy.deepcopy(net), convert_pt2e(copy.deepcopy(prepared))
    return snr(*(torch.cat([pick(model(x)) for x in batches]) for model in models))


def gain(net, spec=INT8, pick=lambda y: y):
    prepared = calibrated(net, data(4), spec)
    before = figure(net, prepared, data(5), pick)
    return figure(net, fit_ranges(prepared, data(4)), data(5), pick) - before


@pytest.mark.parametrize(
    "spec", [INT8, HISTOGRAM, SYMMETRIC], ids=["min", "histogram", "symmetric"]
)
def test_it_gains_and_comes_back_from_the_state_bit_for_bit(spec, capsys):
    net, batches = with_an_outlier(lambda m, y: y.sigmoid()), data(4)
    prepared = calibrated(net, batches, spec)
    before, code, keys = figure(net, prepared, data(5)), prepared.code, set(prepared.state_dict())
    assert "Next: fit_ranges, at the same size" in explain(prepared, inputs=batches).advice
    assert fit_ranges(prepared, iter(batches)) is prepared
    assert "are kept" in capsys.readouterr().err
    assert (prepared.code, set(prepared.state_dict())) == (code, keys)
    report = explain(prepared, inputs=data(5))
    assert report.sqnr == pytest.approx(figure(net, prepared, data(5)), abs=0.01)
    assert report.sqnr > before + 8
    assert "fit_ranges" not in report.advice
    loaded, again = (
        prepare_pt2e(export(net, batches[0]), activations(spec)),
        calibrated(net, batches, spec),
    )
    loaded.load_state_dict(prepared.state_dict())
    models = [
        convert_pt2e(prepared),
        STOCK.convert(loaded),
        convert_pt2e(fit_ranges(again, batches)),
    ]
    assert len({model.code for model in models}) == 1
    *others, last = [x.args[1:3] for x in models[0].graph.nodes if x.name.startswith("quantize")]
    assert last == (FIXED.scale, FIXED.zero_point)
    assert all(zero == 0 for _, zero in others) == (spec is SYMMETRIC)


@pytest.mark.parametrize("samples", [2, 4, 8])
def test_a_model_with_nothing_to_gain_loses_nothing_to_a_few_samples(samples):
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))
    prepared = calibrated(net, data(64, (1, 16)))
    before = copy.deepcopy(prepared.state_dict())
    with pytest.warns(UserWarning, match="not-fitted: The calibrated ranges stay"):
        fit_ranges(prepared, data(samples, (1, 16)) * 4)
    torch.testing.assert_close(prepared.state_dict(), before, atol=0, rtol=0)


def test_a_large_output_does_not_outweigh_a_small_one():
    net = with_an_outlier()
    net.function = lambda m, x, inner=net.function: (inner(m, x), x * 1e4)
    assert gain(net, pick=lambda y: y[0]) > 8


def test_ops_with_no_derivative_or_a_nan_one_do_not_stop_the_others():
    inner = with_an_outlier().function

    def step(m, x):
        no_derivative = torch.nextafter(x * 1, x * 2).floor_divide(0.01) * 0.01
        return inner(m, no_derivative * 1) + (x.abs() * 0).sqrt()

    net = with_an_outlier()
    net.function = step
    assert gain(net) > 8


def test_buffers_and_inputs_are_untouched_also_after_an_interrupt(monkeypatch):
    def after(m, y):
        result = y + m.state
        m.state.copy_(y * 0.5)
        return result

    net, batches = with_an_outlier(after, state=torch.zeros(4, 8, 16)), data(4)
    assert gain(net) > 8
    prepared = calibrated(net, batches)
    before = copy.deepcopy(prepared.state_dict())

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ranges, "_judged", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit_ranges(prepared, batches)
    torch.testing.assert_close(prepared.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(batches, data(4), atol=0, rtol=0)
    assert all(x.grad is None for x in prepared.parameters())


def test_a_mask_still_masks_though_the_fit_saw_none():
    inner = with_an_outlier().function

    def step(m, x, mask):
        return (inner(m, x) + mask).softmax(-1)

    net, (none, mask) = with_an_outlier(), torch.zeros(2, 16)
    net.function, mask[8:] = step, -1e4
    prepared = prepare_pt2e(export(net, data(1)[0], mask), activations(INT8))
    calibrate(prepared, [(x, mask) for x in data(4)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit_ranges(prepared, [(x, none) for x in data(4)])
    assert not convert_pt2e(prepared)(data(1)[0], mask)[..., 8:].any()


def test_what_cannot_be_fitted_gets_a_clear_message():
    net, batches = with_an_outlier(), data(4)
    with pytest.raises(ValueError, match="Call calibrate before"):
        fit_ranges(prepare_pt2e(export(net, batches[0]), activations(INT8)), batches)
    with pytest.raises(ValueError, match="QAT"):
        fit_ranges(prepare_qat_pt2e(export(net, batches[0]), every_op(QAT_INT8)), batches)
    with pytest.warns(UserWarning, match="nothing to fit"):
        fit_ranges(
            calibrated(net, batches, built_by(PlaceholderObserver, is_dynamic=True)), batches
        )


@pytest.mark.parametrize("is_kept", [True, False])
def test_in_tune_the_users_score_decides(is_kept):
    net, batches, x = with_an_outlier(), data(4), data(5)[0]

    def score(model):  # The second one happens to be best at the calibrated model's figure.
        decibels = snr(net(x), model(x))
        return min(decibels, 99) if is_kept or decibels > 99 else -decibels

    tuned = tune(
        export(net, x), every_op(INT8), batches, score=score, max_drop=200, fit_ranges=True
    )
    assert tuned.fitted_ranges == is_kept
    assert (snr(net(x), tuned.model(x)) > 15) == is_kept


def test_copies_and_similar_frames_are_held_out_together():
    scenes = torch.randn(6, 1, 64, generator=torch.Generator().manual_seed(0))
    for noise in (0, 0.02):
        unseen = hold_out(sketch((scenes + torch.randn(6, 4, 64) * noise).flatten(0, 1))).view(6, 4)
        assert torch.equal(unseen.any(1), unseen.all(1))
        assert 0 < unseen.sum() <= 8
    assert not hold_out(sketch(scenes[:1, 0].expand(8, 64))).any()


def test_the_judge_has_its_share_of_each_class_in_any_order():
    classes = torch.arange(4).repeat_interleave(25)
    samples = torch.randn(4, 64)[classes] * (1 + classes[:, None]) + torch.randn(100, 64) * 0.5
    for order in (torch.arange(100), torch.arange(100).view(4, 25).T.flatten()):
        held = classes[order][hold_out(sketch(samples[order]))].bincount(minlength=4)
        assert 3 <= held.min() <= held.max() <= 9


def test_a_huge_first_token_does_not_make_passages_look_like_copies():
    passages = torch.randn(20, 4, 16)
    passages[:, 0] += 1000
    unseen = hold_out_pieces(passages)
    assert torch.equal(unseen.any(1), unseen.all(1))
    assert unseen[:, 0].sum() == 5
    copies = hold_out_pieces(passages[:1] + torch.randn(20, 4, 16) * 0.01)
    assert copies[:, -1].all()
    assert not copies[:, :-1].any()


def test_a_fit_that_loses_on_all_samples_together_is_not_kept():
    net, batches = with_an_outlier(), data(4)
    prepared = calibrated(net, batches)
    samples = Samples(GraphIndex(prepared), Batches(prepared, batches, once=False))
    before, is_unseen = torch.rand(16) + 1, torch.cat(samples.unseen)
    assert ranges._judged({0: (0, 1)}, samples, before, before / 9).ranges
    outcome = ranges._judged({0: (0, 1)}, samples, before, before.where(is_unseen, 90) / 9)
    assert not outcome.ranges
    assert "on all samples together" in outcome.outcome


def test_a_scalar_output_beside_the_logits_leaves_the_samples_apart():
    net, batches = with_an_outlier(lambda m, y: (y, y.abs().mean())), data(2, (16, 8, 16))
    prepared = calibrated(net, batches)
    before = figure(net, prepared, batches, lambda y: y[0])
    assert figure(net, fit_ranges(prepared, batches), batches, lambda y: y[0]) > before + 8


def test_labels_alone_and_a_nan_get_their_own_messages():
    batches = data(4)
    with pytest.warns(UserWarning, match="only integer outputs.*logits"):
        fit_ranges(calibrated(with_an_outlier(lambda m, y: y.argmax(-1)), batches), batches)
    with pytest.raises(ValueError, match="Batch 2 of batches holds a NaN"):
        fit_ranges(calibrated(with_an_outlier(), batches), [batches[0], batches[1] * torch.nan])


@pytest.mark.parametrize("factor", [1, 0.1])
def test_a_symmetric_range_at_eps_is_simulated_as_it_will_be_converted(factor):
    observer, x = MinMaxObserver(torch.int8, torch.per_tensor_symmetric, eps=0.01), torch.randn(99)
    observer(x * 0.3)
    learned = LearnedRange(observer, ANY, holds_a_mask=False)
    learned.log_factors.fill_(math.log(factor))
    set_range(observer, *learned.final())
    torch.testing.assert_close(learned(x), as_converted(observer, None)(x))
