"""`explain(lower=...)` and `tune(lower=...)` name the layer that lowering harms, and no other."""

import json
import math
import pickle

import pytest
import torch
from torch import nn

from examples.tune import to_pte
from harness.backends.lowering import is_old_executorch, lowering_for
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import snr
from harness.models.small import Net
from torchao_pt2e_fix import Options, calibrate, explain, prepare_pt2e, tune

pytestmark = [
    pytest.mark.usefixtures("without_gradients"),
    pytest.mark.skipif(is_old_executorch(), reason="it lacks some of these backends' passes"),
]


def batches_for(name, shape, size=1.0):
    torch.manual_seed(1)
    return [BACKENDS[name].laid_out((torch.randn(shape) * size,)) for _ in range(8)]


def explained(net, name, batches, lower=None, **options):
    """Returns the report, its findings about lowering, and the models that were lowered."""
    backend, lowered = BACKENDS[name], []

    def counting(model):
        lowered.append(model)
        return lower(model) if lower else lowering_for(name)(model, batches[0])

    exported = backend.export(net, batches[0])
    prepared = prepare_pt2e(exported, backend.quantizer(), options=Options(**options))
    report = explain(calibrate(prepared, batches[:6]), inputs=batches[4:], lower=counting)
    return report, [x for x in report.findings if x.kind.startswith("lowering")], lowered


def with_a_dead_channel():
    """XNNPACK quantizes the bias as it lowers, and that of the layer `dead` overflows."""

    def step(m, x):
        h = m.first(x)
        side = m.side(h)
        return m.last(m.after(m.dead(h) / 200) + side)

    torch.manual_seed(0)
    layers = {x: nn.Linear(16, 16, bias=x == "dead") for x in "first side dead after last".split()}
    layers["dead"].weight.data[0] *= 1e-3
    layers["dead"].bias.data[0] = 200
    return Net(step, **layers)


def test_a_bias_that_overflows_in_xnnpack_is_found_and_its_entry_helps():
    net, batches = with_a_dead_channel(), batches_for("xnnpack", (8, 16), 0.01)
    report, (finding,), lowered = explained(net, "xnnpack-by-channel", batches)
    assert finding.kind == "lowering-differs"
    assert [site.module for site in finding.sites] == ["dead"]
    assert "keep_float=['dead:linear:0']" in finding.message
    assert len(lowered) <= 1 + math.ceil(math.log2(7)) + 1
    assert report.lowered["output"] < report.outputs["output"] - 20
    assert str(report).startswith(f"Lowered: output has {report.lowered['output']:.1f} dB.")
    assert "<h1>Lowered: " in report.to_html()
    assert json.loads(report.to_json())["lowered"][0]["sqnr"] == report.lowered["output"]
    assert pickle.loads(pickle.dumps(report)).lowered == report.lowered
    assert explained(net, "xnnpack-by-channel", batches, keep_float=["dead:linear:0"])[1] == []


def test_tune_keeps_the_layer_in_float_that_lowering_harms():
    net, batches = with_a_dead_channel(), batches_for("xnnpack", (8, 16), 0.01)
    backend, (x,) = BACKENDS["xnnpack-by-channel"], batches[0]
    tuned = tune(
        backend.export(net, (x,)),
        backend.quantizer(),
        batches,
        score=lambda model: min(snr(net(x), model(x)), 100),
        max_drop=75,
        lower=lambda model: (lambda run: lambda x: run(x)[0])(lowering_for("xnnpack")(model, (x,))),
    )
    assert (tuned.reached, tuned.recipe, len(tuned.trials)) == (True, ["dead:linear:0"], 2)


def test_a_clamp_that_cortex_m_loses_is_found():
    torch.manual_seed(0)
    convs = {x: nn.Conv2d(4, 4, 1) for x in "abc"}
    net = Net(lambda m, x: m.c(m.b(m.a(x).relu()).clamp(max=-0.1)), **convs)
    _, (finding,), _ = explained(net, "cortex-m", batches_for("cortex-m", (1, 4, 8, 8)))
    assert (finding.kind, finding.sites[0].module) == ("lowering-differs", "b")


