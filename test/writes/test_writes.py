"""Models that write in place compute what the float model does. The oracle is that model."""

import copy
import cProfile
import inspect
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

import torchao_pt2e_fix as fix
from harness.judges.fingerprint import describe
from harness.judges.sides import (
    MIXED,
    OURS,
    STOCK,
    export,
    our_prepare,
    snr,
    verdict,
    warning_kinds,
)
from harness.marks import IS_STOCK
from harness.models import random_writes
from harness.models.graphs import ByFunction, annotate_all, aten, every_op, fine_spec
from harness.models.random_writes import EXAMPLES, example_net, is_right
from torchao_pt2e_fix.graph.storages import find_storages

pytestmark = pytest.mark.filterwarnings("ignore::torchao_pt2e_fix.AnnotationWarning")
X = torch.ones(4, 4), torch.zeros(4, 4)
REWRITE = fix.Options(writes="rewrite")
REWRITING = OURS._replace(
    prepare_ptq=partial(fix.prepare_pt2e, options=REWRITE),
    prepare_qat=partial(fix.prepare_qat_pt2e, options=REWRITE),
)
BOTH_WAYS = pytest.mark.parametrize("flow", [OURS, REWRITING], ids=["in place", "rewritten"])


def targets(model):
    return Counter(str(node.target).removeprefix("aten.") for node in model.graph.nodes)


def prepared(net, flow=OURS, is_qat=False, **settings):
    return flow.prepare(export(net, *X, **settings), every_op(fine_spec(is_qat)), is_qat)


@pytest.mark.parametrize("is_qat", [False, True])
@pytest.mark.parametrize("name", EXAMPLES)
def test_writes_come_out_right(name, is_qat):
    net = example_net(EXAMPLES[name])
    if IS_STOCK:
        assert verdict(lambda: is_right(net, prepared(net, STOCK, is_qat), STOCK)) == "wrong"
    assert all(
        is_right(net, prepared(net, flow, is_qat), flow) for flow in (OURS, MIXED, REWRITING)
    )


def test_install_reaches_convert():
    net = example_net(EXAMPLES["a buffer read before its write"])
    alone, installed = (
        our_prepare(every_op(fine_spec()).annotate(export(net, *X)), {}, False) for _ in range(2)
    )
    assert not is_right(net, alone, STOCK)
    fix.install()
    assert is_right(net, installed, STOCK)


def test_our_convert_leaves_no_trace_of_hiding_a_buffer():
    model = prepared(example_net(EXAMPLES["a buffer read before its write"]))
    model(*X)
    mixed, ours = (targets(flow.convert(copy.deepcopy(model))) for flow in (MIXED, OURS))
    assert mixed - ours == {"empty.memory_format": 1, "view_as.default": 1}
    assert not ours - mixed


def test_torchaos_convert_on_a_model_with_no_observer_is_warned_of():
    net = example_net(lambda m, x, y: m.a.mul_(0.5) + x)
    with pytest.warns(fix.AnnotationWarning, match="stock-convert.*torchao_pt2e_fix.convert_pt2e"):
        model = fix.prepare_pt2e(export(net, *X), ByFunction(len))
    assert is_right(net, model, OURS)


@pytest.mark.slow
def test_random_programs():
    flows = {"stock": STOCK, "ours": OURS, "mixed": MIXED, "rewriting": REWRITING}
    tally = Counter(item for s in range(40) for item in random_writes.outcomes(s, flows).items())
    assert tally["ours", "right"] == tally["mixed", "right"] == tally["rewriting", "right"] == 40
    assert tally["stock", "wrong"] > 15


def residual(m, x, y):
    h = m.fc(x)
    h += y
    return m.fc(h.relu_())


def into_a_copy(m, x, y):
    h = m.fc.weight.expand(2, 4, 4).contiguous()
    h += m.fc(x)
    return h


def through_a_view_that_nothing_else_sees(m, x, y):
    return m.fc(x).view(2, 8).t().relu_() * 2


