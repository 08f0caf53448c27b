"""The parts of the drop-in promise that random graphs do not reach."""

import dataclasses
import sys

import pytest
import torch
from torch._higher_order_ops import scan, while_loop
from torch.ao.quantization.fx._equalize import _InputEqualizationObserver
from torch.fx import GraphModule
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from harness.judges.fingerprint import describe, differing_parts
from harness.judges.sides import PREPARE, export, observers_of, pipeline, warning_kinds
from harness.models.graphs import (
    INT8,
    UINT8,
    Builder,
    ByFunction,
    annotate,
    annotate_all,
    aten,
    built_by,
)
from harness.models.random_graphs import random_graph
from harness.models.small import Net, conv_net, image, pooling_block
from torchao_pt2e_fix import Options, prepare_pt2e
from torchao_pt2e_fix.compat.flow import loop_bodies, prepares_bodies_of


def on_both_sides(work):
    """Check that `work(prepare)` gives the same model with both, and return the two."""
    stock, ours = map(work, PREPARE.values())
    assert describe(ours) == describe(stock)
    return stock, ours


def annotate_ops(nodes):
    for node in nodes.values():
        if node.target in (aten.add.Tensor, aten.mul.Tensor, aten.conv2d.default, aten.cat.default):
            if node.meta["val"].is_floating_point() and "quantization_annotation" not in node.meta:
                annotate_all(node)


def test_a_model_prepared_twice():
    compared = 0
    for seed in range(150):
        results = []
        for prepare in PREPARE.values():
            try:
                with warning_kinds() as kinds:
                    twice = prepare(prepare(random_graph(seed), {}, False), {}, False)
            except (RecursionError, AssertionError, KeyError, AttributeError):
                assert prepare is PREPARE["stock"]
                break
            results.append(describe(twice))
        if results and "derived-split" not in kinds:
            assert results[0] == results[1], seed
            compared += 1
    assert compared > 40


def scanning(m, x):
    return scan(lambda carry, row: (carry + row, carry * row), torch.zeros(4), x)


def looping(m, x):
    return while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * y), (torch.tensor(0), x))


@pytest.mark.parametrize(("step", "op"), [(scanning, "scan"), (looping, "while_loop")])
def test_loop_bodies(step, op):
    if not prepares_bodies_of(op):
        pytest.skip(f"this torchao does not prepare {op} bodies")

    def model():
        return export(Net(step), torch.ones(3, 4), strict=True)

    pair = on_both_sides(lambda prepare: pipeline(prepare)(model(), ByFunction(annotate_ops)))
    (name,) = loop_bodies(pair[1])
    stock, ours = (side.get_submodule(name) for side in pair)
    assert describe(ours) == describe(stock)
    assert observers_of(ours)
    # A pattern needs a match in the model or in a body, not in each.
    prepare_pt2e(model(), ByFunction(annotate_ops), options=Options(isolate=["mul", op]))


def test_a_state_dict_saved_from_stock_loads_strictly(tmp_path):
    net = conv_net(pooling_block)
    stock, ours = on_both_sides(
        lambda p: pipeline(p)(export(net, image()), ByFunction(annotate_ops))
    )
    stock(image())
    torch.save(stock.state_dict(), tmp_path / "state.pt")
    ours.load_state_dict(torch.load(tmp_path / "state.pt"), strict=True)
    assert repr(observers_of(ours)) == repr(observers_of(stock))
    assert "inf" not in repr(observers_of(ours))


def fan(width):
    b = Builder()
    x = b.input()
    parts = [annotate_all(b.call(aten.relu.default, x)) for _ in range(width)]
    cat = b.call(aten.cat.default, parts)
    return b.finish(cat, *(annotate(b.call(aten.neg.default, p), {p: UINT8}) for p in parts[:2]))


def test_the_callback_sees_and_changes_the_same_map():
    seen = []

    def callback(model, observers):
        seen.append(repr(observers))
        sites = list(observers)
        observers[sites[1]] = HistogramObserver()
        observers[sites[-1]] = observers[sites[0]]
        observers[sites[-2]] = None
        observers[sites[3]] = torch.nn.Identity()

    on_both_sides(lambda prepare: prepare(fan(3), {}, False, callback))
    assert seen[0] == seen[1]


