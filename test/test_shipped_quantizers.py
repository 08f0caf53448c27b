"""Backends' own quantizers, unmodified."""

import pytest
import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from harness.fingerprint import describe
from harness.graphs import aten
from harness.models import Net, architecture, conv_net, image, pooling_block
from harness.quantizers import BACKENDS
from harness.sides import (
    PREPARE,
    observers_of,
    our_prepare,
    pipeline,
    snr,
    stock_prepare,
    warning_kinds,
)


def prepared_by(prepare, name, net, inputs, is_qat=False):
    backend = BACKENDS[name]
    with warning_kinds() as kinds:
        model = pipeline(prepare, is_qat)(
            backend.export(net, inputs), backend.quantizer(**{"is_qat": True} if is_qat else {})
        )
    return model, kinds


def cat_twice(m, x):
    h = m.conv(x)
    return torch.cat([h, h], 1)


@pytest.mark.parametrize(
    ("name", "step", "expected"),
    [
        ("cortex-m", pooling_block, []),
        ("samsung", lambda m, x: x + x, ["ring"]),
        ("ethos-u-legacy", lambda m, x: torch.where(x > 0, x.permute(0, 1, 3, 2), x), []),
        ("cadence-wakeword", cat_twice, ["ring"]),
    ],
)
def test_models_on_which_stock_recurses(name, step, expected):
    net, x = conv_net(step), image()
    with pytest.raises(RecursionError):
        prepared_by(stock_prepare, name, net, (x,))
    prepared, kinds = prepared_by(our_prepare, name, net, (x,))
    prepared(x)
    assert 30 < snr(net(x), convert_pt2e(prepared)(x)) < 60
    assert kinds == expected


def test_a_thousand_slices_of_one_tensor():
    def slices(m, x):
        h = m.conv(x)
        return [h[..., at % 3 : at % 3 + 1] for at in range(1000)]

    def stock_fails_then_ours(model, *args, **kwargs):
        with pytest.raises(RecursionError):
            stock_prepare(model, *args, **kwargs)
        return our_prepare(model, *args, **kwargs)

    prepared, _ = prepared_by(stock_fails_then_ours, "ethos-u", conv_net(slices), (image(),))
    assert len(observers_of(prepared)) == 4  # input, weight, bias, and all the rest


@pytest.mark.parametrize("name", ["xnnpack", "ethos-u", "x86-inductor"])
@pytest.mark.parametrize("model", ["resnet", "bert", "llama"])
def test_real_architectures_come_out_as_with_stock(model, name):
    net, inputs = architecture(model)
    (stock, _), (ours, kinds) = (prepared_by(p, name, net, inputs) for p in PREPARE.values())
    assert describe(ours) == describe(stock)
    assert len(observers_of(ours)) > 10 and kinds == []
    ours.load_state_dict(stock.state_dict(), strict=True)


def test_qat_with_fused_batch_norms_comes_out_as_with_stock():
    arguments = "xnnpack", *architecture("resnet", layers=1), True
    (stock, _), (ours, kinds) = (prepared_by(p, *arguments) for p in PREPARE.values())
    assert describe(ours) == describe(stock) and kinds == []


def test_cadence_derives_a_bias_scale_for_each_call():
    net, inputs = conv_net(lambda m, x, y: (m.conv(x), m.conv(y))), (image() * 100, image(1))
    ratios = {}
    for side, prepare in PREPARE.items():
        model, _ = prepared_by(prepare, "cadence", net, inputs)
        model(*inputs)
        conv = model.graph.find_nodes(op="call_function", target=aten.conv2d.default)[1]
        x, w, b = (model.get_submodule(a.target).calculate_qparams()[0] for a in conv.args[:3])
        ratios[side] = (b / (x * w)).item()
    assert ratios["ours"] == pytest.approx(1) and ratios["stock"] > 50


def test_xnnpack_lets_writes_reach_a_buffer():
    def step(m, x):
        m.mem.mul_(0.5)
        m.mem.add_(x)
        return m.mem + x

    x, errors = image(), {}
    for side, prepare in PREPARE.items():
        model, _ = prepared_by(prepare, "xnnpack", Net(step, mem=torch.ones_like(x)), (x,))
        model(x)
        converted = convert_pt2e(model, fold_quantize=False)
        converted.mem.fill_(1)
        converted(x)
        errors[side] = (converted.mem - (0.5 + x)).abs().max().item()
    assert errors["ours"] < 0.1 and errors["stock"] > 1
