"""The hooks that keep our prepared models right in torchao's own switch and convert."""

import copy

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import observer

import torchao_pt2e_fix as fix
from harness.judges.sides import MIXED, OURS, STOCK, export
from harness.marks import NEEDS_STOCKS_NORM_STEPS
from harness.models.graphs import INT8, ByFunction, annotate, aten, built_by, fine_spec
from harness.models.random_writes import EXAMPLES, example_net, is_right

X = torch.ones(4, 4), torch.zeros(4, 4)
FLOAT32 = built_by(
    observer.PlaceholderObserver, INT8, dtype=torch.float32, quant_min=None, quant_max=None
)


def affine():
    from torchao.quantization.pt2e._affine_quantization import AffineQuantizedMinMaxObserver

    constructor = AffineQuantizedMinMaxObserver.with_args(
        target_dtype=torch.int16,
        mapping_type=observer.MappingType.SYMMETRIC,
        granularity=observer.PerTensor(),
    )
    return built_by(constructor, fine_spec(), qscheme=None)


def on_linears(spec):
    def annotator(nodes):
        for node in nodes.values():
            if node.target is aten.linear.default:
                annotate(node, {node.args[0]: spec})

    return ByFunction(annotator)


def decaying(m, x, y):
    before = m.fc(m.a) + x
    m.a.mul_(0.5)
    return before


@pytest.mark.parametrize("step", [EXAMPLES["a buffer read before its write"], decaying])
@pytest.mark.parametrize(
    "spec", [fine_spec, affine, lambda: FLOAT32], ids=["int", "affine", "float"]
)
@pytest.mark.parametrize("flow", [OURS, MIXED], ids=["our convert", "torchao's"])
def test_a_written_buffer_survives_convert_with_any_observer(step, spec, flow):
    net = example_net(step)
    assert is_right(net, fix.prepare_pt2e(export(net, *X), on_linears(spec())), flow)


@pytest.mark.parametrize(
    "copied", [copy.copy, lambda m: copy.copy(copy.deepcopy(m)), lambda m: copy.copy(copy.copy(m))]
)
def test_a_shallow_copy_has_the_hooks(copied):
    net = example_net(decaying)
    assert is_right(net, copied(fix.prepare_pt2e(export(net, *X), on_linears(fine_spec()))), MIXED)


def dropouts(model):
    return model.graph.find_nodes(op="call_function", target=aten.dropout.default)


def test_a_users_own_replacement_of_a_dropout_stands():
    model = fix.prepare_qat_pt2e(export(nn.Dropout(0.2), X[0]), ByFunction(len))
    (old,) = dropouts(model)
    with model.graph.inserting_before(old):
        new = model.graph.call_function(old.target, (old.args[0], 0.7, True))
    old.replace_all_uses_with(new)
    assert new.args[1:] == (0.7, True)


@NEEDS_STOCKS_NORM_STEPS
def test_torchaos_export_utils_keeps_the_settings_of_a_shallow_copy():
    model = fix.prepare_qat_pt2e(export(nn.Dropout(0.2), X[0]), ByFunction(len))
    assert [x.args[1:] for x in dropouts(STOCK.to_eval(copy.copy(model)))] == [(0.2, False)]


def test_a_users_own_removal_of_an_observer_is_no_convert():
    net = example_net(decaying)
    model = fix.prepare_pt2e(export(net, *X), on_linears(fine_spec()))
    count = len(model.graph.nodes)
    with model.graph.inserting_before(model.graph.output_node()):
        model.graph.erase_node(model.graph.call_function(aten.zeros.default, ([1],)))
    assert len(model.graph.nodes) == count
    assert is_right(net, model, MIXED)
