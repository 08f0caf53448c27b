"""Errors and warnings name the place and the remedy, and come before the graph changes."""

import copy
import dataclasses
import inspect
import warnings

import pytest
import torch
from torch.fx import Graph
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver

from harness.judges.sides import OURS, STOCK, export, our_prepare, warning_kinds
from harness.models.graphs import (
    FIXED,
    INT8,
    KEY,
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
from torchao_pt2e_fix import AnnotationError, AnnotationWarning, Options, install, prepare_pt2e


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.act = torch.nn.Tanh()

    def forward(self, x):
        return self.act(x) * 0.1


LINE = inspect.getsourcelines(Block.forward)[1] + 1


def exported():
    model = export(torch.nn.Sequential(Block()), torch.ones(2))
    return model, [n for n in model.graph.nodes if n.op in ("placeholder", "call_function")]


def erased(node):
    gone = node.graph.call_function(aten.neg.default, (node,))
    node.graph.erase_node(gone)
    return gone


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (lambda x, op: {x: Shared((op, op))}, "has no annotation. Annotate it"),
        (lambda x, op: {x: Shared((op, x))}, "is reversed. An edge is (producer, consumer)"),
        (lambda x, op: {x: derived(op)}, "has no annotation"),
        (lambda x, op: {x: Shared(erased(x))}, "neg_default was erased"),
        (lambda x, op: {x: derived((Graph().placeholder("z"), op))}, "z belongs to another graph"),
        (lambda x, op: {x: Shared("tanh")}, "'tanh', which is no site"),
        (lambda x, op: {x: derived((x, op))}, "depends on itself"),
        (lambda x, op: {x: INT8, 0.1: INT8}, "key 0.1, which is not a Node"),
        (lambda x, op: {x: torch.int8}, "torch.int8, a torch.dtype, which is no spec"),
        (lambda x, op: {x: built_by(torch.nn.ReLU)}, "No observer can be made"),
    ],
)
@pytest.mark.parametrize("implicit", [True, False])
def test_an_error_names_the_op_the_module_and_the_line(inputs, words, implicit):
    model, (x, tanh, mul) = exported()
    annotate_all(mul)
    annotate(tanh, inputs(x, tanh), implicit=implicit)
    before = str(model.graph)
    with pytest.raises(AnnotationError) as caught:
        our_prepare(model, {}, False)
    assert words in str(caught.value)
    assert f"[aten.tanh.default in 0.act at {__file__}:{LINE}]" in str(caught.value)
    assert str(model.graph) == before


def test_an_annotation_that_is_none_of_torchaos():
    model, (_, tanh, _) = exported()
    tanh.meta[KEY] = {"output": INT8}
    with pytest.raises(AnnotationError, match="tanh.*must be a QuantizationAnnotation"):
        our_prepare(model, {}, False)


@pytest.mark.parametrize(
    ("length", "path"),
    [(3, "n0 n1 n2 n0"), (500, "n0 n1 n2 n3 n4 n5 ... n0")],
)
def test_a_cycle_of_derived_specs_is_shown_as_a_path(length, path):
    b = Builder()
    nodes = [b.input(f"n{at}") for at in range(length)]
    for at, node in enumerate(nodes):
        annotate(node, output=derived(nodes[(at + 1) % length]))
    with pytest.raises(AnnotationError) as caught:
        our_prepare(b.finish(nodes[0]), {}, False)
    steps = str(caught.value).splitlines()[1:-1]
    assert [step.replace("->", "").split()[0] for step in steps] == path.split()


def rings(count):
    b = Builder()
    x = annotate(b.input(), output=INT8)
    adds = [b.call(aten.add.Tensor, x, x, name=f"add{at}") for at in range(count)]
    return b.finish(*(annotate(add, {x: Shared((x, add))}) for add in adds))


def test_one_warning_a_kind_with_a_count_and_the_first_places():
    with pytest.warns(AnnotationWarning) as caught:
        our_prepare(rings(10), {}, False)
    (warning,) = [w for w in caught if w.category is AnnotationWarning]
    text = str(warning.message)
    assert "10 places" in text
    assert "(x, add2)" in text
    assert "and 7 more" in text
    assert "add3" not in text
    assert warning.filename == __file__


