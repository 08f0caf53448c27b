"""`suggest_widening`, and what the report says of sizes, floors and odd models."""

import collections
import json
import math

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantizer import SharedQuantizationSpec

from harness.judges.sides import centred_snr, export, snr
from harness.models.graphs import (
    INT8,
    INT16,
    ByFunction,
    annotate,
    aten,
    built_by,
    derived,
    every_op,
)
from harness.models.small import Net
from torchao_pt2e_fix import MixedQuantizer, calibrate, convert_pt2e, explain, prepare_pt2e
from torchao_pt2e_fix.compat.flow import prepares_bodies_of

X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
WEIGHTS = built_by(MinMaxObserver, qscheme=torch.per_tensor_symmetric, quant_min=-127)
WIDE = built_by(MinMaxObserver, INT16, qscheme=torch.per_tensor_symmetric)


def layers(spec, with_bias=False):
    def annotator(nodes):
        every_op(spec).function(nodes)
        for node in (x for x in nodes.values() if x.target is aten.linear.default):
            x, weight, bias = node.args
            of_bias = derived((x, node), (weight, node)) if with_bias else None
            annotate(node, {x: spec, weight: WEIGHTS, bias: of_bias}, spec)

    return ByFunction(annotator)


def with_a_huge_channel():
    def step(m, x):
        h = m.b(m.a(x).tanh()) + m.offset
        return m.c((h - m.offset).tanh()).tanh()

    torch.manual_seed(0)
    parts = {name: nn.Linear(16, 16) for name in "abc"}
    return Net(step, **parts, offset=torch.tensor([60.0] + [0] * 15))


def calibrated(net, quantizer, *inputs):
    inputs = inputs or (X,)
    return calibrate(prepare_pt2e(export(net, *inputs), quantizer), [inputs])


def findings(report):
    return {finding.kind: finding for finding in report.findings}


def test_the_list_gives_what_it_promises():
    net = with_a_huge_channel()
    report = explain(calibrated(net, layers(INT8)), inputs=[X])
    advice = report.suggest_widening(30)
    assert report.sqnr < 20
    assert advice.reached
    assert 0 < len(advice) < 6
    model = calibrated(net, MixedQuantizer(layers(INT8), layers(WIDE), widen=advice))
    assert set(advice) <= set(explain(model, inputs=[X]).suggest_widening(20))
    assert centred_snr(net(X), convert_pt2e(model)(X)) == pytest.approx(advice.sqnr, abs=2)
    everywhere = convert_pt2e(calibrated(net, layers(WIDE)))
    assert centred_snr(net(X), everywhere(X)) == pytest.approx(advice.ceiling, abs=2)
    assert str(advice).startswith("widen=[")
    assert 0 < advice.share < 1
    assert f"{advice.share:.0%} of the activations wide" in advice.note


def test_unsigned_activations_stay_affine_and_so_clip_as_before():
    narrow = built_by(MinMaxObserver, dtype=torch.uint8, quant_min=0, quant_max=255)
    wide = built_by(MinMaxObserver, dtype=torch.int32, quant_min=0, quant_max=2**16 - 1)
    net, seen = nn.Tanh(), X.clamp(min=-1)
    ceiling = (
        explain(calibrated(net, every_op(narrow), seen), inputs=[X]).suggest_widening(9).ceiling
    )
    converted = convert_pt2e(calibrated(net, every_op(wide), seen))
    assert snr(net(X), converted(X)) == pytest.approx(ceiling, abs=0.1)


def test_one_tensor_is_widened_before_a_chain_that_is_as_noisy():
    def annotator(nodes):
        for name in ("tanh", "sin"):
            annotate(nodes[name], output=INT8)
        for name in ("clone", "clone_1", "clone_2"):
            shared = SharedQuantizationSpec(nodes[name].args[0])
            annotate(nodes[name], {nodes[name].args[0]: shared}, shared)

    net = Net(lambda m, x: x.tanh().clone().clone().clone() * 1.1 + x.sin())
    report = explain(calibrated(net, ByFunction(annotator)), inputs=[X])
    assert report.noise[0].group.tensors[0] == "tanh"
    assert report.suggest_widening(report.sqnr + 1.5) == ["sin"]


