"""The report's figure does not depend on the batching, and its remedies can work."""

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import HistogramObserver

from harness.judges.sides import export
from harness.models.graphs import INT8, ByFunction, annotate, annotate_sharing, built_by, every_op
from harness.models.small import Net
from torchao_pt2e_fix import calibrate, convert_pt2e, explain, prepare_pt2e

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.mark.parametrize("axis", [0, 1])
def test_neither_the_order_nor_the_batching_of_the_inputs_moves_the_figure(axis):
    torch.manual_seed(0)
    net = Net(lambda m, x: m.fc(x).movedim(0, axis), fc=nn.Linear(16, 8))
    samples = (torch.randn(10, 16) + torch.randn(20, 10, 16) * 0.3).flatten(0, 1)  # ten classes
    shapes = {"inputs": ({0: torch.export.Dim.AUTO},)}
    prepared = prepare_pt2e(export(net, samples[:10], dynamic_shapes=shapes), every_op(INT8))
    calibrate(prepared, [samples])
    ways = [samples.split(10), samples[torch.randperm(200)].split(10), samples.split(7), [samples]]
    figures = [explain(prepared, inputs=batches).outputs["output"] for batches in ways]
    assert figures == pytest.approx(figures[:1] * 4, abs=0.01)


def test_only_a_short_later_batch_is_told_to_be_dropped():
    x = torch.randn(4, 8)
    # With torch 2.8 a prepared model has no guards, so the size must matter to the model itself.
    net = Net(lambda m, x: m.fc(x).view(2, 16), fc=nn.Linear(8, 8))
    prepared = prepare_pt2e(export(net, x), every_op(INT8))
    with pytest.raises(ValueError, match="batch 2.*drop_last"):
        calibrate(prepared, [x, x[:3]])
    with pytest.raises(ValueError, match="batch 1.*Give each batch 4 samples"):
        calibrate(prepared, [x[:3], x])


def test_a_loss_that_no_cut_can_undo_does_not_send_people_to_isolate():
    net, x = Net(lambda m, x: torch.cat([x * 100, x.neg()])[4:]), torch.randn(4, 8)
    quantizer = ByFunction(lambda nodes: annotate_sharing(nodes["cat"]))
    report = explain(calibrate(prepare_pt2e(export(net, x), quantizer), [x]), inputs=[x])
    (finding,) = [x for x in report.findings if x.kind == "precision-loss"]
    assert "isolate cannot cut it" in finding.message
    assert not report.suggest_isolation()


def test_more_data_is_advised_only_for_inputs_beyond_those_of_calibration():
    torch.manual_seed(0)
    x = torch.randn(1024, 1024)
    x[0, 0] = 20  # A histogram clips this on purpose.
    spec = built_by(HistogramObserver)
    quantizer = ByFunction(lambda nodes: annotate(nodes["neg"], output=spec))
    prepared = calibrate(prepare_pt2e(export(Net(lambda m, x: x.neg()[:, 0]), x), quantizer), [x])
    same, larger = (explain(prepared, inputs=[y]).noise[0] for y in (x, x * 50))
    assert (same.cause, same.next_step) == ("clipping", "fit_ranges")
    assert (larger.cause, larger.next_step) == ("clipping", "calibrate on more data")


@pytest.mark.parametrize("expands", [False, True])
def test_the_weights_are_what_convert_stores_and_a_constant_that_grows_is_a_finding(expands):
    def step(m, x):
        return m.fc(x + (m.token.expand(x.shape) if expands else m.token))

    def annotator(nodes):
        annotate(nodes["add"], dict.fromkeys(nodes["add"].args, INT8))

    net, x = Net(step, fc=nn.Linear(8, 8), token=torch.randn(1, 8)), torch.randn(512, 8)
    prepared = calibrate(prepare_pt2e(export(net, x), ByFunction(annotator)), [x])
    report = explain(prepared)
    stored = sum(x.nbytes for x in convert_pt2e(prepared).state_dict().values())
    assert sum(report.weights.by_dtype.values()) == stored
    assert ("constant-grows" in [finding.kind for finding in report.findings]) == expands


@pytest.mark.parametrize("rows", [2, 999])
def test_a_table_that_is_most_of_the_file_gets_advice(rows):
    net, ids = nn.Sequential(nn.Embedding(rows, 16), nn.Linear(16, 16)), torch.arange(2)
    quantizer = ByFunction(lambda x: annotate(x["linear"], {x["linear"].args[1]: INT8}))
    advice = explain(prepare_pt2e(export(net, ids), quantizer)).advice
    assert ("EmbeddingQuantizer" in advice) == ("int32" in advice) == (rows == 999)
