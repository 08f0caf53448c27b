"""Making room for a bias keeps what a spec or an observer guarantees of a scale."""

import dataclasses

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import MinMaxObserver

from harness.judges.sides import OURS, export, layers_in, snr, warning_kinds
from harness.models.graphs import FIXED, INT8, ByFunction, annotate, built_by, derived

pytestmark = pytest.mark.usefixtures("without_gradients")


class PowerOfTwo(MinMaxObserver):
    def calculate_qparams(self):
        scale, zero = super().calculate_qparams()
        return scale.log2().ceil().exp2(), zero


def converted(of_input, of_weight):
    """Return the scales of a linear's input and weight, whose bias overflows, and its figure."""

    def annotator(nodes):
        x, weight, bias = (node := nodes["linear"]).args
        annotate(node, {x: of_input, weight: of_weight, bias: derived((x, node), (weight, node))})

    net, x = nn.Linear(8, 4), torch.randn(16, 8) * 1e-3
    net.weight.mul_(1e-4)
    net.bias.fill_(3)
    (model := OURS.prepare(export(net, x), ByFunction(annotator)))(x)
    (layer,) = layers_in(model := OURS.convert(model))
    return *(operand.args[1] for operand in layer.args[:2]), snr(net(x), model(x))


def fixed(scale):
    return dataclasses.replace(FIXED, scale=scale, zero_point=0)


def test_a_fixed_weight_scale_stays_and_the_inputs_rises():
    _, of_weight, figure = converted(INT8, fixed(2**-21))
    assert of_weight == 2**-21
    assert figure > 40


def test_with_two_fixed_scales_it_only_warns():
    with warning_kinds() as kinds:
        assert converted(fixed(2**-15), fixed(2**-21))[:2] == (2**-15, 2**-21)
    assert kinds == ["bias-overflow"]


def test_a_power_of_two_stays_one():
    _, of_weight, figure = converted(fixed(2**-15), built_by(PowerOfTwo))
    assert torch.tensor(of_weight).log2().frac() == 0
    assert figure > 40
