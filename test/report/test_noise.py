"""Each group's noise at the output, the remedy, and batches as people have them."""

import collections
import copy
import json
import math
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchao.quantization.pt2e import PerChannelMinMaxObserver

from harness.judges.sides import centred_snr, export, snr
from harness.judges.sweep import sweep
from harness.models.graphs import (
    INT8,
    Builder,
    ByFunction,
    annotate,
    annotate_all,
    annotate_sharing,
    every_op,
)
from harness.models.small import Net
from torchao_pt2e_fix import Options, convert_pt2e, explain, prepare_pt2e
from torchao_pt2e_fix.observing.rounding import Rounder


def sample(seed, rows=64):
    return torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))


def outlier_net():
    """Eight layers. One channel of the fourth's result is huge, and the fifth ignores it."""
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))
    layers[3].bias.data[0], layers[4].weight.data[:, 0] = 300, 0

    def step(m, x):
        for at, layer in enumerate(m.layers):
            x = layer(x) if at in (3, 4) else layer(x).tanh() + x
        return x

    return Net(step, layers=layers)


def calibrated(net, quantizer=None, batch=None, **options):
    batch = batch or (sample(0),)
    model = prepare_pt2e(
        export(net, *batch), quantizer or every_op(INT8), options=Options(**options)
    )
    model(*batch)
    return model


def test_the_ranking_and_the_decibels_are_those_of_a_sweep_and_of_the_converted_model():
    net, batches = outlier_net(), [(sample(1),), (sample(2),)]
    model = calibrated(net)
    before = copy.deepcopy(model.state_dict()), model.code, torch.get_rng_state().tolist()
    report = explain(model, inputs=iter(batches))
    torch.testing.assert_close(model.state_dict(), before[0], atol=0, rtol=0)
    assert (model.code, torch.get_rng_state().tolist()) == before[1:]
    assert all(parameter.grad is None for parameter in model.parameters())
    truth = sweep(model, batches)
    top = sorted(truth, key=truth.get, reverse=True)
    assert [entry.group.observer for entry in report.noise[:10]] == top[:10]
    assert sum(entry.share for entry in report.noise) == pytest.approx(1)
    for entry in report.noise:
        expected = truth[entry.group.observer] / sum(truth.values())
        assert entry.share == pytest.approx(expected, rel=0.02 if entry.measured else 2)
    assert not report.noise[-1].measured
    assert (report.batches, report.samples) == (2, 128)
    converted = convert_pt2e(model)
    results = [torch.cat([each(*batch) for batch in batches]) for each in (net, converted)]
    assert report.sqnr == pytest.approx(snr(*results), abs=0.01)
    lines = str(report).splitlines()
    assert lines[0] == f"Output: {centred_snr(*results):.1f} dB, on 128 inputs in 2 batches."
    first = lines.index("The noisiest groups:") + 1
    assert "layers.3, activation: fit_ranges" in lines[first]
    assert "rounding of" in lines[first + 1]


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("scheme", [torch.per_channel_symmetric, torch.per_channel_affine])
def test_channels_are_rounded_with_the_bits_of_the_converted_model(axis, scheme):
    observer = PerChannelMinMaxObserver(axis, torch.int8, scheme, quant_min=-128, quant_max=127)
    seen = sample(0).view(4, 16, 8) * torch.logspace(-2, 2, 8) + 1
    observer(seen)
    rounder = Rounder(observer, Builder().input(), 0)
    beyond = seen.clone()
    beyond[1, 2, 3] = 1e3
    assert all(torch.equal(rounder(x), rounder.ops(x)) for x in (seen, beyond))
    assert rounder.clipping(seen) is None
    assert rounder.clipping(beyond).nonzero().tolist() == [[1, 2, 3]]


def test_without_inputs_or_without_noise_it_says_that_nothing_was_measured():
    model = calibrated(outlier_net())
    for report in (explain(model), explain(model, inputs=[sample(1)], noise=False)):
        assert report.sqnr is report.noise is None
        for text in (str(report), report.to_html()):
            assert "Precision was not measured" in text
            assert "Findings: none" not in text
        with pytest.raises(ValueError, match="inputs=batches"):
            report.suggest_float(20)


def test_copies_are_calibrated_if_there_are_no_scales():
    model = prepare_pt2e(export(outlier_net(), sample(1)), every_op(INT8))
    report = explain(model, inputs=[sample(1)])
    assert all(group.observer.min_val.isinf() for group in report.groups)
    model(sample(1))
    assert explain(model, inputs=[sample(1)]).sqnr == report.sqnr


