"""`calibrate` against a plain loop, and on bad batches."""

import copy
import inspect
import math

import pytest
import torch
from torch import nn
from torchao.quantization import pt2e

from harness.judges.fingerprint import describe
from harness.judges.sides import OURS, export, observers_of, snr
from harness.models.attention import Attention
from harness.models.graphs import INT8, QAT_INT8, ByFunction, annotate_all, built_by, every_op
from harness.models.small import Net
from torchao_pt2e_fix import calibrate, convert_pt2e, explain

HISTOGRAM = built_by(pt2e.HistogramObserver)
SPECS = {
    "min-max": INT8,
    "histogram": HISTOGRAM,
    "moving": built_by(pt2e.MovingAverageMinMaxObserver),
    "fake quantize": QAT_INT8,
    "fused": built_by(pt2e.FusedMovingAvgObsFakeQuantize),
}


def batches(count=4):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(3, 4, generator=generator) * (at + 1) for at in range(count)]


def prepared(net, spec=INT8, inputs=None):
    is_qat = "Fake" in str(spec.observer_or_fake_quant_ctr)
    return OURS.prepare(export(net, *(inputs or batches(1))), every_op(spec), is_qat)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Softmax(-1))


def check_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


def check_like_a_loop(model, inputs):
    looped, before = copy.deepcopy(model), describe(model)
    for batch in inputs:
        looped(*batch)
    check_same_state(calibrate(model, iter(inputs)), looped)
    assert [describe(model)[part] for part in ("code", "sharing")] == [
        before["code"],
        before["sharing"],
    ]


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_without_masks_the_state_is_a_plain_loops(spec):
    model = prepared(mlp(), spec)
    check_like_a_loop(model, [(x,) for x in batches()])
    with torch.no_grad():
        model.get_parameter("0.weight").mul_(3)  # Now a moving average has some way to go.
    check_like_a_loop(model, [(x,) for x in batches()])


@pytest.mark.parametrize(
    ("name", "looks"), [("min-max", 1), ("fake quantize", 1), ("histogram", 4)]
)
def test_a_weight_is_observed_once_if_that_is_enough(name, looks):
    model, seen = prepared(nn.Linear(4, 2), SPECS[name]), []
    for observer in observers_of(model):
        observer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    calibrate(model, batches())
    assert (seen.count((2, 4)), seen.count((3, 4))) == (looks, 4)


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, mask: (m.fc(x) + mask).tanh(),
        lambda m, x, mask: ((h := m.fc(x) + mask).softmax(-1), h),
        lambda m, x, mask: (m.fc(x + mask) + x).softmax(-1),
    ],
    ids=["no softmax", "another reader", "through a layer"],
)
def test_large_negative_values_that_are_needed_stay(step):
    inputs = [(x, torch.full((3, 4), -1e4).triu(1)) for x in batches()]
    check_like_a_loop(prepared(Net(step, fc=nn.Linear(4, 4)), inputs=inputs[0]), inputs)


@pytest.mark.parametrize("spec", [INT8, QAT_INT8])
def test_a_masked_score_is_seen_just_below_the_others(spec):
    net = Attention("added input", -math.inf)
    model = calibrate(prepared(net, spec, net.batch(0)), [net.batch(0)])
    lows = [float(x) for key, x in model.state_dict().items() if key.endswith("min_val")]
    assert -40 < min(lows) < -16


def test_a_mask_for_fused_attention():
    def step(m, x, keep):
        return nn.functional.scaled_dot_product_attention(x, x, x, (1 - keep) * -1e9)

    inputs = batches(1)[0][None], torch.ones(3, 3).tril()
    model = calibrate(prepared(Net(step), inputs=inputs), [inputs])
    lows = [float(x) for key, x in model.state_dict().items() if key.endswith("min_val")]
    assert -101 < min(lows) < -16


def test_written_buffers_and_inputs_keep_their_values():
    net = Net(lambda m, x: m.total.add_(x.mul_(2)) * 1, total=torch.zeros(3, 4))
    with pytest.warns(UserWarning, match="written-state"):
        model, inputs = prepared(net), batches()
    calibrate(model, inputs)
    assert not model.total.any()
    assert all(map(torch.equal, inputs, batches()))
    assert observers_of(model)[-1].max_val == torch.stack(inputs).cumsum(0).max() * 2


class Logarithm(nn.Module):
    def forward(self, x):
        h = (x + 50).log()
        return h.sum(0) * 2


@pytest.mark.parametrize("spec", [INT8, HISTOGRAM, SPECS["moving"]])
@pytest.mark.parametrize("bad", [-50.0, -60.0], ids=["inf", "NaN"])
def test_a_bad_batch_is_named_and_undone(spec, bad):
    model, inputs = prepared(Logarithm(), spec), batches()
    expected = calibrate(copy.deepcopy(model), inputs[:2])
    inputs[2][0, 0], line = bad, inspect.getsourcelines(Logarithm.forward)[1] + 1
    with pytest.raises(ValueError, match=rf"Batch 3 .*first at log \[aten.log.*py:{line}\]"):
        calibrate(model, inputs)
    check_same_state(model, expected)
    convert_pt2e(model)


PER_CHANNEL = built_by(pt2e.PerChannelMinMaxObserver, qscheme=torch.per_channel_affine, ch_axis=0)


