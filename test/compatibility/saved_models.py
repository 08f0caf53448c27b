"""The models whose checkpoints are in saved/.

Commit 45d909d wrote ptq.pt, qat.pt and slice.pt, from the first two models here. Each of the other
files was written by the commit in its name: run this file with that commit's package on the path.
It adds the models that the file lacks, and leaves the others as they are.
"""

import copy
import pickle
import re
import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantize_pt2e

import torchao_pt2e_fix as fix
from harness.backends.quantizers import BACKENDS
from harness.models.graphs import INT8, QAT_INT8, ByFunction, annotate, aten, every_op
from harness.models.small import Net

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


def prepared(net, is_qat=False, choose=quantizer):
    prepare = fix.prepare_qat_pt2e if is_qat else fix.prepare_pt2e
    model = torch.export.export(copy.deepcopy(net).train(is_qat), (X,)).module()
    return prepare(model, choose(QAT_INT8 if is_qat else INT8))


def with_writes(step):
    torch.manual_seed(0)
    return Net(step, conv=nn.Conv2d(2, 2, 1))


def scaled_slice(m, x):
    h = m.conv(x)
    h[:, :1] = h[:, :1] * 8
    return m.conv(h)


def into_the_input(m, x):
    x[:1] = m.conv(x * 2)[1:2].detach()
    return m.conv(x)


def plain_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 2, 1))


PREPARED = {
    "a write that stock gets right": lambda: prepared(with_a_slice_written()),
    "a write that stock loses": lambda: prepared(with_writes(scaled_slice), choose=every_op),
    "the same in QAT": lambda: prepared(with_writes(scaled_slice), True, every_op),
    "a write to an input": lambda: prepared(with_writes(into_the_input), choose=every_op),
}


def shipped(step, name, wide=None, layout=None, **options):
    torch.manual_seed(0)
    parts = {x: nn.Linear(4, 4) if name.startswith("vulkan") else nn.Conv2d(2, 2, 1) for x in "ab"}
    net, backend = Net(step, **parts, state=torch.zeros_like(X)), BACKENDS[name]
    quantizer = backend.quantizer()
    if wide:
        quantizer = fix.MixedQuantizer(quantizer, BACKENDS[wide].quantizer(), widen=["b"])
    options |= {"layout": layout} if layout else {}
    exported = backend.export(net, backend.laid_out((X,)))
    return fix.prepare_pt2e(exported, quantizer, options=fix.Options(**options))


def relu_and_cat(m, x):
    return torch.cat([m.a(x).relu(), m.b(x)], 1)


def relu_written_later(m, x):
    joined = torch.cat([h := m.a(x).relu(), m.b(x)], 1)
    h[:, :1] = 0
    return joined * h.sum()


def streaming(m, x):
    window = torch.cat([m.state[..., 2:], x[..., :2]], -1)
    m.state.copy_(window)
    return m.b(m.a(window))


# With shipped quantizers: how to prepare each, and the releases that gave it other observers than
# it has now. They need ExecuTorch.
SHIPPED = {
    "a split pattern": (
        partial(shipped, lambda m, x: m.b(m.a(x).relu()), "xnnpack", keep_float=[":relu:0@a"]),
        ["0.4"],
    ),
    "Arm's relu": (partial(shipped, relu_and_cat, "ethos-u"), ["0.4"]),
    "Arm's buffer": (
        partial(shipped, lambda m, x: m.b(m.state.add_(m.a(x))), "ethos-u"),
        ["0.4", "0.5"],
    ),
    "Arm's input": (partial(shipped, lambda m, x: m.a(x.div_(9)), "ethos-u"), ["0.4", "0.5"]),
    "Arm's sound relu": (
        partial(shipped, lambda m, x: m.b(m.a(x).relu().tile(1, 1, 2, 1)), "ethos-u"),
        ["0.5"],
    ),
    "Cortex-M's relu": (partial(shipped, relu_and_cat, "cortex-m"), ["0.4", "0.5"]),
    "Cadence's relu": (partial(shipped, relu_and_cat, "cadence-fused"), ["0.4", "0.5"]),
    "only weights": (
        partial(shipped, lambda m, x: m.b(m.a(x)), "vulkan-weights", keep_float=["b"]),
        ["0.5"],
    ),
    "only weights, mixed": (
        partial(shipped, lambda m, x: m.b(m.a(x)), "vulkan-4-bits", "vulkan-weights"),
        ["0.4", "0.5"],
    ),
    # Release 0.6 kept the first relu apart, and let the second share with the buffer of zeros.
    "a relu beside a buffer": (
        partial(
            shipped,
            lambda m, x: torch.cat([m.b(relu_and_cat(m, x)[:, 1:3]).relu(), m.state], 1),
            "ethos-u",
        ),
        ["0.6"],
    ),
    "a relu that is written later": (partial(shipped, relu_written_later, "ethos-u"), ["0.7"]),
    "Cortex-M's stream": (partial(shipped, streaming, "cortex-m"), []),
    "nothing mended": (partial(shipped, relu_and_cat, "xnnpack"), []),
}


