"""Where stock ends without a word and gives a wrong model. See docs/differences.md."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import (
    FakeQuantize,
    FusedMovingAvgObsFakeQuantize,
    MinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    PerChannelMinMaxObserver,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from harness.judges.fingerprint import describe
from harness.judges.sides import (
    export,
    observers_of,
    our_prepare,
    pipeline,
    stock_prepare,
    warning_kinds,
)
from harness.models.graphs import (
    INT8,
    QAT_INT8,
    Builder,
    ByFunction,
    Shared,
    annotate,
    annotate_all,
    aten,
    built_by,
    derived,
)
from harness.models.small import Net, conv_net, image
from torchao_pt2e_fix import AnnotationError, prepare_pt2e
from torchao_pt2e_fix.compat.flow import STOCK_TRACES_BUFFER_WRITES


def run(net, inputs, annotator, is_qat=False, prepare=our_prepare, **settings):
    with warning_kinds() as kinds:
        prepared = pipeline(prepare, is_qat)(
            export(net, *inputs, **settings), ByFunction(annotator)
        )
    return prepared, kinds


def everything(spec):
    def annotator(nodes):
        for node in nodes.values():
            value = node.meta.get("val")
            if node.op == "call_function" and getattr(value, "dtype", None) == torch.float32:
                annotate_all(node, spec)

    return annotator


@pytest.mark.parametrize("same_input", [False, True])
def test_each_call_of_a_layer_derives_its_own_bias_scale(same_input):
    def annotator(nodes):
        for conv in (nodes["conv2d"], nodes["conv2d_1"]):
            x, weight, bias = conv.args[:3]
            annotate(conv, {x: INT8, weight: INT8, bias: derived((x, conv), (weight, conv))})

    net = conv_net(lambda m, x, y: (m.conv(x), m.conv(x if same_input else y)))
    inputs = image() * 100, image(1)
    prepared, kinds = run(net, inputs, annotator)
    prepared(*inputs)
    biases = set()
    for conv in prepared.graph.find_nodes(op="call_function", target=aten.conv2d.default):
        x, weight, bias = (prepared.get_submodule(arg.target) for arg in conv.args[:3])
        scales = [observer.calculate_qparams()[0].item() for observer in (x, weight, bias)]
        assert scales[2] == pytest.approx(scales[0] * scales[1])
        biases.add(bias)
    assert (len(biases), kinds) == ((1, []) if same_input else (2, ["derived-split"]))


def write_twice(m, x):
    m.mem.mul_(0.5)
    m.mem.add_(x)
    return m.mem + x


def write_through_views(m, x):
    m.mem.view(4, 2).t()[0].add_(x[0])
    return m.mem + x


def write_to_a_chunk(m, x):
    m.mem.split(1)[1].copy_(x[:1])
    return m.mem + x


def read_an_old_view(m, x):
    before, view = m.mem + x, m.mem[0]
    m.mem.add_(x)
    return before + view


def write_a_list(m, x):
    torch._foreach_add_([m.mem], [x])
    return m.mem + x


@pytest.mark.parametrize("is_qat", [False, True])
@pytest.mark.parametrize(
    "step", [write_twice, write_through_views, write_to_a_chunk, read_an_old_view, write_a_list]
)
def test_writes_reach_the_buffer(step, is_qat):
    spec = built_by(FakeQuantize.with_args(observer=MinMaxObserver)) if is_qat else INT8

    def annotator(nodes):
        everything(spec)(nodes)
        for node in nodes.values():
            if node.op == "get_attr":
                annotate(node, output=spec)

    net, x = Net(step, mem=torch.ones(2, 4)), torch.linspace(1, 2, 8).view(2, 4)
    prepared, kinds = run(net, [x], annotator, is_qat)
    assert "written-state" in kinds
    prepared(x)
    converted = convert_pt2e(prepared, fold_quantize=False)
    converted.mem.fill_(1)
    torch.testing.assert_close(converted(x), net(x), atol=0.08, rtol=0)
    torch.testing.assert_close(converted.mem, net.mem, atol=0.03, rtol=0)


def test_stocks_own_skip_is_kept():
    def annotator(nodes):
        annotate_all(nodes["add_"])

    net, x = Net(lambda m, x: (m.mem * 2).add_(x), mem=torch.ones(2)), torch.ones(2)
    ours, kinds = run(net, [x], annotator)
    assert describe(ours) == describe(run(net, [x], annotator, prepare=stock_prepare)[0])
    assert len(observers_of(ours)) == 3 - STOCK_TRACES_BUFFER_WRITES
    assert kinds == []


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True)], ids=str
)
def test_qat_keeps_updating_the_running_statistics(norm):
    net, x = nn.Sequential(norm).train(), image() + 5
    prepared, kinds = run(net, [x], everything(QAT_INT8), is_qat=True)
    prepared(x)
    assert prepared.get_buffer("0.running_mean").mean().item() == pytest.approx(0.5, abs=0.05)
    assert kinds == ["written-state"]


def test_the_statistics_of_a_norm_in_eval_mode_are_observed_as_in_stock():
    arguments = nn.BatchNorm2d(4).eval(), [image()], everything(QAT_INT8), True
    assert describe(run(*arguments)[0]) == describe(run(*arguments, stock_prepare)[0])


class RowObserver(PerChannelMinMaxObserver):
    pass


class FirstAxisObserver(PerChannelMinMaxObserver):
    def __init__(self, **settings):
        super().__init__(ch_axis=0, **settings)


MOVING = MovingAveragePerChannelMinMaxObserver


@pytest.mark.parametrize(
    ("constructor", "axis", "expected"),
    [
        (FakeQuantize.with_args(observer=MOVING), 1, ["axis-corrected"]),
        (FusedMovingAvgObsFakeQuantize.with_args(observer=MOVING), 1, ["axis-corrected"]),
        (FakeQuantize.with_args(observer=MOVING).with_args(eps=0.001), 1, ["axis-corrected"]),
        (RowObserver, 1, ["axis-corrected"]),
        (PerChannelMinMaxObserver, 1, []),
        (FakeQuantize.with_args(observer=MOVING, ch_axis=1), 1, []),
        (FakeQuantize.with_args(observer=MOVING, ch_axis=0), 0, ["axis-ignored"]),
        (FakeQuantize.with_args(observer=MOVING.with_args(ch_axis=0)), 0, ["axis-ignored"]),
        (FirstAxisObserver, 0, ["axis-ignored"]),
    ],
)
def test_the_channel_axis(constructor, axis, expected):
    def annotator(nodes):
        spec = built_by(constructor, qscheme=torch.per_channel_symmetric, ch_axis=1)
        annotate(nodes["conv_transpose2d"], {nodes["weight"]: spec})

    prepared, kinds = run(nn.ConvTranspose2d(4, 6, 1), [image()], annotator, is_qat=True)
    prepared(image())
    (observer,) = observers_of(prepared)
    assert (observer.ch_axis, len(observer.calculate_qparams()[0])) == (axis, [4, 6][axis])
    assert kinds == expected


def test_an_output_spec_on_a_tuple_is_reported():
    def annotator(nodes):
        annotate_all(nodes["max_1"])
        annotate(nodes["getitem"], {nodes["max_1"]: Shared(nodes["max_1"])})
        annotate_all(nodes["neg"])

    model = export(Net(lambda m, x: -x.max(1)[0]), image())
    with pytest.warns(UserWarning) as caught:
        prepared = prepare_pt2e(model, ByFunction(annotator))
    assert any("output-ignored" in str(w.message) and "max_1 [" in str(w.message) for w in caught)
    assert len(observers_of(prepared)) == 3
    assert prepared(image()).shape == (1, 4, 4)


def test_the_consumer_of_a_node_without_val_keeps_its_observer():
    def annotator(nodes):
        everything(INT8)(nodes)
        del nodes["relu"].meta["val"]

    prepared, kinds = run(Net(lambda m, x: -x.relu()), [image()], annotator)
    (neg,) = prepared.graph.find_nodes(op="call_function", target=aten.neg.default)
    assert neg.args[0].op == "call_module"
    assert kinds == ["output-ignored"]


def test_an_output_that_shares_with_none_stays_in_float():
    b = Builder()
    relu = b.call(aten.relu.default, x := b.input())
    with warning_kinds() as kinds:
        prepared = our_prepare(b.finish(annotate(relu, {x: None}, Shared((x, relu)))), {}, False)
    assert (observers_of(prepared), kinds) == ([], ["output-ignored"])


def test_an_input_inside_a_dict_is_observed():
    b = Builder()
    call = b.call(dict, {"key": b.input()})
    prepared = our_prepare(b.finish(annotate(call, {call.args[0]["key"]: INT8})), {}, False)
    assert len(observers_of(prepared)) == 1


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_a_spec_on_a_tensor_that_is_not_float(dtype):
    model = export(nn.Flatten(), torch.ones(2, 2, 2, dtype=dtype))
    quantizer = ByFunction(lambda n: annotate(n["flatten"], {n["flatten"].args[0]: INT8}))
    with pytest.warns(UserWarning, match=r"(?s)not-float.*\(input\w*, flatten\)"):
        prepare_pt2e(model, quantizer)


def test_the_model_is_freed():
    model = export(conv_net(lambda m, x: m.conv(x).relu_()), image())
    weight = weakref.ref(model.conv.weight)
    prepared = prepare_pt2e(model, ByFunction(everything(INT8)))
    del model, prepared
    export(nn.ReLU(), image())  # torch.export remembers its latest model.
    gc.collect()
    assert weight() is None


def with_keyword(value):
    b = Builder()
    x, size = b.input(), b.input("size")
    size.meta["val"] = 4
    node = annotate(b.call(aten.sum.dim_IntList, x), {x: INT8})
    node.kwargs = {"dim": value(x, size)}
    return b.finish(node)


@pytest.mark.parametrize("value", [lambda x, n: [0, 1], lambda x, n: n, lambda x, n: [n, 1]])
def test_numbers_pass_quietly_as_keywords(value, capsys):
    with warning_kinds() as kinds:
        assert len(observers_of(our_prepare(with_keyword(value), {}, False))) == 1
    assert (capsys.readouterr().out, kinds) == ("", [])


@pytest.mark.parametrize("value", [lambda x, n: x, lambda x, n: [n, {"inner": x}]])
def test_a_tensor_is_refused_as_a_keyword(value):
    with pytest.raises(AnnotationError, match="tensor x as the keyword argument 'dim'") as caught:
        our_prepare(with_keyword(value), {}, False)
    assert isinstance(caught.value, AssertionError)
