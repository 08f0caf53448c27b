"""The converted model holds only what it reads."""

import copy
import io

import pytest
import torch
from torch import nn

from harness.judges.sides import FLOWS, OURS, export
from harness.models.graphs import INT8, ByFunction, annotate, aten
from harness.models.small import Net

NETS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)), (1, 512)),
    "convnet": (
        lambda: nn.Sequential(nn.Conv2d(128, 256, 3), nn.BatchNorm2d(256), nn.Conv2d(256, 128, 3)),
        (1, 128, 5, 5),
    ),
}


def layers(nodes):
    for node in nodes.values():
        if node.target in (aten.linear.default, aten.conv2d.default):
            annotate(node, dict.fromkeys(node.args[:2], INT8))


def converted(net, x, flow=OURS):
    model = flow.prepare(torch.export.export(net, (x,)).module(), ByFunction(layers))
    model(x)
    return flow.convert(model)


def sizes(model, x):
    state, program = io.BytesIO(), io.BytesIO()
    torch.save(model.state_dict(), state)
    torch.export.save(torch.export.export(model, (x,)), program)
    return [len(file.getvalue()) for file in (state, program)]


@pytest.mark.parametrize("name", NETS)
def test_it_is_under_a_third_of_the_float_model(name):
    net, x = NETS[name][0]().eval(), torch.randn(NETS[name][1])
    before = sizes(net, x)
    after = sizes(converted(net, x), x)
    assert after[0] < before[0] / 3
    assert after[1] < before[1] / 3
    assert sizes(net, x)[0] == before[0]


def test_stocks_state_loads_strictly():
    net, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)
    stock, ours = (converted(copy.deepcopy(net), x, flow) for flow in FLOWS.values())
    assert stock.state_dict().keys() - ours.state_dict().keys() == {"0.weight"}
    outer = nn.Sequential(copy.deepcopy(ours))
    outer[0]._frozen_param0.zero_()
    outer.load_state_dict(nn.Sequential(stock).state_dict(), strict=True)
    assert torch.equal(outer(x), stock(x))


def test_a_weight_that_a_node_or_a_subgraph_still_reads_stays():
    def step(m, x):
        h = m.a(x) + m.b(x) + m.c(x) + m.a.weight.sum()
        return torch.cond(h.sum() > 0, lambda h: h @ m.b.weight, lambda h: -h, (h,))

    net, x = Net(step, **{name: nn.Linear(4, 4, bias=False) for name in "abc"}), torch.ones(2, 4)
    model = OURS.prepare(export(net, x), ByFunction(layers))
    model(x)
    model = OURS.convert(model)
    assert [key for key in model.state_dict() if "weight" in key] == ["a.weight", "b.weight"]
    torch.testing.assert_close(model(x), net(x), atol=0.05, rtol=0)