def test_it_says_when_16_bits_everywhere_fall_short():
    report = explain(calibrated(with_a_huge_channel(), layers(INT8)), inputs=[X])
    advice = report.suggest_widening(80)
    assert not advice.reached
    assert advice.sqnr >= advice.ceiling - 0.5 > min(report.outputs.values()) + 3
    assert "This falls short" in advice.note


@pytest.mark.parametrize("remedy, target", [("suggest_widening", 38), ("suggest_float", 42)])
def test_advice_does_not_count_on_errors_that_cancel(remedy, target):
    def step(m, x, y):
        return (x.tanh() - y.tanh()) * 4 + (x.sin() + m.offset - m.offset) + x.cos()

    def annotator(nodes):
        for name in ("tanh", "tanh_1", "add", "cos"):
            annotate(nodes[name], output=INT8)

    net = Net(step, offset=torch.tensor([60.0] + [0] * 15))
    report = explain(calibrated(net, ByFunction(annotator), X, X), inputs=[(X, X)])
    assert {"add"} < set(getattr(report, remedy)(target)) <= {"add", "tanh", "tanh_1"}


@pytest.mark.parametrize("power", [-12, -24])
def test_an_eps_that_floors_the_scale(power):
    spec = built_by(MinMaxObserver.with_args(eps=2.0**power), WIDE)
    found = findings(explain(calibrated(nn.Tanh(), every_op(spec)))).get("scale-floor")
    assert (found and [site.name for site in found.sites]) == (["tanh"] if power == -12 else None)


@pytest.mark.parametrize(
    "spec, power, size",
    [(WIDE, -24, 1e-5), (WIDE, -12, 1e-12), (built_by(MinMaxObserver, dtype=torch.int32), -12, 1)],
    ids=["small already", "too small for any", "a bias"],
)
def test_no_floor_is_reported_where_a_smaller_eps_is_no_cure(spec, power, size):
    limit = torch.iinfo(spec.dtype).max
    observer = MinMaxObserver.with_args(eps=2.0**power)
    spec = built_by(observer, spec, quant_min=-limit, quant_max=limit)
    assert "scale-floor" not in findings(explain(calibrated(nn.Tanh(), every_op(spec), X * size)))


def test_a_ruinous_group_hides_no_other():
    def step(m, x):
        h = x.tanh()
        return h + ((x * 3 - h.clone() * 0 - x * 3) * 1e6).neg()

    report = explain(calibrated(Net(step), every_op(INT8)), inputs=[X])
    assert report.noise[0].sqnr < report.sqnr - 40
    ordinary = [entry for entry in report.noise if 0 < entry.sqnr < math.inf]
    assert ordinary[0].share > 1e-3


def test_the_weights_that_stay_in_float():
    def step(m, tokens):
        h = m.gru(m.lstm(m.table(tokens))[0])[0]
        return m.fc(torch.addmm(m.plain.bias, h, m.plain.weight))

    parts = {"table": nn.Embedding(1000, 8), "lstm": nn.LSTM(8, 8), "gru": nn.GRU(8, 8)}
    net, tokens = Net(step, **parts, plain=nn.Linear(8, 8), fc=nn.Linear(8, 8)), torch.arange(4)
    quantizer = ByFunction(lambda n: annotate(n["linear"], {n["linear"].args[1]: WEIGHTS}))
    report = explain(model := calibrated(net, quantizer, tokens))
    left = [site.op.split(".")[1] for site in findings(report)["left-in-float"].sites]
    assert left == ["embedding", "lstm", "gru", "addmm"]
    sizes = collections.Counter()
    for tensor in convert_pt2e(model).state_dict().values():
        sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
    assert report.weights.by_dtype == json.loads(report.to_json())["weights"]["by_dtype"] == sizes
    assert "Largest in float: table.weight 32.0 kB" in str(report)
    assert "table.weight" in report.to_html()