def with_everything():
    def step(m, x):
        h = m.a(x) + m.state
        m.state.copy_(h * 0.5)
        y = m.c(m.b(h).relu()) + h
        return {"features": h, "logits": y, "best": y.argmax(1)}

    torch.manual_seed(0)
    return Net(step, **{x: nn.Linear(16, 16) for x in "abc"}, state=torch.zeros(8, 16))


@pytest.mark.parametrize("name", ["xnnpack", "xnnpack-dynamic", "cortex-m"])
def test_a_sound_model_with_state_and_several_outputs_is_lowered_once(name):
    report, findings, lowered = explained(with_everything(), name, batches_for(name, (8, 16)))
    assert (findings, len(lowered)) == ([], 1)
    assert report.lowered == pytest.approx(report.outputs, abs=1.5)
    assert report.lowered_agreement["output['best']"] > 0.8


def refusing(target):
    def lower(model):
        if any(target in str(node.meta.get("nn_module_stack")) for node in model.graph.nodes):
            raise NotImplementedError("no such kernel")
        return model

    return lower


def test_the_first_layer_with_which_lowering_fails_is_named_and_the_report_stands():
    batches = batches_for("xnnpack", (8, 16))
    report, (finding,), _ = explained(with_everything(), "xnnpack", batches, refusing("'b'"))
    assert (finding.kind, finding.sites[0].module) == ("lowering-fails", "b")
    assert "no such kernel" in finding.message
    assert "must not expect" not in finding.message
    assert str(report).startswith("Lowering fails.")
    assert report.lowered is None
    assert min(report.outputs.values()) > 20


def test_a_lower_that_expects_the_models_own_outputs_is_told_what_it_must_accept():
    def lower(model):
        return lambda x: {**model(x), "logits": -model(x)["logits"]}

    _, (finding,), lowered = explained(
        with_everything(), "xnnpack", batches_for("xnnpack", (8, 16)), lower
    )
    assert (finding.kind, finding.sites) == ("lowering-differs", ())
    assert "must not expect the model's own outputs" in finding.message
    assert len(lowered) <= 4


def test_lower_needs_inputs():
    backend, x = BACKENDS["xnnpack"], torch.ones(1, 2)
    prepared = prepare_pt2e(backend.export(nn.Linear(2, 2), (x,)), backend.quantizer())
    with pytest.raises(ValueError, match="pass inputs too"):
        explain(prepared, lower=print)
    with pytest.raises(TypeError, match="lower must be a function"):
        explain(prepared, inputs=[x], lower="xnnpack")


def test_dynamic_quantization_is_reported_and_advised_by_row_for_xnnpack():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    sizes = torch.tensor([1.0] * 31 + [30])[:, None]  # One token is far larger than the others.
    batches = [(x * sizes,) for (x,) in batches_for("xnnpack", (2, 32, 32))]
    report, findings, _ = explained(net, "xnnpack-dynamic", batches)
    assert findings == []
    assert report.outputs["output"] == pytest.approx(report.lowered["output"], abs=0.5)
    assert report.sqnr < report.outputs["output"] - 5
    advice = report.suggest_float(report.outputs["output"] - 1)
    assert (advice, advice.reached, advice.added_bytes) == ([], True, 0)
    assert report.suggest_float(report.outputs["output"] + 2).added_bytes == 3 * 32 * 32


def test_a_dynamic_conv_is_reported_by_image_for_xnnpack():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 1))
    net = Net(lambda m, x: m.net(x)[1:], net=net)
    sizes = torch.tensor([100.0, 1, 1, 1]).view(4, 1, 1, 1)
    batches = [(x * sizes,) for (x,) in batches_for("xnnpack", (4, 4, 8, 8))]
    report, findings, _ = explained(net, "xnnpack-dynamic", batches)
    assert findings == []
    assert report.outputs["output"] == pytest.approx(report.lowered["output"], abs=2)
    assert report.sqnr < report.outputs["output"] - 15


