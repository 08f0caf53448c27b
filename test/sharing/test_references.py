"""References that stock cannot follow: forwards, very deep, or in a ring."""

import dataclasses

import pytest
import torch
from torchao.quantization.pt2e import PlaceholderObserver
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e as stock_prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationSpecBase

from harness.judges.sides import export, observers_of, our_prepare, stock_prepare, warning_kinds
from harness.models.graphs import (
    INT8,
    INT16,
    UINT8,
    Builder,
    ByFunction,
    Shared,
    annotate,
    annotate_all,
    annotate_sharing,
    aten,
    built_by,
    derived,
)
from harness.models.small import Net
from torchao_pt2e_fix import AnnotationWarning, Options, prepare, prepare_pt2e
from torchao_pt2e_fix.compat.names import torchaos_prepare
from torchao_pt2e_fix.compat.releases import torchao_version


def prepared_sites(model, **options):
    observers = {}
    with warning_kinds() as kinds:
        our_prepare(model, {}, False, lambda _, m: observers.update(m), options=Options(**options))
    return observers, kinds


@pytest.mark.parametrize("first", [torch.clone, torch.minimum])
def test_the_shortest_loops_recurse_in_stock_before_0_14(first):
    def share(nodes):
        annotate_sharing(nodes[first.__name__])
        annotate_sharing(nodes["eq"]).meta["quantization_annotation"].output_qspec = None

    net = Net(lambda m, x, y: (first(x) if first is torch.clone else first(x, y)) == x)
    inputs = torch.ones(2), torch.zeros(2)
    assert len(observers_of(prepare_pt2e(export(net, *inputs), ByFunction(share)))) == 1
    if torchao_version().startswith("0.13."):
        with pytest.raises(RecursionError):
            stock_prepare_pt2e(export(net, *inputs), ByFunction(share))
    else:
        assert len(observers_of(stock_prepare_pt2e(export(net, *inputs), ByFunction(share)))) == 1


def test_a_derived_spec_may_come_before_its_sources():
    def build():
        b = Builder()
        bias, x = b.input("bias"), b.input("x")
        add = b.call(aten.add.Tensor, bias, x)
        annotate(add, {bias: derived((x, add), add), x: INT8}, UINT8)
        return b.finish(add)

    with pytest.raises(KeyError):
        stock_prepare(build(), {}, False)
    on_bias, on_x, on_add = prepared_sites(build())[0].values()
    assert on_bias.obs_or_fqs == [on_x, on_add]


@pytest.mark.slow
@pytest.mark.parametrize("forwards", [False, True])
def test_a_chain_20000_deep(forwards):
    b = Builder()
    chain = [b.input()]
    for _ in range(20_000):
        chain.append(b.call(aten.relu.default, chain[-1]))
    model = b.finish(chain[-1])
    order = chain[::-1] if forwards else chain
    annotate(order[0], output=INT8)
    for previous, node in zip(order, order[1:], strict=False):
        annotate(node, output=Shared(previous))
    prepared = our_prepare(model, {}, False)
    assert len(list(prepared.children())) == 1
    assert len(prepared.graph.find_nodes(op="call_module")) == 20_001


def test_the_chain_that_ordering_alone_does_not_fix():
    b = Builder()
    first = annotate(b.input(), output=INT8)
    second = b.call(aten.relu.default, first)
    third = b.call(aten.relu.default, second)
    annotate(second, output=Shared(third))
    annotate(third, {second: Shared(second)}, Shared(first))
    assert len(set(prepared_sites(b.finish(third))[0].values())) == 1


@pytest.mark.parametrize(
    ("on_tensor", "on_output", "expected"),
    [
        (UINT8, INT16, torch.uint8),
        (None, INT16, torch.int16),
        (None, None, torch.int8),
        ("derived", INT16, torch.int16),
    ],
)
def test_what_a_ring_adopts(on_tensor, on_output, expected):
    b = Builder()
    x, y = b.input(), annotate(b.input("y"), output=INT8)
    add = b.call(aten.add.Tensor, x, x)
    annotate(add, {x: Shared((x, add))}, on_output)
    later = b.call(aten.relu.default, x)
    annotate(later, {x: derived(y) if on_tensor == "derived" else on_tensor})
    observers, kinds = prepared_sites(b.finish(add, later), fallback_spec=INT8)
    assert observers[x, add].dtype == expected
    assert observers[x, add] is not observers.get(add)
    assert kinds == ["ring"]