def trained(name, layout=None):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2), nn.ReLU())
    exported, quantizer = BACKENDS[name].export(net, (X,)), BACKENDS[name].quantizer(is_qat=True)
    return fix.prepare_qat_pt2e(exported, quantizer, options=fix.Options(layout=layout))


def in_eval(model):
    return fix.move_exported_model_to_eval(copy.deepcopy(model))


# Each with whether its converted state has had other keys since release 0.6.
TRAINED = {
    "Arm's folded bias": (partial(trained, "ethos-u"), True),
    "Cadence's norm": (partial(trained, "cadence"), False),
    "XNNPACK's folded bias": (partial(trained, "xnnpack"), False),
}


def converted(is_qat, switches, x=X):
    """The first release had no convert and no switch of its own."""
    model = prepared(plain_norm(), is_qat)
    model(x)
    model = getattr(fix, "convert_pt2e", quantize_pt2e.convert_pt2e)(model)
    to_eval = getattr(fix, "move_exported_model_to_eval", pt2e.move_exported_model_to_eval)
    return to_eval(model) if switches else model


CONVERTED = {"ptq": (False, False), "qat": (True, False), "qat, switched": (True, True)}

COMMITS = ["45d909d", "048e963", "591e56a", "a3f8aa6", "1513612", "40fe9e3", "60c7424"]


def with_fitted_ranges():
    """Calibration on larger inputs leaves something for `fit_ranges` to gain."""
    model = fix.calibrate(prepared(plain_norm(), choose=every_op), [X * 40])
    return fix.fit_ranges(model, [X.roll(at) * (1 + at % 3 / 4) + 0.1 for at in range(0, 96, 5)])


def both_states(model):
    """Convert the model, and return its prepared state, its converted state and itself."""
    state, model = copy.deepcopy(model.state_dict()), fix.convert_pt2e(model)
    return state, copy.deepcopy(model.state_dict()), model


def save_states(commit):
    saved, release = {}, COMMITS.index(commit)
    for name, make in PREPARED.items():
        (model := make())(X.clone())
        state = copy.deepcopy(model.state_dict())
        saved[name] = state, model(X * 2).detach(), model.state_dict()
    for name, arguments in CONVERTED.items():
        model = converted(*arguments)
        saved[name] = model.state_dict(), model(X).detach()
    if release >= COMMITS.index("a3f8aa6"):
        for name, (make, _) in SHIPPED.items():
            (model := make())(X.clone())
            *states, model = both_states(model)
            saved[name] = *states, model(X.clone()).detach()
    if release >= COMMITS.index("40fe9e3"):
        for name, (make, _) in TRAINED.items():
            (model := make())(X.clone())
            *states, model = both_states(model)
            saved[name] = *states, in_eval(model)(X.clone()).detach()
    if release >= COMMITS.index("60c7424"):
        *states, model = both_states(with_fitted_ranges())
        saved["fitted ranges"] = *states, model(X).detach()
    path = FOLDER / f"{commit}.pt"
    torch.save(saved | (torch.load(path) if path.exists() else {}), path)


def save_report(commit):
    (model := prepared(with_norms(), choose=every_op))(X)
    for node in model.graph.nodes:  # No folder of the machine that saves it.
        node.meta["stack_trace"] = re.sub('File "[^"]*/', 'File "', node.stack_trace or "")
    report = fix.explain(model, inputs=[(X * 2,)])
    (FOLDER / f"report_{commit}.pickle").write_bytes(pickle.dumps(report))
    (FOLDER / f"report_{commit}.json").write_text(report.to_json())


if __name__ == "__main__":
    save_states(commit := sys.argv[1])
    if commit != "45d909d" and not (FOLDER / f"report_{commit}.json").exists():
        save_report(commit)