def test_warnings_as_errors_leave_the_graph_unchanged():
    model = rings(1)
    before = str(model.graph), list(model.state_dict())
    with warnings.catch_warnings(), pytest.raises(AnnotationWarning):
        warnings.simplefilter("error")
        our_prepare(model, {}, False)
    assert (str(model.graph), list(model.state_dict())) == before


def test_input_specs_on_a_copied_graph_are_reported_as_ignored():
    model, (_, tanh, _) = exported()
    annotate_all(tanh)
    with warning_kinds() as kinds:
        our_prepare(copy.deepcopy(model), {}, False)
    assert kinds == ["edge-ignored"]


def test_two_devices_are_refused():
    b = Builder()
    model = b.finish(b.buffer("a", torch.ones(1)), b.buffer("b", torch.ones(1, device="meta")))
    with pytest.raises(AssertionError, match="a on cpu, b on meta"):
        our_prepare(model, {}, False)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Options(fallback_spec=derived()), "fallback_spec must be"),
        (lambda: Options(isolate=[3]), "as strings"),
        (lambda: Options(keep_float=[3]), "keep_float takes"),
        (lambda: install({"exact": True}), "must be an Options"),
        (lambda: prepare_pt2e(Block(), ByFunction(print)), "torch.export.export"),
    ],
)
def test_wrong_arguments(call, words):
    with pytest.raises(TypeError, match=words):
        call()


def per_channel(axis):
    return built_by(PerChannelMinMaxObserver, qscheme=torch.per_channel_affine, ch_axis=axis)


WIDE_RANGE = dataclasses.replace(INT8, quant_min=0, quant_max=255)


def shared_by_the_cat(spec):
    return lambda nodes: annotate_sharing(nodes["cat"], spec)


@pytest.mark.parametrize(
    ("annotator", "words"),
    [
        (shared_by_the_cat(per_channel(2)), "ch_axis=2, but the tensor has 2 dimensions"),
        (shared_by_the_cat(per_channel(0)), "has 3 channels, but shares.*which has 2"),
        (shared_by_the_cat(WIDE_RANGE), "0 to 255, outside the -128 to 127 of torch.int8"),
        (shared_by_the_cat(dataclasses.replace(FIXED, scale=0.0)), "fixed scale 0.0"),
        # With these the model runs.
        (shared_by_the_cat(dataclasses.replace(FIXED, scale=-0.1)), "fixed scale -0.1"),
        (shared_by_the_cat(dataclasses.replace(INT8, ch_axis=2)), "ch_axis=2"),
        (lambda n: annotate(n["cat"], {n["cat"]: WIDE_RANGE}), "0 to 255"),
        (shared_by_the_cat(per_channel(1)), None),
    ],
)
def test_a_doubtful_spec_is_refused_only_if_stock_fails_on_it_later(annotator, words):
    inputs = torch.randn(2, 4), torch.randn(3, 4)

    def quantize(flow):
        model = flow.prepare(
            export(Net(lambda m, *x: torch.cat(x)), *inputs), ByFunction(annotator)
        )
        model(*inputs)
        return flow.convert(model)(*inputs)

    try:
        expected = quantize(STOCK)
    except (AssertionError, IndexError, RuntimeError, ZeroDivisionError):
        with pytest.raises(AnnotationError, match=rf"cat\) \[aten.cat.*{words}"):
            quantize(OURS)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(quantize(OURS), expected)
    doubts = [str(w.message) for w in caught if "doubtful-spec" in str(w.message)]
    assert [words in text for text in doubts] == [True] * bool(words)


def test_an_observer_in_the_place_of_its_constructor_is_refused():
    spec = built_by(MinMaxObserver(eps=0.5))
    quantizer = ByFunction(lambda nodes: annotate_all(nodes["relu"], spec))
    with pytest.raises(AttributeError, match="__name__"):
        STOCK.prepare(export(torch.nn.ReLU(), torch.ones(2)), quantizer)
    with pytest.raises(AnnotationError, match=r"aten.relu.*is an instance.*with_args"):
        OURS.prepare(export(torch.nn.ReLU(), torch.ones(2)), quantizer)