@pytest.mark.parametrize(("layout", "is_dynamic"), [(None, False), ("0.7", True)])
def test_a_ring_beside_a_dynamic_layer_stays_static(layout, is_dynamic):
    b = Builder()
    x = b.input()
    dynamic = dataclasses.replace(built_by(PlaceholderObserver), is_dynamic=True)
    layer = annotate(b.call(aten.relu.default, x), {x: dynamic})
    cat = b.call(aten.cat.default, [x, x])
    annotate(cat, {x: Shared((x, cat))}, INT8)
    as_it_is = ByFunction(lambda nodes: None)
    with pytest.warns(AnnotationWarning, match="ring"):
        model = prepare_pt2e(b.finish(layer, cat), as_it_is, options=Options(layout=layout))
    assert model.get_submodule(cat.args[0][0].target).is_dynamic == is_dynamic
    assert model.get_submodule(layer.args[0].target).is_dynamic


@pytest.mark.parametrize("spec_comes_first", [False, True])
def test_rings_adopt_through_each_other(spec_comes_first):
    b = Builder()
    node = b.input()
    if spec_comes_first:
        annotate(node, output=UINT8)
    for _ in range(2000):
        previous, node = node, b.call(aten.add.Tensor, node, node)
        annotate(node, {previous: Shared((previous, node))}, Shared((previous, node)))
    if not spec_comes_first:
        node = annotate(b.call(aten.relu.default, node), {node: UINT8})
    (observer,) = set(prepared_sites(b.finish(node))[0].values())
    assert observer.dtype == torch.uint8


def test_stocks_private_functions_give_stocks_answers():
    b = Builder()
    first = annotate_all(b.call(aten.relu.default, b.input()))
    model = b.finish(annotate_sharing(b.call(aten.neg.default, first)))
    answers = []
    for module in (torchaos_prepare, prepare):
        specs = module._get_edge_or_node_to_qspec(model)
        groups = module._get_edge_or_node_to_group_id(specs)
        observers = module._get_obs_or_fq_map(groups, specs, is_qat=False)
        answers.append((list(specs.items()), groups, repr(observers), len(set(observers.values()))))
    assert answers[0] == answers[1]
    prepared = our_prepare(model, {}, False)
    modules = dict(prepared.named_modules(remove_duplicate=False))
    marks = [prepare._is_activation_post_process_node(n, modules) for n in prepared.graph.nodes]
    assert marks == [False, True, False, True, False, True, False]


def test_grouping_takes_another_projects_spec_class():
    @dataclasses.dataclass
    class OwnSpec(QuantizationSpecBase):
        dtype: str
        scale: object

    b = Builder()
    x = annotate(b.input(), output=OwnSpec("int4", torch.tensor([0.5])))
    for spec in [OwnSpec("int4", torch.tensor([0.5])), OwnSpec("fp8", [1]), OwnSpec("fp8", [1])]:
        last = annotate(b.call(aten.relu.default, x), {x: spec})
    specs = prepare._get_edge_or_node_to_qspec(b.finish(last))
    assert list(prepare._get_edge_or_node_to_group_id(specs).values()) == [0, 0, 1, 1]


def test_a_typo_in_a_shared_spec_is_named_and_gives_a_model_that_runs():
    builder = Builder()
    x = builder.input()
    op = builder.graph.call_function(torch.neg, (x,))
    op.meta["val"] = x.meta["val"]
    annotate(op, {x: Shared(x)}, INT8)  # The input has no annotation.
    builder.graph.output(op)
    with pytest.warns(AnnotationWarning) as caught:
        prepared = our_prepare(torch.fx.GraphModule({}, builder.graph), {}, False)
    assert any(
        f"unannotated-reference: This shared spec names {x}" in str(w.message) for w in caught
    )
    assert torch.equal(prepared(torch.ones(2)), -torch.ones(2))
    assert len(list(prepared.children())) == 2
