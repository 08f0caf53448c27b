"""Ops that are written out are joined, and those that only look like them are not."""

import math

import pytest
import torch
from torch import nn

from harness.judges.sides import export, snr
from harness.models.small import Net
from torchao_pt2e_fix import equalize
from torchao_pt2e_fix.graph import ops

pytestmark = pytest.mark.usefixtures("without_gradients")

C = math.sqrt(2 / math.pi)


def ops_after(function):
    net = Net(function, gain=torch.randn(8), matrix=torch.randn(8, 8), fc=nn.Linear(8, 8))
    x = torch.randn(8, 8)
    model = equalize(export(net, x.clone()))
    assert snr(net(x.clone()), model(x.clone())) > 100
    return [name for name in map(ops.name_of, model.graph.nodes) if name]


def mean_square(x, dim=-1):
    return x.pow(2).mean(dim, keepdim=True)


JOINED = [
    ("gelu", lambda m, x: 0.5 * x * (1.0 + torch.tanh(C * (x + 0.044715 * x.pow(3.0))))),
    ("gelu", lambda m, x: x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))),
    ("rms_norm", lambda m, x: m.gain * (x * torch.rsqrt(mean_square(x) + 1e-5))),
    ("rms_norm", lambda m, x: x / (0.1 + (x * x).mean(1, keepdim=True)).sqrt()),
    ("linear", lambda m, x: torch.addmm(m.gain, x, m.matrix)),
    ("linear", lambda m, x: m.fc(x) * m.gain),
]


@pytest.mark.parametrize(("name", "function"), JOINED)
def test_it_is_joined(name, function):
    assert ops_after(function) == [name]


def written_in_between(m, x):
    root = torch.rsqrt(mean_square(x) + 1e-5)
    x.add_(1)
    return x * root


LOOK_ALIKES = [
    ("tanh", lambda m, x: 0.5 * x * (1.0 + torch.tanh(C * (x + 0.0447 * x.pow(3))))),
    ("tanh", lambda m, x: 0.5 * x * (1.0 + torch.tanh(C * (x + 0.044715 * x.pow(2))))),
    ("tanh", lambda m, x: 0.5 * x.T * (1.0 + torch.tanh(C * (x + 0.044715 * x.pow(3))))),
    ("rsqrt", lambda m, x: x * torch.rsqrt(mean_square(x, 0) + 1e-5)),
    ("rsqrt", lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-5)),
    ("rsqrt", lambda m, x: x.T * torch.rsqrt(mean_square(x) + 1e-5)),
    ("sqrt", lambda m, x: x / (mean_square(x).sqrt() + 0.1)),
    ("rsqrt", written_in_between),
    ("addmm", lambda m, x: torch.addmm(m.gain, x, m.matrix, alpha=2)),
    ("addmm", lambda m, x: torch.addmm(m.gain, m.matrix, x)),
    ("mul", lambda m, x: m.fc(x) * m.gain[:, None]),
    ("mul", lambda m, x: (h := m.fc(x)) * m.gain + h),
]


@pytest.mark.parametrize(("name", "function"), LOOK_ALIKES)
def test_a_look_alike_is_left(name, function):
    assert name in ops_after(function)