@pytest.mark.parametrize(("factor", "cause"), [(0.9, "rounding"), (4, "clipping")])
def test_the_cause(factor, cause):
    model = calibrated(Net(lambda m, x: -x))
    assert explain(model, inputs=[sample(0) * factor]).noise[0].cause == cause


def many_groups(last):
    """A quiet group that `last` makes much of, beside twenty that gradients can see."""

    def annotator(nodes):
        for name, node in nodes.items():
            if name.startswith(("sin", "abs")):
                annotate(node, output=INT8)

    net = Net(lambda m, x: sum((x * at).sin() for at in range(1, 21)) + last(x.abs()))
    return explain(calibrated(net, ByFunction(annotator)), inputs=[sample(0)])


def test_a_group_that_alone_gives_nan_comes_first():
    report = many_groups(lambda x: x.detach() / x.detach())
    worst = report.noise[0]
    assert (worst.site.name, worst.sqnr, report.sqnr) == ("abs_1", -math.inf, -math.inf)
    document = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert document["non_finite"]
    assert "no signal left" in str(report).splitlines()[0]
    assert "output holds NaN." in str(report)


def test_a_group_that_the_first_order_misses_is_found():
    worst = many_groups(lambda x: (x * 50).floor()).noise[0]
    assert (worst.site.name, worst.measured) == ("abs_1", True)
    assert worst.share > 0.9


def overwrites_what_backward_needs(m, x):
    h = (x * 2).exp()
    return h.mul_(2) + 1


@pytest.mark.parametrize("step", [lambda m, x: (x * 2).long(), overwrites_what_backward_needs])
def test_a_model_with_no_gradient_is_measured_by_forward_passes(step):
    model = calibrated(Net(step), ByFunction(lambda nodes: annotate_all(nodes["mul"])))
    report, truth = explain(model, inputs=[sample(0)]), sweep(model, [(sample(0),)])
    assert all(entry.measured for entry in report.noise)
    assert math.isfinite(report.sqnr)
    shares = [truth[entry.group.observer] / sum(truth.values()) for entry in report.noise]
    assert [entry.share for entry in report.noise] == pytest.approx(shares, abs=1e-3)


def test_a_model_with_state_is_measured_in_inference_mode_too():
    net = Net(lambda m, x: m.total.add_(x) * 2, total=torch.zeros(64, 8))
    model = calibrated(net, ByFunction(lambda nodes: annotate_all(nodes["mul"])))
    with torch.inference_mode():
        assert explain(model, inputs=[-sample(0), sample(0) / 2]).sqnr > 30


def test_suggest_float_gives_a_short_list_and_its_true_decibels():
    net, x = outlier_net(), sample(1)
    report = explain(calibrated(net), inputs=[x])
    suggestion = report.suggest_float(target_db=report.sqnr + 12)
    assert suggestion.reached
    assert set(suggestion) == {"linear_3", "linear_4"}
    assert "64 inputs" in str(suggestion)
    assert "6 of 8 convs and linears" in str(suggestion)
    treated = calibrated(net, keep_float=suggestion)
    again = explain(treated, inputs=[x]).suggest_float(target_db=0)
    assert again == suggestion
    assert "already" in again.note
    assert centred_snr(net(x), convert_pt2e(treated)(x)) == pytest.approx(suggestion.sqnr, abs=0.1)
    assert copy.deepcopy(report).suggest_float(report.sqnr + 12) == suggestion
    with pytest.raises(ValueError, match="unpickled"):
        pickle.loads(pickle.dumps(report)).suggest_float(20)


def test_many_batches_get_fewer_backward_passes_each():
    def reads_of_saved_tensors(batches):
        reads = []
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: reads.append(1) or x):
            explain(model, inputs=map(sample, range(batches)))
        return len(reads)

    model = calibrated(outlier_net())
    one = reads_of_saved_tensors(1)
    assert one
    assert (reads_of_saved_tensors(2), reads_of_saved_tensors(8)) == (2 * one, 4 * one)


def test_pruning_gives_up_when_every_op_is_needed():
    def annotator(nodes):
        for node in (node for name, node in nodes.items() if name.startswith("sin")):
            annotate(node, output=INT8)

    def count(module, _):
        passes.append(isinstance(module, torch.fx.GraphModule))

    net = Net(lambda m, x: torch.cat([(x * (1 + at / 10)).sin() for at in range(40)]))
    report, passes = explain(calibrated(net, ByFunction(annotator)), inputs=[sample(0)]), []
    with nn.modules.module.register_module_forward_pre_hook(count):
        suggestion = report.suggest_float(report.outputs["output"] + 6)
    assert suggestion.reached
    assert len(suggestion) > 25
    assert 4 < sum(passes) < 16


