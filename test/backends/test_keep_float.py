"""What `keep_float` leaves must still lower: it never splits a pattern that the backend fuses."""

import random

import pytest
import torch
from torch import nn

from harness.backends.lowering import (
    as_pte,
    is_old_executorch,
    lowered,
    on_ethos_u,
    outside_xnnpack,
    run_apart,
)
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import snr
from harness.models.random_convnets import images, random_convnet
from harness.models.small import Net, conv_net, image
from torchao_pt2e_fix import Options, calibrate, convert_pt2e, prepare_pt2e
from torchao_pt2e_fix.sharing.patterns import OpIndex

pytestmark = pytest.mark.usefixtures("without_gradients")

X = images()[0]


def converted(net, name, keep_float=(), quantizer=None):
    backend, options = BACKENDS[name], Options(keep_float=keep_float)
    model = prepare_pt2e(
        backend.export(net, (X,)), quantizer or backend.quantizer(), options=options
    )
    return convert_pt2e(calibrate(model, images()))


def int8_convs(model):
    convs = model.graph.find_nodes(op="call_function", target=torch.ops.aten.conv2d.default)
    return ["dequantize" in conv.args[1].name for conv in convs]


@pytest.mark.parametrize(
    ("activation", "expected"),
    [(nn.ReLU, [False, False, True]), (nn.Tanh, [True, False, True])],
    ids=["fused", "not fused"],
)
def test_an_activation_takes_its_conv_along_only_if_they_are_fused(activation, expected):
    torch.manual_seed(0)
    convs = [nn.Conv2d(4, 4, 3, padding=1) for _ in range(3)]
    net = nn.Sequential(convs[0], activation(), convs[1], activation(), convs[2])
    model = converted(net, "xnnpack", [f"1:{activation.__name__.lower()}:0", "2:conv2d:0"])
    assert int8_convs(model) == expected
    assert "convolution" not in outside_xnnpack(model, (X,))
    assert snr(net(X), as_pte(model, (X,))(X)[0]) > 30


@pytest.mark.skipif(is_old_executorch(), reason="it cannot load a slice that is kept in float")
@pytest.mark.parametrize("seed", range(8))
def test_random_recipes_leave_no_layer_outside_the_delegate(seed):
    net, backend, rng = random_convnet(seed), BACKENDS["xnnpack"], random.Random(seed)
    plain = prepare_pt2e(backend.export(net, (X,)), backend.quantizer())
    names = [node.name for node in plain.graph.nodes if node.op == "call_function"]
    recipe = list(map(OpIndex(plain).portable, rng.sample(names, len(names) // 3 + 1)))
    model = converted(net, "xnnpack", recipe)
    assert not {"convolution", "linear", "addmm"} & set(outside_xnnpack(model, (X,)))
    assert snr(net(X), as_pte(model, (X,))(X)[0]) > snr(net(X), model(X)) - 3


@pytest.mark.parametrize("keep_float", [["a", "b"], ["a"], ["b"]], ids=str)
def test_qualcomms_cat_finds_the_observers_of_its_inputs(keep_float):
    def step(m, x):
        a = m.a(x)
        return a.sum(), torch.cat([a, m.c(m.b(a))], 1)

    net = conv_net(step, "a", "b", "c")
    assert snr(net(X)[1], converted(net, "qualcomm-8a8w", keep_float)(X)[1]) > 30


@pytest.mark.skipif(is_old_executorch(), reason="its quantizer splits the norm either way")
def test_arms_own_setting_keeps_a_layer_norm_whole():
    layers = {"a": nn.Linear(8, 8), "norm": nn.LayerNorm(8), "b": nn.Linear(8, 8)}
    net = Net(lambda m, x: m.b(m.norm(m.a(x))), **layers)
    quantizer = BACKENDS["ethos-u"].quantizer().set_module_name("norm", None)
    model = converted(net, "ethos-u", quantizer=quantizer)
    assert on_ethos_u(model, (X,)).cpu_ops == ["native_layer_norm"]


def test_a_conv_in_float_beside_an_output_of_the_delegate_runs():
    def step(m, x):
        h = m.a(x)
        return m.b(h), h

    net, backend = conv_net(step, "a", "b"), BACKENDS["xnnpack"]
    options = Options(keep_float=["b"])
    model = prepare_pt2e(backend.export(net, (image(),)), backend.quantizer(), options=options)
    model = convert_pt2e(calibrate(model, [image()]))
    outputs = run_apart(lowered(model, (image(),)), (image(),))
    assert min(map(snr, net(image()), outputs)) > 30