def into_a_product(m, x, y):
    scores = torch.einsum("ij,kj->ik", x, y)
    scores += y
    return scores @ x


@pytest.mark.parametrize(
    "step", [residual, into_a_copy, into_a_product, through_a_view_that_nothing_else_sees]
)
def test_harmless_writes_stay_as_with_stock(step):
    net = example_net(step)
    with warning_kinds() as kinds:
        stock, ours = prepared(net, STOCK), prepared(net)
    assert describe(ours) == describe(stock)
    assert kinds == []
    assert is_right(net, ours, OURS)


def test_aliases_are_found_in_a_program_that_was_saved(tmp_path):
    net = example_net(EXAMPLES["a buffer through type_as"])
    torch.export.save(torch.export.export(copy.deepcopy(net), X), tmp_path / "m.pt2")
    model = torch.export.load(tmp_path / "m.pt2").module()
    assert is_right(net, fix.prepare_pt2e(model, every_op(fine_spec())), OURS)


class Head(nn.Module):
    def forward(self, x):
        h = x * 2
        h[:, :2] = h[:, :2].sigmoid()
        h[::2] += 1
        return h.view(-1)


def test_a_rewrite_keeps_lines_modules_and_dynamic_shapes():
    net = nn.Sequential(Head())
    model = export(net, torch.ones(6, 4), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    model = fix.prepare_pt2e(model, every_op(fine_spec()), options=REWRITE)
    assert not {"copy_.default", "add_.Tensor"} & set(targets(model))
    (cat,) = [site for g in fix.explain(model).groups for site in g.sites if site.name[:3] == "cat"]
    assert (cat.module, cat.source.line) == ("0", inspect.getsourcelines(Head.forward)[1] + 3)
    x = torch.randn(9, 4)
    model(x)
    again = torch.export.export(fix.convert_pt2e(model), (x,))
    assert snr(net(x), again.module()(x)) > 60


@BOTH_WAYS
def test_gradients_flow_as_in_the_float_model(flow):
    net = example_net(EXAMPLES["a slice of an intermediate"]).requires_grad_()
    model = prepared(net, flow, is_qat=True)
    model.apply(lambda m: hasattr(m, "disable_fake_quant") and m.disable_fake_quant())
    for each in (net, model):
        each(*X).square().sum().backward()
    torch.testing.assert_close(model.fc.weight.grad, net.fc.weight.grad)


def filled_row_by_row(m, x, y):
    out = torch.empty(100, 4)
    for at in range(100):
        out[at] = x[at % 4] * at
    return out


def test_a_tensor_filled_in_a_loop_becomes_one_cat():
    net = example_net(filled_row_by_row)
    model = prepared(net, REWRITING)
    assert targets(model)["cat.default"] == 1
    assert is_right(net, model, OURS)


UNSET = {
    "empty": lambda x: torch.empty(8, 4),
    "empty_like": lambda x: torch.empty_like(x.repeat(2, 1)),
    "empty_strided": lambda x: torch.empty_strided((8, 4), (1, 8)),
    "new_empty": lambda x: x.new_empty(8, 4),
    "new_empty_strided": lambda x: x.new_empty_strided((8, 4), (1, 8)),
}


@pytest.mark.parametrize("name", UNSET)
@pytest.mark.parametrize("in_whole_rows", [True, False])
@BOTH_WAYS
def test_no_observer_sees_memory_that_was_never_set(name, in_whole_rows, flow):
    def step(m, x, y):
        out = UNSET[name](x)
        out[:4] = x
        if in_whole_rows:
            out[4:] = y
        else:
            out[4:, :2], out[4:, 2:] = y[:, :2], x[:, 2:]
        return out

    net = example_net(step)
    model = prepared(net, flow)
    torch.use_deterministic_algorithms(True)  # Such memory then holds NaN.
    try:
        assert is_right(net, model, OURS)
    finally:
        torch.use_deterministic_algorithms(False)


def viewed_after_the_write(m, x, y):
    h = m.fc(x).t() * 2  # Its strides are not the usual ones.
    h[0] = y[0]
    return h.t().view(16)


def source_written_later(m, x, y):
    h, z = m.fc(x), y * 2
    h[:2] = z[:2]
    z.relu_()
    return h + z


def copy_written_later(m, x, y):
    h = m.fc(x)
    h[:, :2] = y[:, :2] * 2
    c = h[:, :2].contiguous()
    c += 1
    return h[:, :2] * c


def copy_of_a_slice_that_is_read_again(m, x, y):
    s = m.fc(x)[:, :2]
    c = s.contiguous()
    c += 1
    return c * s


@pytest.mark.parametrize("annotated", ["", "slice", "mul"])
@pytest.mark.parametrize(
    "step",
    [
        viewed_after_the_write,
        source_written_later,
        copy_written_later,
        copy_of_a_slice_that_is_read_again,
    ],
)
@BOTH_WAYS
def test_no_new_alias_appears_and_the_layout_is_kept(step, annotated, flow):
    def annotator(nodes):
        for name, node in nodes.items():
            if annotated and name.startswith(annotated):
                annotate_all(node, fine_spec())

    net = example_net(step)
    assert is_right(net, flow.prepare(export(net, *X), ByFunction(annotator)), OURS)


class Careless(ByFunction):
    def transform_for_annotation(self, model):
        for node in model.graph.find_nodes(op="call_function", target=aten.add_.Tensor):
            node.target = aten.add.Tensor
        model.recompile()
        return model


def through_ever_more_views(m, x, y):
    v = h = m.fc(x)
    for _ in range(100):
        v = v.t()
        v.add_(1)
    return h


@pytest.mark.parametrize("kind", [ByFunction, Careless])
@BOTH_WAYS
def test_a_chain_of_written_views_stays_linear(kind, flow):
    net = example_net(through_ever_more_views)
    with warning_kinds() as kinds:
        model = flow.prepare(export(net, *X), kind(len))
    assert len(model.graph.nodes) < 400
    if (kind, flow) == (Careless, REWRITING):
        assert kinds == ["write-lost", "nothing-annotated"]
    else:
        assert is_right(net, model, OURS)


def test_a_write_that_the_quantizers_passes_would_lose_is_rewritten_first():
    net = example_net(lambda m, x, y: ((h := m.fc(x))[:2].add_(y[:2]), h)[1])
    assert not is_right(net, STOCK.prepare(export(net, *X), Careless(len)), STOCK)
    assert is_right(net, OURS.prepare(export(net, *X), Careless(len)), OURS)


def test_a_rewritten_random_write_keeps_its_default():
    net = example_net(lambda m, x, y: ((h := m.fc(x))[:2].bernoulli_(), h)[1])
    assert set(prepared(net, REWRITING)(*X)[:2].flatten().tolist()) <= {0, 1}


def test_an_addition_to_an_input_stays_quantized_and_is_copied_back():
    net = example_net(lambda m, x, y: m.fc(x.add_(m.fc(y))))
    model = prepared(net)
    (addition,) = model.graph.find_nodes(op="call_function", target=aten.add_.Tensor)
    assert [operand.op for operand in addition.args] == ["call_module"] * 2
    assert is_right(net, model, OURS)
    assert not is_right(net, prepared(net, STOCK), STOCK)


def test_a_write_in_float_is_a_finding():
    report = fix.explain(prepared(example_net(EXAMPLES["a slice of an intermediate"])))
    (finding,) = [finding for finding in report.findings if finding.kind == "write-in-float"]
    assert [site.op for site in finding.sites] == ["aten.copy_.default"]


class DropsCopies(Careless):
    def transform_for_annotation(self, model):
        for node in model.graph.find_nodes(op="call_function", target=aten.copy_.default):
            node.target = aten.copy.default
        return super().transform_for_annotation(model)


@pytest.mark.parametrize(("kind", "is_kept"), [(Careless, False), (ByFunction, True)])
def test_a_write_to_a_buffer_is_assigned_only_if_the_quantizer_would_lose_it(kind, is_kept):
    net = example_net(lambda m, x, y: m.a.add_(x) * 2)
    model = fix.prepare_pt2e(export(net, *X), kind(len))
    assert ("aten.add_" in model.code) == is_kept
    assert is_right(net, model, OURS)


def test_a_lost_write_is_an_error_for_a_buffer_and_a_warning_for_an_input():
    net = example_net(lambda m, x, y: m.a.add_(x) * 2)
    with pytest.raises(fix.AnnotationError, match=r"At add_ .* at .*py:\d+.*dropped this in-place"):
        fix.prepare_pt2e(export(net, *X), DropsCopies(len))
    net = example_net(lambda m, x, y: y.add_(x) * 2)
    with pytest.warns(fix.AnnotationWarning, match=r"(?s)write-lost.*add_ .* at "):
        model = fix.prepare_pt2e(export(net, *X), DropsCopies(len))
    assert "write-lost" in [finding.kind for finding in fix.explain(model).findings]


def test_a_norm_whose_update_is_lost_only_warns():
    class SetsEval(ByFunction):
        def transform_for_annotation(self, model):
            return fix.move_exported_model_to_eval(model)

    with pytest.warns(fix.AnnotationWarning, match="(?s)write-lost.*batch_norm"):
        fix.prepare_qat_pt2e(export(torch.nn.BatchNorm1d(4), X[0]), SetsEval(len))


def test_a_dead_read_of_a_buffer_that_a_pass_removes_is_no_lost_write():
    class Tidy(ByFunction):
        def transform_for_annotation(self, model):
            model.graph.eliminate_dead_code()
            return model

    net = example_net(lambda m, x, y: (m.a.sin(), m.a.add_(x) * 2)[1])
    assert is_right(net, fix.prepare_pt2e(export(net, *X), Tidy(len)), OURS)


def test_prepare_alone_does_not_rewrite():
    net = example_net(EXAMPLES["a slice of an intermediate"])
    model = our_prepare(every_op(fine_spec()).annotate(export(net, *X)), {}, False)
    assert targets(model)["copy_.default"] == 1
    assert is_right(net, model, OURS)


def test_a_write_in_nested_blocks():
    def step(m, x, y):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            m.a[0] = x[0]
        return m.fc(m.a)

    net = example_net(step)
    assert is_right(net, prepared(net), OURS)


def test_the_writes_are_traced_again_only_after_the_graph_has_changed():
    def traces(step):
        model = export(example_net(step), *X)
        with cProfile.Profile() as profile:
            OURS.prepare(model, every_op(fine_spec()))
        return sum(x.callcount for x in profile.getstats() if x.code is find_storages.__code__)

    assert traces(lambda m, x, y: m.fc(x).relu_()) == 1
    assert traces(EXAMPLES["a slice of an intermediate"]) == 2  # An alias is added.


@pytest.mark.parametrize(
    "target", [aten.add_.Tensor, aten.linear.default], ids=["a write", "another op"]
)
def test_only_a_failure_at_a_write_makes_us_rewrite_it(target):
    class Refusing(torch.fx.Transformer):
        def call_function(self, called, args, kwargs):
            if called is target and has_write:
                raise RuntimeError("not this op")
            return super().call_function(called, args, kwargs)

    class Failing(ByFunction):
        def transform_for_annotation(self, model):
            nonlocal has_write
            has_write = model.graph.find_nodes(op="call_function", target=aten.add_.Tensor)
            Refusing(model).transform()
            return model

    net, has_write = example_net(lambda m, x, y: ((h := m.fc(x))[:2].add_(y[:2]), h)[1]), None
    if target is aten.add_.Tensor:
        assert is_right(net, OURS.prepare(export(net, *X), Failing(len)), OURS)
    else:
        with pytest.raises(RuntimeError, match="not this op"):
            OURS.prepare(export(net, *X), Failing(len))
