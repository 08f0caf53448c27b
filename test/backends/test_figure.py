"""The report's figure is the converted model's, and counts only what carries information."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness.backends.quantizers import BACKENDS
from harness.judges.sides import OURS, centred_snr, snr, warning_kinds
from harness.models.digits import digits, trained_cnn
from harness.models.random_programs import SHAPE, build, random_program
from harness.models.small import Net
from torchao_pt2e_fix import Options, calibrate, convert_pt2e, explain, prepare_pt2e

pytestmark = pytest.mark.usefixtures("without_gradients")

XNNPACK = BACKENDS["xnnpack"]


def rows(seed, shape=(32, 16)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


SEEN, UNSEEN = ([(rows(seed),) for seed in seeds] for seeds in (range(4), range(4, 8)))


def with_linears(step, **parts):
    torch.manual_seed(0)
    return Net(step, **{"fc": nn.Linear(16, 16), "out": nn.Linear(16, 16), **parts}).eval()


def calibrated(net, batches=SEEN, name="xnnpack", **options):
    exported, quantizer = BACKENDS[name].export(net, batches[0]), BACKENDS[name].quantizer()
    return calibrate(prepare_pt2e(exported, quantizer, options=Options(**options)), batches)


def results(net, prepared, batches):
    """Of the float and the converted model, each through the batches in order."""
    sides = copy.deepcopy(net), convert_pt2e(prepared)
    return [torch.cat([side(*batch).clone() for batch in batches]) for side in sides]


def kinds(report):
    return [finding.kind for finding in report.findings]


def test_an_error_that_builds_up_in_a_buffer():
    net = with_linears(
        lambda m, x: m.out(m.h.copy_(0.99 * m.h + 0.01 * m.fc(x))), h=torch.zeros(32, 16)
    )
    batches = [(rows(0) + rows(seed) / 4,) for seed in range(80)]
    report = explain(model := calibrated(net, batches), inputs=batches)
    pair = results(net, model, batches)
    assert report.sqnr == pytest.approx(snr(*pair), abs=0.01)
    assert report.outputs["output"] == pytest.approx(centred_snr(*pair), abs=0.01)
    assert report.suggest_float(0).sqnr == pytest.approx(report.outputs["output"], abs=0.01)
    assert report.sqnr < 30


@pytest.mark.filterwarnings("ignore::torchao_pt2e_fix.AnnotationWarning")
@pytest.mark.parametrize("seed", range(10))
def test_the_figure_is_the_converted_models_on_random_programs(seed):
    program = random_program(seed)._replace(dtype=torch.float32)
    steps = [x._replace(kind="shrink") if x.kind == "bernoulli" else x for x in program.steps]
    # Each call also adds its first layer's result to the buffer, which is one more output.
    steps.append(steps[0]._replace(kind="increase", first=1, second=2))
    net = build(program._replace(steps=steps, results=[1, *program.results])).eval()
    batches = [(rows(at, SHAPE),) for at in range(3)]
    model = calibrated(net, batches, ["xnnpack", "qualcomm-8a8w"][seed % 2])
    report, sides = explain(model, inputs=batches), (net, convert_pt2e(model))
    expected, given = (
        torch.cat([y.double().flatten() for (x,) in batches for y in side(x.clone())])
        for side in sides
    )
    finite = expected.isfinite()
    assert report.sqnr == pytest.approx(snr(expected[finite], given[finite]), abs=0.01)


def test_a_qat_model_is_judged_as_it_ships():
    net = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.3), nn.Conv2d(4, 4, 1))
    x, settings = rows(0, SHAPE) * 3 + 2, {"is_qat": True, "weight_qmin": -7, "weight_qmax": 7}
    model = OURS.prepare_qat(XNNPACK.export(net, (x,)), XNNPACK.quantizer(**settings))
    model(x)
    report = explain(model, inputs=[x])
    net[1].running_mean, net[1].running_var = (
        model.get_buffer(f"1.running_{name}").clone() for name in ("mean", "var")
    )
    assert "train-mode" not in kinds(report)
    truth = snr(net.eval()(x), OURS.convert(OURS.to_eval(model))(x))
    assert report.sqnr == pytest.approx(truth, abs=0.01)


def two_experts(m, x):
    is_first = x[:, 0] > 0
    return torch.cat([m.fc(x[is_first]), m.out(x[~is_first])])


@pytest.mark.filterwarnings("ignore:must run observer")
@pytest.mark.parametrize("reaches_both", [False, True])
def test_an_expert_that_calibration_never_reached(reaches_both):
    net, seen = with_linears(two_experts), copy.deepcopy(SEEN)
    for (x,) in seen if not reaches_both else ():
        x[:, 0].abs_()
    with warning_kinds() as warned:
        model = calibrated(net, seen)
    report = explain(model, inputs=UNSEEN)
    assert ("no-data" in warned) == ("no-data" in kinds(report)) == (not reaches_both)
    assert report.sqnr == pytest.approx(snr(*results(net, model, UNSEEN)), abs=0.01)
    assert (report.sqnr > 25) == reaches_both
    advice = report.suggest_float(25)
    treated = results(net, calibrated(net, seen, keep_float=advice), UNSEEN)
    assert centred_snr(*treated) > advice.sqnr - 3


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_model_that_has_seen_no_data_is_calibrated_and_the_report_says_so(is_calibrated):
    net = with_linears(lambda m, x: m.fc(x))
    model = prepare_pt2e(XNNPACK.export(net, SEEN[0]), XNNPACK.quantizer())
    report = explain(calibrate(model, SEEN) if is_calibrated else model, inputs=SEEN)
    assert report.was_uncalibrated == ("had seen no data" in str(report)) == (not is_calibrated)
    assert kinds(report) == []
    assert report.sqnr > 30


@pytest.mark.parametrize(("p", "training"), [(0.3, True), (0.3, False), (0.0, True)])
def test_a_dropout_in_train_mode(p, training):
    net = with_linears(lambda m, x: m.out(functional.dropout(m.fc(x), p, training)))
    report, is_random = explain(calibrated(net), inputs=UNSEEN), bool(p and training)
    assert kinds(report) == ["train-mode"] * is_random
    assert (report.outputs["output"] < 5) == is_random
    assert report.suggest_float(25).reached != is_random


def masked(seed):
    return rows(seed), (rows(seed + 99) > 0.5) * -1e4


@pytest.mark.parametrize("last", [lambda x: x, lambda x: x.log_softmax(-1)], ids=["sum", "log"])
@pytest.mark.parametrize("keep_float", [[], ["add"]], ids=["ruined", "sound"])
def test_a_mask_in_the_output_is_no_signal(last, keep_float):
    net, batches = (
        with_linears(lambda m, x, mask: last(m.fc(x) + mask)),
        list(map(masked, range(4))),
    )
    model = prepare_pt2e(
        XNNPACK.export(net, batches[0]), XNNPACK.quantizer(), options=Options(keep_float=keep_float)
    )
    report = explain(calibrate(model, batches, masks=False), inputs=batches)
    expected, given = results(net, model, batches)
    same_class = (expected.argmax(1) == given.argmax(1)).double().mean()
    assert report.sqnr > 40
    assert (same_class > 0.9) == (report.outputs["output"] > 25) == bool(keep_float)
    assert keep_float or report.outputs["output"] < 3


def test_a_mask_that_calibrate_has_raised_is_no_error():
    net = with_linears(lambda m, x, mask: (m.fc(x) + mask).log_softmax(-1))
    batches = list(map(masked, range(4)))
    assert explain(calibrated(net, batches), inputs=batches).outputs["output"] > 20


@pytest.mark.parametrize("offsets", [[290.0], [290.0, 10.0]], ids=str)
def test_an_offset_is_no_signal(offsets):
    head = nn.Linear(16, len(offsets))
    head.weight /= 3
    head.bias.copy_(torch.tensor(offsets))
    report = explain(calibrated(head), inputs=UNSEEN)
    assert report.outputs["output"] < 3
    assert report.sqnr > 40
    assert str(report).startswith(f"Output: {report.outputs['output']:.1f} dB")


def test_integer_and_boolean_outputs_get_their_agreement():
    net = with_linears(lambda m, x: {"logits": (y := m.fc(x)), "top": y.argmax(1), "sign": y > 0})
    report = explain(model := calibrated(net), inputs=UNSEEN[:1])
    expected, given = net(*UNSEEN[0]), convert_pt2e(model)(*UNSEEN[0])
    truth = {
        f"output['{k}']": float((expected[k] == given[k]).double().mean()) for k in ("top", "sign")
    }
    assert report.agreement == json.loads(report.to_json())["agreement"] == pytest.approx(truth)
    assert list(report.outputs) == ["output['logits']"]
    assert f"agrees with float in {min(truth.values()):.1%}" in " ".join(str(report).split())
    assert min(truth.values()) < 1


SOUND = {
    "logits": lambda logits: logits,
    "probabilities": lambda logits: logits.softmax(-1),
    "log-probabilities": lambda logits: logits.log_softmax(-1),
    "embeddings": functional.normalize,
}


def test_the_outputs_of_a_sound_classifier_keep_a_good_figure():
    training, unseen, _ = digits()
    net = Net(
        lambda m, x: [last(y) for y in [m.cnn(x)] for last in SOUND.values()],
        cnn=trained_cnn(training),
    )
    model = calibrated(net, [(x,) for x in training.batches])
    report = explain(model, inputs=unseen.batches)
    assert min(report.outputs.values()) > 25
    assert kinds(report) == []


def test_the_blank_pixels_of_an_autoencoder_need_no_cure():
    training, unseen, _ = digits()
    sizes, images = [(64, 32), (32, 32), (32, 64)], training.images.flatten(1)
    first, second, third = (nn.Linear(*size) for size in sizes)
    net = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    with torch.enable_grad():
        for _ in range(300):
            optimizer.zero_grad()
            functional.mse_loss(net(images), images).backward()
            optimizer.step()
    model = calibrated(net, [(x,) for x in images.split(100)])
    report = explain(model, inputs=unseen.images.flatten(1).split(100))
    assert kinds(report) == []
    assert report.outputs["output"] > 25
    assert report.suggest_float(25) == []
    assert "Next: " in str(report)