@pytest.mark.parametrize("layer", ["a", "c"])
def test_the_first_and_the_last_layer_are_named_too(layer):
    net = Net(lambda m, x: m.c(m.b(m.a(x))), **{x: nn.Linear(16, 16) for x in "abc"})
    batches = batches_for("xnnpack", (8, 16))
    _, (finding,), _ = explained(net, "xnnpack", batches, refusing(f"'{layer}'"))
    assert finding.sites[0].module == layer


def of_one_size(model):
    return lambda x: model(x.view(8, 16))


def with_no_none(model):
    return lambda x: [y.clone() for y in torch.utils._pytree.tree_leaves(model(x))]


@pytest.mark.parametrize(
    ("lower", "words"), [(of_one_size, "several shapes"), (with_no_none, "is None")]
)
def test_no_layer_is_blamed_for_a_fault_of_lower_and_tune_spends_no_trial_on_it(lower, words):
    net = Net(lambda m, x: (m.b(m.a(x)), None), **{x: nn.Linear(16, 16) for x in "ab"})
    batches, quantizer = [torch.randn(8, 16), torch.randn(3, 16)], BACKENDS["xnnpack"].quantizer()

    def exported():
        shapes = {"inputs": ({0: torch.export.Dim.AUTO},)}
        return torch.export.export(net, (batches[0],), dynamic_shapes=shapes).module()

    prepared = calibrate(prepare_pt2e(exported(), quantizer), batches)
    finding = explain(prepared, inputs=batches, lower=lower).findings[0]
    assert (finding.kind, finding.sites) == ("lowering-fails", ())
    assert words in finding.message
    assert "keep_float" not in finding.message
    scored = []

    def score(model):
        scored.append(model)
        return -float(sum((model(x)[0] - net(x)[0]).norm() for x in batches))

    with pytest.raises(RuntimeError, match="once lowered"):
        tune(exported(), quantizer, batches, score=score, max_drop=9, lower=lower)
    assert sum(isinstance(x, torch.fx.GraphModule) for x in scored) == 2  # float, and plain


@pytest.mark.parametrize("wrong", [8, 1])
def test_eight_labels_that_are_all_wrong_are_a_finding(wrong):
    def lower(model):
        def run(x):
            y = model(x)
            return y if y.is_floating_point() else y + (torch.arange(8) < wrong)

        return run

    net = Net(lambda m, x: m.a(x).argmax(1), a=nn.Linear(16, 4))
    net.a.bias.copy_(torch.tensor([9, 0, 0, 0]))
    x, backend = torch.randn(8, 16), BACKENDS["xnnpack"]
    prepared = calibrate(prepare_pt2e(backend.export(net, (x,)), backend.quantizer()), [x])
    kinds = [x.kind for x in explain(prepared, inputs=[x], lower=lower).findings]
    assert ("lowering-differs" in kinds) == (wrong == 8)


class WithKeywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x, gain):
        return {"logits": self.fc(x) * gain, "cache": None}


def test_one_score_serves_the_float_model_and_the_pte():
    net, x = WithKeywords(), torch.randn(8, 16)

    def score(model):
        return min(snr(net(x, 2.0)["logits"], model(gain=2.0, x=x)["logits"]), 99)

    tuned = tune(
        torch.export.export(net, (x, 2.0)).module(),
        BACKENDS["xnnpack"].quantizer(),
        [(x, 2.0)],
        score=score,
        max_drop=70,
        lower=lambda model: to_pte(model, (x, 2.0)),
        cost=lambda lowered: len(lowered.buffer),
    )
    assert tuned.reached
    assert tuned.measured_cost == len(tuned.lowered.buffer)
