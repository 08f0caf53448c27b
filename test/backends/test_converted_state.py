"""A converted model comes back from its `state_dict`, and has the scales that QAT trained."""

import copy
import dataclasses
import io

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import disable_fake_quant, disable_observer, enable_fake_quant

from harness.backends.lowering import as_pte, is_old_executorch
from harness.backends.quantizers import BACKENDS
from harness.judges.against_a_loop import architecture
from harness.judges.sides import OURS, STOCK, snr, warning_kinds
from harness.models.graphs import KEY, ByFunction, annotate, derived
from harness.models.small import Net, image

pytestmark = pytest.mark.usefixtures("without_gradients")

XNNPACK = BACKENDS["xnnpack"]
X = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))


def mlp(activation=nn.ReLU, width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, width), activation(), nn.Linear(width, 8))


def converted(net, batch, name="xnnpack", flow=OURS, **settings):
    model = flow.prepare(BACKENDS[name].export(net, batch), BACKENDS[name].quantizer())
    model(*batch)
    return flow.convert(model, **settings)


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("fold_quantize", [True, False])
@pytest.mark.parametrize("name", ["xnnpack", "ethos-u", "qualcomm-8a8w"])
def test_the_scales_come_back_with_the_state(name, fold_quantize):
    saved = converted(mlp(), (X,), name, fold_quantize=fold_quantize)
    model = copy.deepcopy(converted(mlp(), (X / 50,), name, fold_quantize=fold_quantize))
    with warning_kinds() as kinds:
        model.load_state_dict(saved_and_loaded(saved.state_dict()))
    assert kinds == []
    assert torch.equal(model(X), saved(X))
    assert torch.equal(torch.export.export(model, (X,)).module()(X), saved(X))


@pytest.mark.skipif(is_old_executorch(), reason="its XNNPACK quantizer rounds indices")
def test_a_transformer_inside_another_module():
    _, net, batch = architecture("bert")
    saved, model = (nn.ModuleList([converted(net, batch(seed))]) for seed in (0, 1))
    assert not torch.equal(model[0](*batch(2)), saved[0](*batch(2)))
    model.load_state_dict(saved_and_loaded(saved.state_dict()))
    assert torch.equal(model[0](*batch(2)), saved[0](*batch(2)))


def test_an_export_with_another_batch_size_is_the_same_graph():
    saved, model = converted(mlp(), (X,)), converted(mlp(), (X[:1],))
    model.load_state_dict(saved.state_dict())
    assert torch.equal(model(X[:1]), saved(X)[:1])


def test_a_switch_of_mode_leaves_it_the_same_graph():
    def step(m, x):
        return m.drop(m.fc(x)).sin() + m.drop(x) * x.cos()

    net = Net(step, fc=nn.Linear(16, 16), drop=nn.Dropout())
    saved, model = OURS.to_eval(converted(net, (X,))), converted(net, (X / 9,))
    model.load_state_dict(saved.state_dict())
    assert torch.equal(OURS.to_eval(model)(X), saved(X))


@pytest.mark.parametrize("other", [mlp(nn.Sigmoid), mlp(nn.Tanh, 12)], ids=["an op", "a size"])
def test_a_state_from_another_graph_changes_nothing(other):
    model = converted(mlp(nn.Tanh), (X,))
    before = model(X)
    with pytest.raises(RuntimeError, match="Nothing was loaded"):
        model.load_state_dict(converted(other, (X * 9,)).state_dict(), strict=False)
    assert torch.equal(model(X), before)


def test_a_state_with_no_scales_loads_and_says_so():
    model, theirs = converted(mlp(), (X,)), converted(mlp(), (X,), flow=STOCK)
    updated = model.state_dict()
    updated.update(theirs.state_dict())  # It still has the model's own metadata.
    for state in (
        theirs.state_dict(),
        {k: x.clone() for k, x in model.state_dict().items()},
        updated,
    ):
        with warning_kinds() as kinds:
            model.load_state_dict(state)
        assert kinds == ["scales-missing"]
        assert torch.equal(model(X), theirs(X))


def updated(state, own):
    own.update(state)
    return own


def cloned(state, _):
    state.update({key: x.clone() for key, x in state.items()})
    return state


@pytest.mark.parametrize(
    "carry", [updated, cloned, lambda x, _: copy.copy(x), lambda x, _: dict(x)]
)
def test_the_scales_follow_the_weights_into_another_dict(carry):
    saved, model = converted(mlp(), (X,)), converted(mlp(), (X / 50,))
    model.load_state_dict(carry(saved_and_loaded(saved.state_dict()), model.state_dict()))
    assert torch.equal(model(X), saved(X))


def test_a_load_of_only_a_head_leaves_the_scales_of_the_body():
    saved, model = (nn.Sequential(converted(mlp(), (x,)), nn.Linear(8, 2)) for x in (X / 50, X))
    state, before = saved.state_dict(), model[0](X)
    for key in [key for key in state if key.startswith("0.")]:
        del state[key]
    with warning_kinds() as kinds:
        model.load_state_dict(state, strict=False)
    assert kinds == []
    assert torch.equal(model(X), saved[1](before))


