"""Each feature once on each device. Without a GPU, only the CPU's half runs."""

import copy

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import PerChannelMinMaxObserver

from harness.judges.fingerprint import describe
from harness.judges.sides import OURS, STOCK, export, snr
from harness.models.graphs import (
    INT8,
    INT16,
    QAT_INT8,
    ByFunction,
    annotate,
    aten,
    built_by,
    every_op,
)
from harness.models.random_streams import WIDTH, Block, WrittenOutNorm, with_random_norms
from harness.models.small import Net
from torchao_pt2e_fix import (
    AnnotationError,
    MixedQuantizer,
    Options,
    calibrate,
    convert_pt2e,
    equalize,
    explain,
    fit_ranges,
    prepare_pt2e,
    tune,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def x(request):
    torch.manual_seed(0)
    return torch.randn(8, 4, 8, 8).to(request.param)


def convnet(x):
    layers = nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1, bias=False)
    return nn.Sequential(*layers, nn.BatchNorm2d(4)).to(x.device)


def convs():
    weights = built_by(PerChannelMinMaxObserver, qscheme=torch.per_channel_symmetric, ch_axis=0)

    def annotator(nodes):
        for node in (x for x in nodes.values() if x.target is aten.conv2d.default):
            annotate(node, {node.args[0]: INT8, node.args[1]: weights}, INT8)

    return ByFunction(annotator)


def test_a_convnet_comes_out_as_with_stock(x):
    net = convnet(x).eval()
    stock, ours = (flow.prepare(export(net, x), convs()) for flow in (STOCK, OURS))
    assert describe(stock) == describe(ours)
    stock(x), ours(x)
    assert torch.equal(STOCK.convert(stock)(x), OURS.convert(ours)(x))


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
    assert snr(net(x), converted(x)) > 40
    assert snr(net.state, converted.state) > 40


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
    assert report.sqnr < 25
    assert floats.reached
    assert wide.reached
    for promised, model in models.items():
        assert snr(net(x), OURS.convert(model)(x)) == pytest.approx(promised, abs=2)


def test_the_report_on_weights_by_channel(x):
    net = convnet(x).eval()
    model = calibrate(prepare_pt2e(export(net, x), convs()), [x])
    sqnr = explain(model, inputs=[x]).sqnr
    assert snr(net(x), OURS.convert(model)(x)) == pytest.approx(sqnr, abs=0.5)
    assert sqnr < 60


def test_dropout_is_no_noise_and_the_report_draws_none_of_the_users_numbers(x):
    net = nn.Sequential(nn.Tanh(), nn.Dropout(0.5))
    model = OURS.prepare_qat(export(net, x), every_op(QAT_INT8))
    torch.manual_seed(1)
    expected = torch.rand_like(x)
    torch.manual_seed(1)
    assert explain(model, inputs=[x]).sqnr > 30
    assert torch.equal(torch.rand_like(x), expected)


def test_equalize(x):
    x = torch.randn(8, WIDTH, device=x.device)
    parts = {"first": Block(nn.LayerNorm(WIDTH)), "second": Block(WrittenOutNorm(WIDTH))}
    net = with_random_norms(Net(lambda m, x: (h := x + m.first(x)) + m.second(h), **parts))
    model = equalize(export(net.to(x.device), x), [x.cpu()])
    assert not torch.equal(model.second.down.weight, net.second.down.weight)
    assert snr(net(x), model(x)) > 90


def test_both_fits_and_tune(x):
    net, x = convnet(x).eval(), torch.randn(64, 4, 8, 8, device=x.device)
    model = calibrate(prepare_pt2e(export(net, x), convs()), [x * 30])
    before = snr(net(x), OURS.convert(copy.deepcopy(model))(x))
    fitted = convert_pt2e(fit_ranges(model, [x]), fit_weights=[x])
    assert snr(net(x), fitted(x)) > before + 6
    settings = {"score": lambda m: -float((m(x) - net(x)).norm()), "max_drop": 30}
    assert tune(export(net, x), convs(), [x], progress=False, **settings).reached


def test_a_state_from_the_cpu_loads(x):
    def converted(net, x):
        return OURS.convert(calibrate(prepare_pt2e(export(net, x), convs()), [x]))

    net = convnet(x).eval()
    saved, model = converted(copy.deepcopy(net).cpu(), x.cpu()), converted(net, x / 100)
    model.load_state_dict(saved.state_dict())
    assert snr(saved(x.cpu()), model(x).cpu()) > 40


@pytest.fixture(params=["meta", pytest.param("cuda", marks=needs_gpu)])
def elsewhere(request):
    return request.param


def test_a_scalar_on_the_cpu_is_no_second_device_but_a_vector_is(elsewhere):
    fc, x = nn.Linear(4, 4, device=elsewhere), torch.ones(2, 4, device=elsewhere)
    exported = export(Net(lambda m, x: m.fc(x) * m.half_of, fc=fc, half_of=torch.tensor(0.5)), x)
    model = prepare_pt2e(exported, every_op(INT8))
    assert {tensor.device.type for tensor in model.state_dict().values()} == {elsewhere}
    exported = export(fc, x)
    exported.register_buffer("stray", torch.ones(1))
    with pytest.raises(AnnotationError, match="more than one device.*stray on cpu"):
        prepare_pt2e(exported, every_op(INT8))


def test_a_model_with_no_weights_has_the_device_of_its_inputs(elsewhere):
    model = OURS.prepare_qat(export(nn.Tanh(), torch.ones(2, device=elsewhere)), every_op(QAT_INT8))
    assert {tensor.device.type for tensor in model.state_dict().values()} == {elsewhere}


@pytest.mark.parametrize("is_moved", [False, True])
def test_batches_move_to_the_models_device(elsewhere, is_moved):
    at_export = "cpu" if is_moved else elsewhere
    exported = export(nn.Linear(4, 4, device=at_export), torch.ones(2, 4, device=at_export))
    model, seen = prepare_pt2e(exported, every_op(INT8)).to(elsewhere), []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0].device.type))
    calibrate(model, torch.utils.data.DataLoader(torch.ones(4, 4), 2))
    assert seen == [elsewhere] * 2


def test_a_model_that_was_spread_over_devices_after_prepare_is_calibrated(elsewhere):
    x = torch.randn(2, 4)
    model = prepare_pt2e(export(nn.Linear(4, 4), x), every_op(INT8))
    model.register_buffer("offloaded", torch.ones(2, device=elsewhere))
    assert calibrate(model, [x]).activation_post_process_0.max_val == x.max()
