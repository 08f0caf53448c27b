"""The models whose checkpoints are in saved/. Commit 45d909d wrote those, by running this file."""

from pathlib import Path

import torch
from torch import nn

from harness.graphs import INT8, QAT_INT8, ByFunction, annotate, aten
from harness.models import Net
from harness.sides import export
from torchao_pt2e_fix import prepare_pt2e, prepare_qat_pt2e

FOLDER = Path(__file__).with_name("saved")
X = torch.linspace(-2, 3, 96).sin().view(3, 2, 4, 4)


def with_norms(**settings):
    def step(m, x):
        h = m.first(m.conv(x)).relu_()
        h += x
        m.state.mul_(0.5).add_(h.detach())
        return m.second(m.other(h))

    torch.manual_seed(0)
    convs = {"conv": nn.Conv2d(2, 2, 1), "other": nn.Conv2d(2, 2, 1, bias=False)}
    norms = {name: nn.BatchNorm2d(2, **settings) for name in ("first", "second")}
    return Net(step, **convs, **norms, state=torch.zeros_like(X))


def with_a_slice_written():
    def step(m, x):
        out = torch.zeros_like(x)
        out[:2] = m.conv(x)[:2]
        return out

    torch.manual_seed(0)
    return Net(step, conv=nn.Conv2d(2, 2, 1))


def quantizer(spec):
    def annotator(nodes):
        for node in nodes.values():
            if node.target in (aten.conv2d.default, aten.cat.default):
                annotate(node, dict.fromkeys(node.all_input_nodes[:2], spec))
            elif node.target in (aten.batch_norm.default, aten.add_.Tensor) and node.users:
                annotate(node, output=spec)

    return ByFunction(annotator)


def prepared(net, is_qat=False):
    prepare = prepare_qat_pt2e if is_qat else prepare_pt2e
    return prepare(export(net.train(is_qat), X), quantizer(QAT_INT8 if is_qat else INT8))


if __name__ == "__main__":
    for name, model in {
        "ptq": prepared(with_norms()),
        "qat": prepared(with_norms(eps=0.05, momentum=0.03), is_qat=True),
        "slice": prepared(with_a_slice_written()),
    }.items():
        model(X)
        saved = {"state": {key: x.clone() for key, x in model.state_dict().items()}}
        saved["next_output"] = model(X * 2).detach()
        saved["next_state"] = dict(model.state_dict())
        torch.save(saved, FOLDER / f"{name}.pt")