@pytest.mark.parametrize("spec", [PER_CHANNEL, QAT_INT8, SPECS["fused"]])
def test_a_nan_in_the_first_batch_is_traced_through_ops_in_float(spec):
    net = Net(lambda m, x: m.fc.weight.abs()[:3] + x.cumsum(0).sin(), fc=nn.Linear(4, 4))
    quantizer = ByFunction(lambda nodes: [annotate_all(nodes[x], spec) for x in ("abs_1", "add")])
    model = OURS.prepare(export(net, *batches(1)), quantizer)
    fresh = copy.deepcopy(model)
    with pytest.raises(ValueError, match="Batch 1 .*first at inputs_0 .*fix that input"):
        calibrate(model, [torch.full((3, 4), math.nan)])
    check_same_state(model, fresh)


def test_batches_that_do_not_fit_and_models_that_are_not_prepared():
    model = prepared(Net(lambda m, x: x.view(12) * 2))
    with pytest.raises(ValueError, match="batches gave no batches"):
        calibrate(model, iter([]))
    with pytest.raises(ValueError, match="batch 2 of batches.*short last batch.*drop_last"):
        calibrate(model, [torch.ones(3, 4), torch.full((2, 4), 9.0)])
    assert observers_of(model)[0].max_val == 1
    with pytest.raises(ValueError, match="Call calibrate before convert_pt2e"):
        calibrate(convert_pt2e(model), batches())
    with pytest.raises(TypeError, match="calibrate takes the result of prepare_pt2e"):
        calibrate(mlp(), batches())


def test_a_histogram_keeps_every_count_of_a_bfloat16_tensor():
    x = torch.randn(2000, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    model = calibrate(prepared(nn.Tanh(), HISTOGRAM, (x,)), [x])
    assert [observer.histogram.sum() for observer in observers_of(model)] == [x.numel()] * 2


def test_no_progress_bar_without_a_terminal(capsys):
    explain(calibrate(prepared(mlp()), batches()), inputs=batches())
    assert capsys.readouterr() == ("", "")


def masked_softmax(data, mask):
    return Net(lambda m, x: (data(x) + m.mask).softmax(-1), mask=torch.full((3, 4), mask).triu(1))


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.parametrize(
    "net",
    [
        masked_softmax(lambda x: x - 150, 0.0),
        masked_softmax(lambda x: x * 300, 0.0),
        masked_softmax(lambda x: x * 300, -100.0),
        masked_softmax(lambda x: x + x.new_tensor([[0.0], [-150], [0]]), 0.0),
        Net(lambda m, x: (x.sigmoid() * -100 + 1).softmax(-1)),
        Net(lambda m, x: (e := (x + m.far).exp()) * e.sum(-1, True), far=torch.eye(3, 4) * -1e4),
    ],
    ids=["offset", "scale", "too shallow", "a row far below", "a negative factor", "no softmax"],
)
def test_data_that_looks_like_a_mask_is_seen_as_it_is(net, spec):
    check_like_a_loop(prepared(net, spec), [(x,) for x in batches()])


def lowest(model):
    return min(float(x.min()) for key, x in model.state_dict().items() if key.endswith("min_val"))


def test_a_mask_is_raised_at_any_offset_unless_masks_is_false():
    model = prepared(masked_softmax(lambda x: x - 60, -1e4))
    looped, inputs = copy.deepcopy(model), batches()
    for x in inputs:
        looped(x)
    check_same_state(calibrate(copy.deepcopy(model), inputs, masks=False), looped)
    assert lowest(looped) < -1e4
    assert -100 < lowest(calibrate(model, inputs)) < -70


@pytest.mark.parametrize("padded", [0, 1])
def test_a_moving_average_keeps_its_floor_over_batches_with_no_mask(padded):
    net, x = Net(lambda m, x, mask: (x + mask).softmax(-1)), batches(1)[0]
    inputs = [(x, torch.full((3, 4), -1e4 * (at == padded)).triu(1)) for at in range(200)]
    model = calibrate(prepared(net, SPECS["moving"], inputs[0]), inputs)
    assert convert_pt2e(model)(*inputs[padded]).triu(1).max() == 0


def buckets(m, x):
    n = torch.arange(5)
    return m.table(torch.where(n < 2, n, ((n.float() / 2).log() / 2.77 * 6).long())).sum(0) + x


@pytest.mark.filterwarnings("ignore:torch.inf detected")
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_an_inf_in_a_branch_that_is_not_taken_is_no_reason_to_refuse(spec):
    net = Net(buckets, table=nn.Embedding(8, 4))
    model, x = prepared(net, spec), batches(1)[0]
    if spec is HISTOGRAM:
        check_like_a_loop(copy.deepcopy(model), [(x,)] * 2)
    assert snr(net(x), convert_pt2e(calibrate(model, [x, x]))(x)) > 30
    with pytest.raises(ValueError, match="first at inputs_0"):
        calibrate(prepared(net, spec), [x / 0])


def test_an_inf_that_would_ruin_a_scale_is_refused_though_the_result_is_finite():
    model = prepared(masked_softmax(lambda x: x, -math.inf))
    with pytest.raises(ValueError, match="Batch 1 gives a NaN or an inf, first at mask"):
        calibrate(model, batches(), masks=False)


def test_an_observer_finds_the_model_as_it_is_in_a_loop():
    model, seen = prepared(masked_softmax(lambda x: x, -1e4)), []
    parts = dict(model.named_modules())
    observers_of(model)[0].register_forward_pre_hook(
        lambda *_: seen.append(dict(model.named_modules()) == parts)
    )
    model.register_forward_pre_hook(lambda *_: seen.append("called"))
    calibrate(model, batches(2))
    assert seen == ["called", True] * 2
    assert "forward" not in vars(model)