def test_a_wide_unannotated_op_differs_at_most_in_the_order_of_users():
    on_both_sides(lambda prepare: prepare(fan(32), {}, False))
    stock, ours = (describe(prepare(fan(33), {}, False)) for prepare in PREPARE.values())
    assert differing_parts(stock, ours) in ([], ["users"])


def test_a_wide_unannotated_op_is_rewired_once():
    """Once for each input would be quadratic."""
    model, assignments = fan(200), []
    (cat,) = model.graph.find_nodes(op="call_function", target=aten.cat.default)

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_name == "replace_input_with":
            assignments.append(frame.f_locals["self"])

    sys.setprofile(count)
    try:
        PREPARE["ours"](model, {}, False)
    finally:
        sys.setprofile(None)
    assert cat not in assignments
    assert all(x.op == "call_module" for x in cat.all_input_nodes)


def test_names_in_use_are_passed_over():
    def work(prepare):
        model = fan(2)
        model.activation_post_process_1 = "taken"
        return prepare(model, {}, False)

    assert "activation_post_process_1" not in describe(on_both_sides(work)[1])["sharing"]


def test_observers_move_to_the_models_device():
    def work(prepare):
        b = Builder()
        weight = b.buffer("w", torch.ones(2, device="meta"))
        return prepare(b.finish(annotate_all(b.call(aten.relu.default, weight))), {}, False)

    assert all(observer.min_val.is_meta for observer in observers_of(on_both_sides(work)[1]))


def test_a_constructor_gets_the_very_objects_that_were_bound_to_it():
    class Logging(MinMaxObserver):
        def __init__(self, log, **settings):
            super().__init__(**settings)
            log.append(self)

    def work(prepare):
        b, log = Builder(), []
        spec = built_by(Logging.with_args(log=log))
        prepared = prepare(
            b.finish(annotate_all(b.call(aten.neg.default, b.input()), spec)), {}, False
        )
        assert log == observers_of(prepared)
        return prepared

    on_both_sides(work)


def test_a_specs_own_fields_are_copied():
    @dataclasses.dataclass(frozen=True)
    class Tagged(QuantizationSpec):
        tags: list = dataclasses.field(default_factory=list)

    class Tagging(MinMaxObserver):
        def __init__(self, tags, **settings):
            super().__init__(**settings)
            tags.append("seen")
            self.count = len(tags)

    def work(prepare):
        b = Builder()
        neg = annotate_all(
            b.call(aten.neg.default, b.input()), Tagged(torch.int8, Tagging, qscheme=INT8.qscheme)
        )
        return prepare(b.finish(neg), {}, False)

    assert [observer.count for observer in observers_of(on_both_sides(work)[1])] == [1, 1]


@pytest.mark.parametrize("name", ["x", "leftEye"])
def test_an_equalization_observer_is_named_after_its_tensor(name):
    def equalize(_, observers):
        observers[next(iter(observers))] = _InputEqualizationObserver()

    def work(prepare):
        b = Builder()
        tensor = b.call(aten.neg.default, b.input("y"), name=name)
        return prepare(b.finish(annotate(tensor, output=INT8)), {}, False, equalize)

    assert f"self.{name}_equalization_process_0" in on_both_sides(work)[1].code


def test_a_create_node_hook_sees_each_observer_with_its_argument():
    calls = []

    def work(prepare):
        model = fan(2)
        calls.append(told := [])
        model._register_create_node_hook(lambda node: told.append((node.name, str(node.args))))
        return prepare(model, {}, False)

    on_both_sides(work)
    assert calls[0] == calls[1] != []


def test_replace_hooks_and_metadata():
    calls = []

    def work(prepare):
        model, told = fan(2), []
        model._register_replace_node_hook(
            lambda old, new, user: told.append((old.name, new, user.name))
        )
        calls.append(told)
        for node in model.graph.nodes:
            node.meta["from_node"] = [node.name]
        return prepare(model, {"x": ("", GraphModule)}, True)

    stock, ours = on_both_sides(work)
    assert calls[0] == calls[1] != []
    origins = [[node.meta.get("from_node") for node in m.graph.nodes] for m in (stock, ours)]
    assert origins[0] == origins[1]
    record = ours.meta["_observed_graph_module_attrs"]
    assert (record.is_qat, list(record.node_name_to_scope)) == (True, ["x"])