def test_a_target_out_of_reach():
    report = explain(calibrated(outlier_net()), inputs=[sample(1)])
    suggestion = report.suggest_float(150)
    assert not suggestion.reached
    assert suggestion.sqnr > report.outputs["output"] + 20
    assert "This falls short" in str(suggestion)
    assert "150 dB is out of reach" in str(suggestion)


@pytest.mark.parametrize(("gain", "words"), [(1e4, "helps the output"), (1e-4, "gains nothing")])
def test_isolation_is_checked_against_the_output(gain, words):
    def annotator(nodes):
        annotate_sharing(nodes["cat"])
        annotate(nodes["neg"], {nodes["neg"].args[0]: INT8})

    net, batch = Net(lambda m, x, y: (torch.cat([x, y]), -y * gain)), (sample(0) * 100, sample(1))
    suggestion = explain(
        calibrated(net, ByFunction(annotator), batch), inputs=[batch]
    ).suggest_isolation()
    assert suggestion == ["cat"]
    assert words in str(suggestion)
    converted = convert_pt2e(calibrated(net, ByFunction(annotator), batch, isolate=suggestion))
    results = [torch.cat(each(*batch)) for each in (net, converted)]
    assert suggestion.sqnr == pytest.approx(snr(*results), abs=0.1)


class TwoInputs(nn.Module):
    def forward(self, x, mask):
        return {"nested": [x * mask, (x.argmax(), None)], "other": -x}


X, MASK, LABEL = sample(0, 4), sample(1, 4), torch.arange(4)


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize(
    "batch",
    [
        {"mask": MASK, "x": X, "labels": LABEL},
        collections.UserDict(x=X, mask=MASK),
        ({"x": X, "mask": MASK}, LABEL),
        (X, MASK, LABEL),
        [(X, MASK), LABEL],
        ((X,), {"mask": MASK}),
        ((), {"x": X, "mask": MASK}),
    ],
)
def test_batches_as_people_have_them(batch, by_keyword):
    args, kwargs = ((X,), {"mask": MASK}) if by_keyword else ((X, MASK), {})
    model = prepare_pt2e(torch.export.export(TwoInputs(), args, kwargs).module(), every_op(INT8))
    assert 30 < explain(model, inputs=[batch]).sqnr == explain(model, inputs=[(X, MASK)]).sqnr


def test_a_batch_need_not_repeat_what_export_has_fixed():
    class Flagged(nn.Module):
        def forward(self, x, cache=None, negate=False):
            return -x if negate else x * 2

    program = torch.export.export(Flagged(), (), {"x": X, "cache": None, "negate": True})
    assert explain(prepare_pt2e(program.module(), every_op(INT8)), inputs=[{"x": X}]).sqnr > 30


def test_without_noise_a_generators_batches_are_not_kept():
    alive = []

    def batches():
        for seed in range(5):
            assert sum(ref() is not None for ref in alive) <= 1
            alive.append(weakref.ref(x := sample(seed)))
            yield x

    assert explain(calibrated(outlier_net()), inputs=batches(), noise=False).batches == 5


def test_a_model_that_takes_one_dict():
    model = prepare_pt2e(export(Net(lambda m, d: d["x"] * 2), {"x": X}), every_op(INT8))
    batches = [{"x": X, "label": LABEL}, ({"x": X},), ({"x": X}, LABEL)]
    assert explain(model, inputs=batches).batches == 3


def test_a_labelled_data_loader_and_its_short_last_batch():
    model = prepare_pt2e(export(Net(lambda m, x: -x.view(32)), X), every_op(INT8))
    data = TensorDataset(sample(0, 10), torch.arange(10))
    assert explain(model, inputs=DataLoader(data, 4, drop_last=True)).samples == 8
    with pytest.raises(ValueError, match=r"batch 3.*\(2, 8\).*short last batch.*drop_last=True"):
        explain(model, inputs=DataLoader(data, 4))
    for batch in [(X, MASK), (X, LABEL, LABEL)]:
        with pytest.raises(TypeError, match="Batch 1 of inputs is ambiguous"):
            explain(model, inputs=[batch])


def test_an_observer_that_cannot_be_simulated_costs_only_the_noise():
    model = calibrated(Net(lambda m, x: -x))
    model.activation_post_process_0.handle = (x for x in "cannot be copied")
    report = explain(model, inputs=[sample(0)])
    assert [f.kind for f in report.findings] == ["not-simulated"]
    assert report.losses == []
