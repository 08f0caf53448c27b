"""An address picks the same op in other exports of a model."""

import pytest
import torch
from torch import nn

from harness.judges.sides import export
from harness.models.graphs import INT8, every_op
from harness.models.small import Net
from torchao_pt2e_fix import AnnotationError, AnnotationWarning, Options, explain, prepare_pt2e
from torchao_pt2e_fix.sharing.patterns import OpIndex


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.out = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, past=None):
        keys = self.key(x) if past is None else torch.cat([past, self.key(x)])
        scores = x @ keys.t()
        if past is None:  # Only the prefill has a mask, and so one more add.
            scores = scores + torch.ones_like(scores).triu(1) * -9
        return self.out(scores.softmax(-1) @ keys) + x


def net(step):
    parts = {name: nn.Linear(4, 4) for name in "ab"}
    return Net(step, layers=nn.Sequential(Block(), Block()), **parts)


def exports():
    x, plain = torch.ones(3, 4), net(lambda m, x: m.layers(x))
    return {
        "plain": export(plain, x),
        "after other layers": export(net(lambda m, x: m.layers(m.b(m.a(x) + x))), x),
        "other shapes": export(
            plain, x.repeat(2, 1), dynamic_shapes=(({0: torch.export.Dim.AUTO},),)
        ),
        "decode": export(net(lambda m, x, p: m.layers[1](m.layers[0](x, p), p)), x[:1], x),
    }


def what(node):
    """Its op, its module, and those of its first operand."""
    return [(x.target, [*x.meta["nn_module_stack"].values()][-1][0]) for x in (node, node.args[0])]


@pytest.mark.parametrize("name", ["add_3", "linear_3", "softmax_1"])
def test_the_same_op_in_each_export(name):
    models = exports()
    address = OpIndex(models["plain"]).portable(name)
    (original,) = OpIndex(models["plain"]).ops([name])
    for kind, model in models.items():
        (node,) = OpIndex(model).ops([address])
        keep = 1 if name == "softmax_1" else 2  # Its operand is the mask's add, or the product.
        assert what(node)[:keep] == what(original)[:keep], kind


def in_float(patterns, model):
    prepared = prepare_pt2e(model, every_op(INT8), options=Options(keep_float=patterns))
    return {x.name for x in prepared.graph.nodes if "torchao_pt2e_fix_kept_float" in x.meta}


def test_options_take_addresses_and_globs_of_them():
    assert in_float("layers.1:add:0@out", exports()["plain"]) == {"add_3"}
    assert in_float("layers.*:add:0@out", exports()["plain"]) == {"add_1", "add_3"}


def test_other_patterns_keep_their_meaning():
    model = exports()["plain"]
    assert OpIndex(model).ops(["*@out"]) == set()
    odd = Net(
        lambda m, x: getattr(m, "a:linear:0")(m.a(x)),
        a=nn.Linear(4, 4),
        **{"a:linear:0": nn.ReLU()},
    )
    assert in_float("a:linear:0", export(odd, torch.ones(4))) == {"relu"}


def test_an_op_that_this_export_lacks_warns_and_a_module_that_it_lacks_is_refused():
    with pytest.warns(AnnotationWarning, match="pattern-unused.*layers.0:add:0@key"):
        assert in_float(["layers.0:add:0@key", "layers.0:add:0@out"], exports()["decode"]) == {
            "add"
        }
    with pytest.raises(AnnotationError, match="address of no op.*'layers.0:add:0@out'"):
        in_float("layer.0:add:0@out", exports()["decode"])


def test_advice_offers_its_ops_by_address():
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    model = net(lambda m, x: m.layers(x))
    report = explain(prepare_pt2e(export(model, x), every_op(INT8)), inputs=[x])
    advice = report.suggest_float(report.sqnr + 3)
    assert advice
    assert all(":" in entry for entry in advice.recipe)
    assert in_float(advice.recipe, export(model, x)) == set(advice)


def test_isolate_takes_an_address():
    def groups(**options):
        model = prepare_pt2e(exports()["plain"], every_op(INT8), options=Options(**options))
        return [group.sites for group in explain(model).groups]

    assert groups(isolate="layers.1:add:0@out") == groups(isolate="add_3") != groups()
