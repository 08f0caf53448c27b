"""Each feature once on each device. Without a GPU, only the CPU's half runs."""

import pytest
import torch
from torch import nn

from harness.fingerprint import describe
from harness.graphs import INT8, INT16, QAT_INT8, every_op
from harness.models import Net
from harness.quantizers import BACKENDS
from harness.sides import OURS, STOCK, export, snr
from torchao_pt2e_fix import MixedQuantizer, Options, calibrate, explain, prepare_pt2e

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def x(request):
    torch.manual_seed(0)
    return torch.randn(8, 4, 8, 8).to(request.param)


def convnet(x):
    layers = nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1, bias=False)
    return nn.Sequential(*layers, nn.BatchNorm2d(4)).to(x.device)


@pytest.mark.parametrize("is_qat", [False, pytest.param(True, marks=needs_gpu)])
def test_a_convnet_comes_out_as_with_stock(x, is_qat):
    net, results = convnet(x).train(is_qat), []
    for flow in (STOCK, OURS):
        quantizer = BACKENDS["x86-inductor"].quantizer(is_qat=is_qat)
        model = flow.prepare(export(net, x), quantizer, is_qat)
        observers = describe(model)["observers"]
        model(x)
        results.append((observers, flow.convert(flow.to_eval(model))(x)))
    assert results[0][0] == results[1][0] and snr(results[0][1], results[1][1]) > 60


@pytest.mark.filterwarnings("ignore::torchao_pt2e_fix.AnnotationWarning")
@pytest.mark.parametrize("writes", ["in-place", "rewrite"])
def test_writes_are_kept(x, writes):
    def step(m, x):
        h = x.tanh()
        h[:, :2] = x[:, 2:].sin()
        h[:, 3].mul_(2)
        m.state.add_(h)
        return h + m.state

    net = Net(step, state=torch.zeros_like(x))
    model = prepare_pt2e(export(net, x), every_op(INT16), options=Options(writes=writes))
    converted = OURS.convert(calibrate(model, [x]))
    assert snr(net(x), converted(x)) > 40 and snr(net.state, converted.state) > 40


def test_a_mask_stays_out_of_the_ranges(x):
    mask = torch.full((8, 8), -1e9, device=x.device).triu(1)
    net = Net(lambda m, x: (x @ x.mT + m.mask).softmax(-1) @ x, mask=mask)
    converted = OURS.convert(calibrate(prepare_pt2e(export(net, x), every_op(INT8)), [x]))
    assert snr(net(x), converted(x)) > 20


def test_the_report_and_both_cures(x):
    offset = torch.tensor([60.0] + [0] * 7, device=x.device)
    net = Net(lambda m, x: (x.tanh() + m.offset - m.offset).sin(), offset=offset)

    def calibrated(quantizer, **options):
        return calibrate(prepare_pt2e(export(net, x), quantizer, options=Options(**options)), [x])

    report = explain(model := calibrated(every_op(INT8)), inputs=[x])
    floats, wide = report.suggest_float(30), report.suggest_widening(30)
    models = {
        report.sqnr: model,
        floats.sqnr: calibrated(every_op(INT8), keep_float=floats),
        wide.sqnr: calibrated(MixedQuantizer(every_op(INT8), every_op(INT16), widen=wide)),
    }
    assert report.sqnr < 25 and floats.reached and wide.reached
    for promised, model in models.items():
        assert snr(net(x), OURS.convert(model)(x)) == pytest.approx(promised, abs=2)


def test_the_report_on_weights_by_channel(x):
    net = convnet(x).eval()
    model = calibrate(prepare_pt2e(export(net, x), BACKENDS["x86-inductor"].quantizer()), [x])
    report = explain(model, inputs=[x])
    assert snr(net(x), OURS.convert(model)(x)) == pytest.approx(report.sqnr, abs=0.5)
    assert not all(entry.sqnr == report.sqnr for entry in report.noise)


def test_dropout_is_no_noise_and_the_report_draws_none_of_the_users_numbers(x):
    net = nn.Sequential(nn.Tanh(), nn.Dropout(0.5))
    model = OURS.prepare_qat(export(net, x), every_op(QAT_INT8))
    torch.manual_seed(1)
    expected = torch.rand_like(x)
    torch.manual_seed(1)
    assert explain(model, inputs=[x]).sqnr > 30
    assert torch.equal(torch.rand_like(x), expected)
