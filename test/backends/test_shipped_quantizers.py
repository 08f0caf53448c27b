"""Backends' own quantizers, unmodified."""

import copy

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from harness.backends.quantizers import BACKENDS
from harness.judges.fingerprint import describe
from harness.judges.sides import (
    FLOWS,
    OURS,
    PREPARE,
    observers_of,
    our_prepare,
    pipeline,
    snr,
    stock_prepare,
    warning_kinds,
)
from harness.models.graphs import aten
from harness.models.random_norms import with_statistics
from harness.models.small import Net, architecture, conv_net, image, pooling_block
from torchao_pt2e_fix import Options, explain, prepare_pt2e


def prepared_by(prepare, name, net, inputs):
    backend = BACKENDS[name]
    with warning_kinds() as kinds:
        model = pipeline(prepare)(backend.export(net, inputs), backend.quantizer())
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


def on_both_sides(name, net, inputs, is_qat=False, convert=True):
    """Check that both whole flows give the same graph and the same bits. Returns our model."""
    backend, results = BACKENDS[name], []
    for flow in FLOWS.values():
        quantizer = backend.quantizer(**{"is_qat": True} if is_qat else {})
        with warning_kinds() as kinds:
            model = flow.prepare(backend.export(net, inputs), quantizer, is_qat or backend.is_qat)
        results.append([describe(model), kinds])
        if convert:
            model(*inputs)
            model = flow.convert(model)
            results[-1] += [model.code, model(*inputs)[0].tolist()]
    assert results[0] == results[1]
    assert len(results[1][0]["observers"]) > 2
    return model


@pytest.mark.parametrize("name", ["xnnpack", "ethos-u", "x86-inductor"])
@pytest.mark.parametrize("model", ["resnet", "bert", "llama"])
def test_real_architectures_come_out_as_with_stock(model, name):
    # XNNPACK's quantizer breaks the integer arithmetic of the language models' masks.
    on_both_sides(name, *architecture(model), convert=model == "resnet")


def test_qat_with_fused_batch_norms_comes_out_as_with_stock():
    net, inputs = architecture("resnet", layers=1)
    on_both_sides("xnnpack", net.train(), inputs, is_qat=True)


def test_qat_numbers_the_dequantize_ops_of_a_residual_input_as_stock_does():
    def step(m, x):
        return (x.add(m.bn(m.conv(x))),)

    net = Net(step, conv=nn.Conv2d(4, 4, 1), bn=nn.BatchNorm2d(4))
    on_both_sides("x86-inductor", net, (image(),), is_qat=True)


def dense_net():
    """Each layer reads all the results before it, and there are two such blocks."""

    def step(m, x):
        for block in m.blocks:
            features = [x]
            for layer in block[:-1]:
                features.append(layer(torch.cat(features, 1) if len(features) > 1 else x))
            x = block[-1](torch.cat([*features, x.tanh()], 1))
        return (x,)

    def layer(channels):
        return nn.Sequential(nn.Conv2d(channels, 4, 1), nn.BatchNorm2d(4), nn.ReLU())

    torch.manual_seed(0)
    blocks = nn.ModuleList(nn.ModuleList(map(layer, (4, 8, 12, 20))) for _ in range(2))
    return with_statistics(Net(step, blocks=blocks)).eval()


@pytest.mark.parametrize("name", ["qualcomm-8a8w", "qualcomm-16a8w", "qualcomm-16a4w-block"])
def test_a_dense_net_goes_through_qualcomms_quantizer_as_with_stock(name):
    net, x = dense_net(), image(0, 8)
    assert snr(net(x)[0], on_both_sides(name, net, (x,))(x)[0]) > 20


@pytest.mark.parametrize("name", ["qualcomm-8a8w", "qualcomm-qat"])
def test_qualcomms_cat_observer_gets_the_live_graph_and_explain_leaves_it_alone(name):
    net, x = conv_net(lambda m, x: (torch.cat([m.conv(x), x.tanh()], 1),)), image()
    converted, backend = on_both_sides(name, net, (x,)), BACKENDS[name]
    model = OURS.prepare(backend.export(net, (x,)), backend.quantizer(), backend.is_qat)
    before = copy.deepcopy(model.state_dict())
    expected = snr(net(x)[0], converted(x)[0])
    assert explain(model, inputs=[x]).sqnr == pytest.approx(expected, abs=1)
    assert expected > 35
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_ethos_us_own_passes_do_not_hide_the_models_lines():
    class Block(nn.Module):
        def forward(self, x):
            x = nn.functional.layer_norm(x, [4]).softmax(-1)
            return -nn.functional.scaled_dot_product_attention(x, x, x)

    backend, line = BACKENDS["ethos-u"], Block.forward.__code__.co_firstlineno
    exported = backend.export(nn.Sequential(Block()), (image(),))
    report = explain(OURS.prepare(exported, backend.quantizer()))
    sites = [site for group in report.groups for site in group.sites if "aten" in site.op]
    places = {(site.module, *site.source[:2]) for site in sites}
    assert places == {("0", __file__, line + 1), ("0", __file__, line + 2)}


@pytest.mark.parametrize("name", ["xnnpack", "ethos-u", "cadence", "qualcomm-8a8w", "x86-inductor"])
def test_keep_float_with_each_kind_of_quantizer(name):
    net = conv_net(lambda m, x: m.last(pooling_block(m, x)[:, 2:6]), "conv", "last")
    backend, x = BACKENDS[name], image()
    options = Options(keep_float=["conv"])
    model = prepare_pt2e(backend.export(net, (x,)), backend.quantizer(), options=options)
    model(x)
    converted = OURS.convert(model)
    convs = converted.graph.find_nodes(op="call_function", target=aten.conv2d.default)
    assert ["dequantize" in str(conv.args[1].target) for conv in convs] == [False, True]
    assert snr(net(x), converted(x)) > 30


def test_cadence_derives_a_bias_scale_for_each_call():
    net, inputs = conv_net(lambda m, x, y: (m.conv(x), m.conv(y))), (image() * 100, image(1))
    ratios = {}
    for side, prepare in PREPARE.items():
        model, _ = prepared_by(prepare, "cadence", net, inputs)
        model(*inputs)
        conv = model.graph.find_nodes(op="call_function", target=aten.conv2d.default)[1]
        x, w, b = (model.get_submodule(a.target).calculate_qparams()[0] for a in conv.args[:3])
        ratios[side] = (b / (x * w)).item()
    assert ratios["ours"] == pytest.approx(1)
    assert ratios["stock"] > 50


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
    assert errors["ours"] < 0.1
    assert errors["stock"] > 1
