"""Batch norm: folded right for PTQ, and with its own settings through QAT."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import allow_exported_model_train_eval

import torchao_pt2e_fix as fix
from harness.judges.fingerprint import describe, outline
from harness.judges.sides import FLOWS, MIXED, OURS, STOCK, export, snr, warning_kinds
from harness.marks import IS_STOCK, NEEDS_STOCKS_NORM_STEPS
from harness.models.graphs import ByFunction, aten
from harness.models.random_norms import (
    batch,
    follows_in_training,
    is_right,
    layer_quantizer,
    outcomes,
    random_norm_model,
    with_statistics,
)
from harness.models.small import Net
from torchao_pt2e_fix.report import Site

YOLO = {"eps": 1e-3, "momentum": 0.03}


def net_of(step, layer=None, **settings):
    torch.manual_seed(0)
    layer = layer or nn.Conv2d(4, 4, 3, padding=1, bias=False)
    norms = {name: nn.BatchNorm2d(4, **settings) for name in ("bn", "other")}
    return with_statistics(Net(step, conv=layer, **norms)).eval()


def plain(m, x):
    return m.bn(m.conv(x))


def norms_in(model):
    return model.graph.find_nodes(op="call_function", target=aten.batch_norm.default)


def reasons(prepared):
    return [f.message for f in fix.explain(prepared).findings if f.kind == "norm-left"]


def with_weight_norm():
    return nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))


@pytest.mark.parametrize(
    ("step", "layer"),
    [
        (lambda m, x: m.bn(m.conv(x)) + m.bn(m.conv(x * x)), None),
        (lambda m, x: m.bn(m.conv(x)) + m.other(m.conv(x * x)), None),
        (lambda m, x: m.bn(m.conv(x)) + m.conv(x * x), None),
        (lambda m, x: m.other(m.bn(m.conv(x))) + m.bn(m.conv(x * x)), None),
        (plain, lambda: nn.ConvTranspose2d(4, 4, 2, groups=2)),
        (plain, with_weight_norm),
    ],
)
def test_norms_that_stock_folds_wrongly(step, layer):
    net = net_of(step, layer and layer())
    before = copy.deepcopy(net.state_dict())
    prepared = fix.prepare_pt2e(torch.export.export(net, (batch(),)).module(), ByFunction(len))
    assert snr(net(batch()), prepared(batch())) > 100
    assert not norms_in(prepared)
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)
    if IS_STOCK and layer is None:
        assert not is_right(net, STOCK, is_qat=False)
    elif IS_STOCK:
        with pytest.raises(
            (RuntimeError, ValueError), match="must match the size|Expected get_attr"
        ):
            STOCK.prepare(export(net, batch()), ByFunction(len))


def branching(m, x):
    return m.bn(h := m.conv(x)) + h


@pytest.mark.parametrize(
    ("net", "words", "expected"),
    [
        (lambda: net_of(branching), "another op reads", []),
        (lambda: net_of(plain).train(), "training mode", ["norm-left"]),
        (lambda: net_of(plain, track_running_stats=False), "no running statistics", []),
        (
            lambda: net_of(
                lambda m, x: m.bn(
                    torch.conv2d(x, x[:1].transpose(0, 1).expand(4, 4, 4, 4), padding=1)
                )
            ),
            "change from call to call",
            [],
        ),
    ],
)
def test_a_norm_that_cannot_be_folded_is_left_and_explained(net, words, expected):
    net = net()
    with warning_kinds() as kinds:
        prepared = fix.prepare_pt2e(export(net, batch()), layer_quantizer(False))
    assert snr(net(batch()), prepared(batch())) > 100
    assert kinds == expected
    (reason,) = reasons(copy.deepcopy(prepared))
    assert words in reason


@pytest.mark.slow
@pytest.mark.parametrize("is_qat", [False, True])
def test_random_models_follow_the_float_model(is_qat):
    assert [outcomes(seed, {"ours": OURS}, is_qat)["ours"] for seed in range(20)] == ["right"] * 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_qat", "seed"),
    [*((False, seed) for seed in range(8)), pytest.param(True, 3, marks=NEEDS_STOCKS_NORM_STEPS)],
)
def test_where_stock_is_right_every_stage_is_stocks(is_qat, seed):
    """The fold of torchao 0.13 needs a strict export."""
    net, stages = random_norm_model(seed, ordinary=True).train(is_qat), []
    for flow in FLOWS.values():
        quantizer = layer_quantizer(is_qat, per_channel=seed % 2, bias=seed % 4 == 0)
        model = flow.prepare(export(net, batch(), strict=is_qat), quantizer, is_qat)
        stages.append([describe(model)])
        model(batch())
        if is_qat:
            stages[-1].append(describe(flow.to_eval(model)))
        model = flow.convert(model)
        stages[-1] += [outline(model), model.code, model(batch(1)).tolist()]
    assert stages[0] == stages[1]


@NEEDS_STOCKS_NORM_STEPS
def test_a_change_of_mode_drops_unused_modules_as_stock_does():
    net = Net(lambda m, x: m.norm(x), norm=nn.BatchNorm2d(3), spare=nn.Linear(2, 2))
    x = torch.randn(2, 3, 4, 4)
    theirs, ours = (flow.to_eval(export(net, x)) for flow in FLOWS.values())
    assert ours.state_dict().keys() == theirs.state_dict().keys()


def dropping(m, x):
    return nn.functional.dropout(m.other(plain(m, x).relu()), 0.2, m.training)


def settings_of(model):
    dropouts = model.graph.find_nodes(op="call_function", target=aten.dropout.default)
    return [node.args[5:8] for node in norms_in(model)] + [node.args[1:] for node in dropouts]


@pytest.mark.parametrize(
    "way", ["ours", pytest.param("torchao's", marks=NEEDS_STOCKS_NORM_STEPS), "installed"]
)
def test_settings_survive_fusing_and_switching(way):
    net = net_of(dropping, **YOLO).train()
    if way == "installed":
        fix.install()
    flow = {"ours": OURS, "torchao's": MIXED, "installed": STOCK}[way]
    model = copy.deepcopy(flow.prepare(export(net, batch()), layer_quantizer(True), True))
    assert settings_of(flow.to_eval(model)) == [(False, 0.03, 1e-3)] * 2 + [(0.2, False)]
    allow_exported_model_train_eval(model).train() if way != "ours" else flow.to_train(model)
    assert settings_of(model) == [(True, 0.03, 1e-3)] * 2 + [(0.2, True)]
    assert follows_in_training(net, model)


@NEEDS_STOCKS_NORM_STEPS
def test_stock_resets_the_settings():
    model = STOCK.prepare_qat(export(net_of(dropping, **YOLO).train(), batch()), ByFunction(len))
    assert settings_of(STOCK.to_eval(model)) == [(False, 0.1, 1e-5)] * 2 + [(0.5, False)]


@pytest.mark.slow
@NEEDS_STOCKS_NORM_STEPS
def test_torchaos_convert_folds_what_we_fused_with_the_right_eps_and_weights():
    def step(m, x):
        return m.other(m.bn(m.conv(x)) + m.bn(m.conv(x * x)))

    net = net_of(step, nn.Conv2d(4, 4, 1), eps=0.1).train()
    model = fix.prepare_qat_pt2e(export(net, batch(), strict=True), layer_quantizer(True))
    assert follows_in_training(net, model)
    fix.move_exported_model_to_eval(model)(batch())
    with pytest.warns(fix.AnnotationWarning, match="(?s)stock-convert.*torchao_pt2e_fix.*in other"):
        converted = STOCK.convert(copy.deepcopy(model))
    assert len(norms_in(converted)) == 1
    assert snr(net.eval()(batch()), converted(batch())) > 60
    with warning_kinds() as kinds:
        converted = STOCK.to_eval(fix.convert_pt2e(model))
    assert kinds == []
    assert snr(net(batch()), converted(batch())) > 60


def test_a_frozen_norm_stays_frozen():
    net = net_of(plain)
    model = fix.prepare_qat_pt2e(export(net, batch()), layer_quantizer(True))
    assert follows_in_training(net, model)
    assert settings_of(model) == [(False, 0.1, 1e-5)]


def writes_its_input(m, x):
    h = x * 2
    y = plain(m, h)
    return h.relu_() + y


def out_of_order(m, x):
    first, second = plain(m, x), plain(m, x * 3)
    return second * 2 + first


@pytest.mark.parametrize("step", [writes_its_input, out_of_order])
def test_fusing_moves_nothing_past_a_write(step):
    net = net_of(step).requires_grad_(step is out_of_order)
    net.train()
    model = fix.prepare_qat_pt2e(export(net, batch()), ByFunction(len))
    assert snr(net(batch()), model(batch())) > 100
    torch.testing.assert_close(model.bn.running_mean, net.bn.running_mean)


def with_a_zero_weight():
    net = net_of(plain)
    net.bn.weight.data[0] = 0
    return net


@pytest.mark.parametrize(
    ("net", "words"),
    [
        (lambda: net_of(plain, nn.Conv2d(4, 4, 3, padding="same")), "Give it as numbers"),
        (lambda: net_of(plain, nn.ConvTranspose2d(4, 4, 1, groups=2)), "has groups"),
        (lambda: net_of(branching), "another op uses"),
        (with_a_zero_weight, "holds a zero"),
    ],
)
def test_what_qat_cannot_fuse_is_a_finding(net, words):
    net = net().train()
    model = fix.prepare_qat_pt2e(export(net, batch()), layer_quantizer(True))
    (reason,) = reasons(model)
    assert words in reason
    assert follows_in_training(net, model)


def test_other_dropouts_and_norms_switch_too():
    net = nn.Sequential(nn.Dropout2d(0.3), nn.InstanceNorm2d(4, track_running_stats=True))
    model = fix.move_exported_model_to_eval(export(net.train(), batch()))
    torch.testing.assert_close(model(batch()), net.eval()(batch()))


@pytest.mark.parametrize(
    "make", [nn.RReLU, *(partial(kind, 4, 4, 2, dropout=0.5) for kind in (nn.LSTM, nn.GRU, nn.RNN))]
)
def test_recurrent_dropout_and_rrelu_switch(make):
    net, x = Net(lambda m, x: m.part(x)[0], part=make()).train(), batch()[0]
    model = fix.move_exported_model_to_eval(export(net, x))
    torch.testing.assert_close(model(x), net.eval()(x))
    assert not torch.allclose(fix.move_exported_model_to_train(model)(x), net(x))


def test_the_dropout_of_attention_switches_both_ways():
    net, x = nn.MultiheadAttention(4, 2, dropout=0.5), torch.randn(3, 2, 4)
    wrapped = Net(lambda m, x: m.net(x, x, x, need_weights=False)[0], net=net)
    model = fix.move_exported_model_to_eval(export(wrapped.train(), x))
    torch.testing.assert_close(model(x), wrapped.eval()(x))
    model = fix.move_exported_model_to_train(copy.deepcopy(model))
    results = [(torch.manual_seed(0), each(x))[1] for each in (model, wrapped.train())]
    torch.testing.assert_close(*results)


def test_dropouts_and_norms_in_a_block_switch_too():
    def step(m, x):
        with torch.no_grad():
            h = m.part(x)
        return h + x

    net = Net(step, part=nn.Sequential(nn.BatchNorm2d(4), nn.Dropout(0.5), nn.Dropout2d(0.5)))
    model = fix.move_exported_model_to_eval(export(net.train(), batch()))
    torch.testing.assert_close(model(batch()), net.eval()(batch()))
    assert not torch.allclose(fix.move_exported_model_to_train(model)(batch()), net(batch()))


def test_a_mask_that_the_model_itself_draws_is_no_dropout():
    net = Net(lambda m, x: x * torch.empty_like(x).bernoulli_(0.5).div_(0.5))
    assert (fix.move_exported_model_to_eval(export(net, batch()))(batch()) == 0).any()


def test_a_functional_dropout_keeps_its_mode_as_with_stock_and_a_module_follows():
    class Sampling(nn.Dropout2d):
        def forward(self, x):
            return nn.functional.dropout2d(x, self.p, True)

    def step(m, x):
        never = nn.functional.dropout2d(
            x.clone(),  # An idle dropout returns its operand, which export would take for one.
            0.9,
            training=False,
        )
        return never, m.always(x.clone()), m.following(x.clone())

    net = Net(step, always=Sampling(0.9), following=nn.Dropout2d(0.9))
    for switch, is_on in (
        (OURS.to_train, [False, True, True]),
        (OURS.to_eval, [False, True, False]),
    ):
        for exported_in_training in (False, True):
            results = switch(export(net.train(exported_in_training), batch()))(batch())
            assert [not torch.equal(x, batch()) for x in results] == is_on


@pytest.mark.parametrize("flow", [OURS, pytest.param(MIXED, marks=NEEDS_STOCKS_NORM_STEPS)])
def test_a_norm_with_no_momentum_trains_with_stocks(flow):
    model = fix.prepare_qat_pt2e(export(net_of(plain, momentum=None), batch()), ByFunction(len))
    with pytest.warns(fix.AnnotationWarning, match="(?s)momentum: .*trains with 0.1.* in bn"):
        assert settings_of(flow.to_train(model)) == [(True, 0.1, 1e-5)]


@pytest.mark.parametrize("flow", [OURS, pytest.param(MIXED, marks=NEEDS_STOCKS_NORM_STEPS)])
def test_a_momentum_of_zero_that_was_exported_in_training_is_meant(flow):
    net = net_of(plain, momentum=0.0).train()
    model = fix.prepare_qat_pt2e(export(net, batch()), ByFunction(len))
    assert settings_of(flow.to_train(flow.to_eval(model))) == [(True, 0.0, 1e-5)]


def test_a_norm_kept_in_float_is_still_folded():
    net, options = net_of(plain, **YOLO).train(), fix.Options(keep_float=["conv", "bn"])
    model = fix.prepare_qat_pt2e(export(net, batch()), layer_quantizer(True), options=options)
    converted = fix.convert_pt2e(model)
    assert not norms_in(converted)
    assert snr(net.eval()(batch()), converted(batch())) > 100


def test_fused_ops_have_the_models_lines_and_shapes():
    model = fix.prepare_qat_pt2e(export(net_of(plain).train(), batch()), ByFunction(len))
    divisions = model.graph.find_nodes(op="call_function", target=aten.div.Tensor)
    assert [node.meta["val"].shape for node in divisions] == [(4,), batch().shape]
    assert {Site.of(node).module for node in divisions} == {"bn"}
