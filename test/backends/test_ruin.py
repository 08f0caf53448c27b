"""What the report and the warnings say of ruined models, and of sound ones that look like them."""

import json

import pytest
import torch
from torch import nn

from harness.backends.lowering import is_old_executorch
from harness.backends.quantizers import BACKENDS
from harness.judges.against_a_loop import architecture
from harness.judges.sides import OURS, STOCK, centred_snr, snr, warning_kinds
from harness.models.small import Net, detector_head, features, image, with_tiny_gains
from torchao_pt2e_fix import Options, calibrate, convert_pt2e, explain, prepare_pt2e

XNNPACK = BACKENDS["xnnpack"]
SEEN, UNSEEN = ([(features(seed),) for seed in seeds] for seeds in (range(4), range(4, 8)))


def calibrated(net, batches, name="xnnpack", quantizer=None, **options):
    exported, quantizer = (
        BACKENDS[name].export(net, batches[0]),
        quantizer or BACKENDS[name].quantizer(),
    )
    return calibrate(prepare_pt2e(exported, quantizer, options=Options(**options)), batches)


def found(report, kind):
    return [finding for finding in report.findings if finding.kind == kind]


@pytest.mark.parametrize("name", ["xnnpack", "ethos-u", "qualcomm-8a8w"])
def test_a_detectors_scores_are_erased_and_the_advice_cures_them(name):
    net, x = detector_head(), features(9)
    report = explain(model := calibrated(net, SEEN, name), inputs=UNSEEN)
    (finding,) = found(report, "erased")
    assert report.sqnr > 35
    assert "A part is erased" in str(report).splitlines()[0]
    assert finding.message.startswith("output[:, 4:6], which comes from sigmoid_1, varies")
    assert finding.sites[0].tensor in ("mul", "cat")
    assert "sets its scale" in finding.message
    assert snr(net(x)[:, 4:], convert_pt2e(model)(x)[:, 4:]) < 3
    advice = report.suggest_float(20)
    treated = convert_pt2e(calibrated(net, SEEN, name, keep_float=advice.recipe))
    assert advice.reached
    assert snr(net(x)[:, 4:], treated(x)[:, 4:]) > 30
    assert not found(explain(calibrated(detector_head(1), SEEN, name), inputs=UNSEEN), "erased")


def trained(quantizer, net=None, size=1.0):
    """The kinds of warning, and how close the converted model is to the trained one."""
    torch.manual_seed(0)
    net, x = net or nn.Linear(16, 8), torch.randn(32, 16) * size
    with warning_kinds() as kinds:
        model = OURS.prepare_qat(XNNPACK.export(net, (x,)), quantizer)
        expected = model(x)
        converted = convert_pt2e(model)
    return kinds, snr(expected, converted(x))


@pytest.mark.skipif(is_old_executorch(), reason="it lacks some configs for QAT")
@pytest.mark.parametrize("is_qat", [False, True])
@pytest.mark.parametrize("name", ["xnnpack", "ethos-u", "qualcomm-8a8w", "x86-inductor"])
def test_qat_with_a_quantizer_for_ptq_warns(name, is_qat):
    kinds, _ = trained(
        BACKENDS[name].quantizer(is_qat=is_qat), nn.Sequential(nn.Linear(16, 8), nn.Sigmoid())
    )
    assert kinds == ["no-rounding"] * (not is_qat)


@pytest.mark.parametrize("layer", [nn.Linear(4, 4), nn.Conv1d(4, 4, 1)], ids=["linear", "conv"])
def test_in_qat_a_norm_after_a_linear_is_a_finding(layer):
    x = torch.randn(3, 4, 4)
    exported = XNNPACK.export(nn.Sequential(layer, nn.BatchNorm1d(4)), (x,))
    model = OURS.prepare_qat(exported, XNNPACK.quantizer(is_qat=True))
    findings = found(explain(model), "norm-left")
    model(x)
    assert (
        bool(findings) == ("batch_norm" in convert_pt2e(model).code) == isinstance(layer, nn.Linear)
    )


def test_two_outputs_of_very_different_sizes():
    net = Net(
        lambda m, x: {"big": m.a(x) * 1e3, "small": m.b(x) * 1e-3},
        a=nn.Conv2d(4, 4, 1),
        b=nn.Conv2d(4, 4, 1),
    )
    report = explain(model := calibrated(net, SEEN), inputs=UNSEEN[:1])
    expected, given = net(*UNSEEN[0]), convert_pt2e(model)(*UNSEEN[0])
    # With one input, the signal is how the entries differ from each other.
    truth = {
        f"output['{key}']": centred_snr(x.flatten(), given[key].flatten())
        for key, x in expected.items()
    }
    assert report.outputs == pytest.approx(truth, abs=0.01)
    assert report.sqnr == pytest.approx(truth["output['big']"], abs=0.1)
    assert min(truth.values()) < report.sqnr - 10
    assert f"output['small']: {min(truth.values()):.1f} dB" in str(report).splitlines()[0]
    assert [x["path"] for x in json.loads(report.to_json())["outputs"]] == list(truth)
    advice = report.suggest_float(30)
    treated = convert_pt2e(calibrated(net, SEEN, keep_float=advice))(*UNSEEN[0])
    assert advice
    assert all(snr(expected[key], treated[key]) > 29 for key in expected)


@pytest.mark.skipif(is_old_executorch(), reason="its XNNPACK quantizer rounds indices")
@pytest.mark.parametrize("name", ["albert", "mpnet", "gpt2", "vit", "whisper", "resnet"])
def test_sound_transformers_get_no_alarming_finding(name):
    _, net, batch = architecture(name)
    report = explain(calibrated(net, [batch(seed) for seed in range(4)]), inputs=[batch(5)])
    assert report.sqnr > 24
    assert {x.kind for x in report.findings} <= {"left-in-float"}


@pytest.mark.parametrize("gain", [1e-4, 1.0])
def test_only_a_channel_whose_bias_would_overflow_gets_a_coarser_scale(gain):
    net, x, backend = with_tiny_gains(gain), image(size=8), BACKENDS["qualcomm-16a8w"]
    models = [
        flow.prepare(backend.export(net, (x,)), backend.quantizer()) for flow in (STOCK, OURS)
    ]
    report = [explain(calibrate(model, [x]), inputs=[x]) for model in models][1]
    theirs, ours = STOCK.convert(models[0]), OURS.convert(models[1])
    assert (ours._scale_0 != theirs._scale_0).tolist() == [gain < 1] * 3 + [False] * 5
    assert (snr(net(x), theirs(x)) < 10) == (gain < 1)
    assert snr(net(x), ours(x)) == pytest.approx(report.sqnr, abs=0.01)
    assert report.sqnr > 38


def test_a_bias_that_qat_folds_does_not_overflow_either():
    net, x, backend = with_tiny_gains(), image(size=8), BACKENDS["qualcomm-16a8w"]
    model = OURS.prepare_qat(backend.export(net, (x,)), backend.quantizer(is_qat=True))
    model(x)
    assert snr(net(x), OURS.convert(model)(x)) > 30
