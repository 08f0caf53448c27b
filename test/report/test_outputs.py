"""Each output's own figure, the sums of the noise, and any iterable of batches."""

import json

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import HistogramObserver
from tqdm import tqdm

from harness.judges.sides import centred_snr, export, snr
from harness.models.graphs import (
    INT8,
    ByFunction,
    annotate,
    annotate_all,
    annotate_sharing,
    built_by,
    every_op,
)
from harness.models.small import Net
from torchao_pt2e_fix import calibrate, convert_pt2e, explain, prepare_pt2e
from torchao_pt2e_fix.compat.observers import cache_qparams
from torchao_pt2e_fix.report.simulating import segments


def sample(seed, rows=64):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))


def with_fc(step, **parts):
    torch.manual_seed(0)
    return Net(step, fc=nn.Linear(4, 4), **parts)


def calibrated(net, quantizer=None):
    return calibrate(prepare_pt2e(export(net, sample(0)), quantizer or every_op(INT8)), [sample(0)])


def kinds(report):
    return [finding.kind for finding in report.findings]


def written(m, x):
    h = m.fc(x)
    h[:, 3] = -1e4
    return h


FILLS = {
    "masked_fill": lambda m, x: m.fc(x).masked_fill(torch.arange(4) == 3, -1e4),
    "then scaled": lambda m, x: m.fc(x).masked_fill(torch.arange(4) == 3, -1e4) / 0.7,
    "where": lambda m, x: torch.where(torch.arange(4) == 3, torch.full_like(x, -1e4), m.fc(x)),
    "pad": lambda m, x: nn.functional.pad(m.fc(x)[:, :3], (0, 1), value=-1e4),
    "a write": written,
}


@pytest.mark.filterwarnings("ignore::torchao_pt2e_fix.AnnotationWarning")
@pytest.mark.parametrize("step", FILLS.values(), ids=FILLS)
def test_filled_entries_are_no_signal(step):
    net, x = with_fc(step), sample(1) * 5
    model = calibrated(net, ByFunction(lambda nodes: annotate_all(nodes["linear"])))
    report, expected = explain(model, inputs=[x]), net(x)
    given = convert_pt2e(model)(x)
    assert report.outputs == {
        "output": pytest.approx(centred_snr(expected[:, :3], given[:, :3]), abs=0.01)
    }
    assert report.sqnr == pytest.approx(snr(expected, given), abs=0.01)
    assert str(report).startswith(f"Output: {report.outputs['output']:.1f} dB")
    assert report.sqnr > 60


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: torch.cat([m.fc(x).clamp(max=0.1), m.fc(x) - 50], 1),
        lambda m, x: m.fc(x).sign() * 100 + m.fc(x),
        lambda m, x: (m.fc(x) * 2 + x[:, :1].sign() * m.units).log_softmax(-1),
        lambda m, x: m.fc(x) - 290,
    ],
    ids=["two tensors", "two modes", "sure log-probabilities", "all far below zero"],
)
def test_low_entries_that_are_no_mask_are_signal(step):
    net, x = with_fc(step, units=torch.tensor([24.0, 0, 0, 0])), sample(1)
    report = explain(model := calibrated(net), inputs=[x])
    truth = centred_snr(net(x), convert_pt2e(model)(x))
    assert report.outputs == {"output": pytest.approx(truth, abs=0.01)}


@pytest.mark.parametrize("rows", [[64], [1] * 64, [40, 24], [1]], ids=len)
def test_the_signal_does_not_depend_on_how_the_inputs_are_batched(rows):
    net = with_fc(lambda m, x: m.fc(x) + m.offset, offset=torch.arange(4.0))
    exported = export(net, sample(0), dynamic_shapes=(({0: torch.export.Dim("batch")},),))
    model = calibrate(prepare_pt2e(exported, every_op(INT8)), [sample(0)])
    x = sample(1, sum(rows))
    report = explain(model, inputs=x.split(rows))
    expected, given = net(x), convert_pt2e(model)(x)
    pair = (expected, given) if len(x) > 1 else (expected[0], given[0])
    assert report.outputs["output"] == pytest.approx(centred_snr(*pair), abs=0.01)


def test_a_quiet_channel_of_one_tensor_is_not_erased():
    net = with_fc(lambda m, x: m.fc(x).sigmoid() * m.units, units=torch.tensor([2e3, 2e3, 2, 2]))
    assert "erased" not in kinds(explain(calibrated(net), inputs=[sample(1)]))


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_huge_fill_in_a_range_is_a_finding_but_wide_data_is_not(is_filled):
    net = with_fc(FILLS["masked_fill"] if is_filled else lambda m, x: m.fc(x).abs() * -1e9)
    assert ("mask-range" in kinds(explain(calibrated(net), inputs=[sample(1)]))) == is_filled