def test_an_int32_bias_does_not_clip():
    def quantizer(nodes):
        layers(INT8, with_bias=True).function(nodes)
        spec = nodes["linear"].meta["quantization_annotation"].input_qspec_map
        bias = nodes["linear"].args[2]
        spec[bias] = type(spec[bias])(**{**vars(spec[bias]), "quant_min": -(2**31)})

    report = explain(calibrated(nn.Linear(16, 16), ByFunction(quantizer)), inputs=[X])
    assert [entry.cause for entry in report.noise if entry.group.dtype == "int32"] == ["rounding"]


def test_an_edge_to_the_output_is_a_site_with_inputs_too():
    model = calibrated(nn.Tanh(), ByFunction(lambda n: annotate(n["output"], {n["tanh"]: INT8})))
    for report in (explain(model), explain(model, inputs=[X])):
        assert [site.name for g in report.groups for site in g.sites] == ["(tanh, output)"]


def test_an_ordered_dict():
    argument = collections.OrderedDict(b=X, a=X * 2)
    model = calibrated(Net(lambda m, d: d["a"] + d["b"]), every_op(INT8), argument)
    assert 30 < explain(model, inputs=[(argument,)]).sqnr < 60


@pytest.mark.skipif(not prepares_bodies_of("while_loop"), reason="this torchao skips loop bodies")
@pytest.mark.parametrize("op", [aten.linear.default, aten.tanh.default], ids=["inside", "outside"])
def test_a_while_loop(op):
    def step(m, x):
        return torch.while_loop(
            lambda h: h.abs().sum() > 200, lambda h: (m.fc(h) * m.gain,), (x.tanh(),)
        )[0]

    def annotator(nodes):
        for node in (node for node in nodes.values() if node.target is op):
            annotate(node, output=INT8)

    torch.manual_seed(0)
    net = Net(step, fc=nn.Linear(16, 16), gain=torch.tensor(0.5))
    model = calibrated(net, ByFunction(annotator))
    sqnr = explain(model, inputs=[X]).sqnr
    with torch.no_grad():
        assert sqnr == pytest.approx(snr(net(X), convert_pt2e(model)(X)), abs=0.1)
        assert sqnr < 60


def test_a_number_as_the_output():
    model = calibrated(Net(lambda m, x: x.tanh().square().sum().item()), every_op(INT8))
    assert 20 < explain(model, inputs=[X * 0.7]).sqnr < 90


@pytest.mark.parametrize("batch", [X * math.nan, X[:0]], ids=["NaN", "empty"])
def test_batches_with_nothing_to_compare_give_no_figure(batch):
    exported = export(nn.Tanh(), X, dynamic_shapes=({0: torch.export.Dim("n", min=0)},))
    report = explain(calibrate(prepare_pt2e(exported, every_op(INT8)), [X]), inputs=[batch])
    assert report.sqnr is None
    assert "no finite number" in findings(report)["not-simulated"].message


@pytest.mark.filterwarnings("ignore::torchao_pt2e_fix.AnnotationWarning")
def test_the_passes_over_a_model_with_no_gradient_are_bounded():
    passes = []

    def step(m, x):
        for at in range(100):
            m.state.add_(x.sin() * (500 if at == 70 else 1 + at / 100)).mul_(1)
        return (m.state * 1000).long()

    model = calibrated(Net(step, state=torch.zeros(2, 16)), every_op(INT8, share=0.4), X[:2])
    hook = nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: (
            passes.append(1)
            if isinstance(module, torch.fx.GraphModule) and len(module.graph.nodes) > 100
            else None
        )
    )
    with hook:
        report = explain(model, inputs=[X[:2]])
    assert len(report.groups) > 180
    assert len(passes) < 110
    assert report.noise[0].measured
    assert sum(x.share for x in report.noise) == pytest.approx(1)