@pytest.mark.parametrize(
    "spoil", [lambda x: x.pop("_frozen_param0"), lambda x: x.update({"2.bias": X})]
)
def test_a_load_that_fails_leaves_no_weights_behind_other_scales(spoil):
    state, model = (
        converted(
            mlp().apply(lambda x: hasattr(x, "weight") and x.weight.neg_()), (X / 50,)
        ).state_dict(),
        converted(mlp(), (X,)),
    )
    before = model(X)
    spoil(state)
    with pytest.raises(RuntimeError, match="Nothing was loaded"):
        model.load_state_dict(state)
    assert torch.equal(model(X), before)


def test_a_model_with_only_integers_still_has_a_parameter_that_tells_its_device():
    model = converted(mlp(), (X,), "ethos-u")
    assert [(x.device, x.dtype, x.numel()) for x in model.parameters()] == [(X.device, X.dtype, 0)]
    assert all(key.startswith(("_frozen", "_scale", "_zero")) for key in model.state_dict())
    torch.export.save(torch.export.export(model, (X,)), file := io.BytesIO())
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(X), model(X))


def test_an_unsigned_weight_is_not_blamed_on_its_signs():
    spec = dataclasses.replace(
        for_qat().global_config.weight, dtype=torch.uint8, quant_min=0, quant_max=15
    )
    quantizer = ByFunction(lambda nodes: annotate(nodes["linear"], {nodes["linear"].args[1]: spec}))
    with pytest.warns(UserWarning, match="scale-changed: .* unsigned range"):
        OURS.convert(trained(mlp(), X, quantizer))


def test_stock_loads_our_state_strictly():
    ours, theirs = (converted(mlp(), (X,), flow=x, fold_quantize=False) for x in (OURS, STOCK))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert not theirs.load_state_dict(saved_and_loaded(ours.state_dict())).unexpected_keys


def for_qat(limit=7, is_per_channel=True):
    limits = {"weight_qmin": -limit, "weight_qmax": limit}
    return XNNPACK.quantizer(is_qat=True, is_per_channel=is_per_channel, **limits)


def trained(net, x, quantizer, flow=OURS):
    model = flow.prepare_qat(XNNPACK.export(net.train(), (x,)), quantizer)
    for _ in range(3):
        model(x)
    OURS.to_eval(model)(x)
    return model.apply(disable_observer)


def conv_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3))


@pytest.mark.parametrize("is_per_channel", [False, True])
@pytest.mark.parametrize(("make", "x"), [(mlp, X), (conv_norm, image(size=8))], ids=["mlp", "norm"])
def test_convert_keeps_the_scales_of_training(make, x, is_per_channel):
    model = trained(make(), x, for_qat(is_per_channel=is_per_channel))
    expected = model(x)
    with warning_kinds() as kinds:
        model = OURS.convert(model)
    assert kinds == []
    assert snr(expected, model(x)) > 38
    assert snr(expected, as_pte(model, (x,))(x)[0]) > 38


def test_a_derived_bias_follows_the_trained_scale():
    quantizer = for_qat(is_per_channel=False)
    annotate = quantizer.annotate

    def with_derived_biases(model):
        for node in annotate(model).graph.nodes:
            if node.target is torch.ops.aten.linear.default:
                x, weight, bias = node.args
                spec = derived((x, node), (weight, node))
                node.meta[KEY].input_qspec_map[bias] = dataclasses.replace(spec, quant_min=-(2**31))

    quantizer.annotate = with_derived_biases
    model = trained(mlp(), X, quantizer)
    expected, model = model(X), OURS.convert(model)
    for linear in model.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        of_input, of_weight, of_bias = (operand.args[1] for operand in linear.args)
        assert of_bias == pytest.approx(of_input * of_weight)
    assert snr(expected, as_pte(model, (X,))(X)[0]) > 38


def test_a_channel_of_one_sign_keeps_a_zero_point_that_can_ship():
    net = mlp(nn.Identity)
    net[0].weight[:8].abs_()
    with warning_kinds() as kinds:
        model = OURS.convert(trained(net, X, for_qat()))
    assert kinds == ["scale-changed"]
    assert snr(model(X), as_pte(model, (X,))(X)[0]) > 35


@pytest.mark.parametrize(
    "switches", [[], [disable_fake_quant], [disable_fake_quant, enable_fake_quant]]
)
@pytest.mark.parametrize("is_per_channel", [False, True])
def test_scales_that_training_did_not_use_or_that_are_close_are_stocks(switches, is_per_channel):
    results = []
    for flow in (STOCK, OURS):
        quantizer = for_qat(7 if switches else 127, is_per_channel)
        model = flow.prepare_qat(XNNPACK.export(mlp(), (X,)), quantizer)
        for switch in switches[:1]:
            model.apply(switch)
        model(X)
        for switch in switches[1:]:
            model.apply(switch)
        with warning_kinds() as kinds:
            results.append(flow.convert(model)(X))
        assert kinds == []
    assert torch.equal(*results)