def test_any_iterable_gives_the_lists_figure():
    batches = [sample(seed) * size for seed, size in enumerate([9, 5, 0.5])]

    def refilled():
        buffer = torch.empty(64, 4)
        for batch in batches:
            yield buffer.copy_(batch)

    model = calibrated(with_fc(lambda m, x: m.fc(x)))
    expected = explain(model, inputs=batches).sqnr
    for inputs in (refilled(), tqdm(iter(batches), disable=True), tqdm(refilled(), disable=True)):
        assert explain(model, inputs=inputs).sqnr == expected < 10


def decoder(name="down"):
    """In each of three layers, one channel of `down` is huge and then taken away again."""

    def block(m, x):
        return x + (getattr(m, name)(m.up(x).relu_()) - m.offset).tanh()

    torch.manual_seed(0)
    layers = []
    for size in (20.0, 80.0, 20.0):
        offset, down = torch.tensor([size, 0, 0, 0]), nn.Linear(4, 4)
        down.bias.data += offset
        layers.append(Net(block, up=nn.Linear(4, 4), offset=offset, **{name: down}))
    return Net(lambda m, x: m.layers(x), layers=nn.Sequential(*layers))


def linears(nodes):
    for name in filter(lambda name: name.startswith("linear"), nodes):
        annotate_all(nodes[name])


def test_the_noise_is_summed_by_module_and_by_kind():
    report = explain(calibrated(decoder(), ByFunction(linears)), inputs=[sample(1)])
    by_kind, by_layer = report.noise_by_kind(), report.noise_by_module()
    assert by_kind[0].name == "linear in layers.*.down"
    assert by_kind[0].share > 0.9
    assert by_layer[0].name == "layers.1"
    assert len(by_layer) == 3
    assert [(x.name, x.groups) for x in report.noise_by_module(1)] == [
        ("layers", len(report.noise))
    ]
    assert report.noise_by_module(3)[0].name == "layers.1.down"
    assert sum(x.share for x in by_kind) == pytest.approx(sum(x.share for x in by_layer)) == 1
    assert f"- {by_kind[0]}\n" in str(report)
    assert "% layers.1.down\n" in report.to_text(depth=3)
    document = json.loads(report.to_json(depth=3))
    assert document["noise_by_module"] == list(map(vars, report.noise_by_module(3)))
    assert document["noise_by_kind"] == list(map(vars, by_kind))
    with pytest.raises(ValueError, match="depth counts"):
        report.noise_by_module(0)


@pytest.mark.parametrize("gain", [1e-3, 1e3])
def test_a_sharing_loss_is_listed_first_only_if_it_costs_something(gain):
    def annotator(nodes):
        annotate_sharing(nodes["cat"])
        annotate(nodes["neg"], {nodes["neg"].args[0]: INT8})

    def step(m, x):
        narrow = x.sin() / 50
        return torch.cat([x, narrow])[:64] + -narrow * gain

    report = explain(calibrated(Net(step), ByFunction(annotator)), inputs=[sample(0)])
    assert report.losses[0].bits > 6
    assert ("div loses" in str(report)) == ("precision-loss" in kinds(report)) == (gain > 1)
    assert ('id="harmless"' in report.to_html()) == (gain < 1)


def test_segments_give_the_same_ranking_and_hold_less(monkeypatch):
    def ranking_and_saved_tensors():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(1) or x, lambda x: x):
            report = explain(model, inputs=[sample(1, rows=64)])
        return {x.group.index: x.sqnr for x in report.noise}, len(saved)

    model = calibrated(decoder())
    whole, held = ranking_and_saved_tensors()
    monkeypatch.setattr(segments, "FREE_BYTES", 0)
    in_segments, held_in_segments = ranking_and_saved_tensors()
    assert in_segments == pytest.approx(whole)
    assert held_in_segments < held / 2


@pytest.mark.parametrize("seed", range(8))
def test_a_cached_histogram_has_torchaos_scale(seed):
    torch.manual_seed(seed)
    observer = built_by(HistogramObserver).observer_or_fake_quant_ctr()
    observer(torch.randn(10 ** (2 + seed % 4)) ** (1 + seed % 3))
    expected = observer.calculate_qparams()
    assert all(map(torch.equal, cache_qparams(observer).calculate_qparams(), expected))


def test_labels_that_become_floats_are_no_fill():
    def step(m, x):
        h = m.fc(x)
        return torch.cat([h, h.argmax(1, True).float() * 9], 1)

    model = calibrated(with_fc(step), ByFunction(lambda nodes: annotate_all(nodes["linear"])))
    report, x = explain(model, inputs=[sample(1)]), sample(1)
    truth = centred_snr(with_fc(step)(x), convert_pt2e(model)(x))
    assert report.outputs == {"output": pytest.approx(truth, abs=0.01)}


def test_a_write_to_a_rounded_copy_does_not_stop_the_gradients():
    def step(m, x):
        for _ in range(20):
            x = x + x.sigmoid().add_(-0.4)
        return x

    report = explain(calibrated(Net(step)), inputs=[sample(1)])
    assert not all(entry.measured for entry in report.noise)
