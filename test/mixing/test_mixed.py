"""`MixedQuantizer` with small quantizers of our own. test/backends has it with shipped ones."""

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import HistogramObserver

from harness.judges.fingerprint import describe
from harness.judges.sides import FLOWS, OURS, export, snr
from harness.models.graphs import (
    INT8,
    INT16,
    KEY,
    ByFunction,
    Shared,
    annotate,
    annotate_all,
    aten,
    derived,
    every_op,
)
from harness.models.small import Net
from torchao_pt2e_fix import AnnotationError, MixedQuantizer, calibrate, explain

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def net():
    torch.manual_seed(0)
    parts = {name: nn.Linear(4, 4) for name in "ab"}
    return Net(lambda m, x: m.b(m.a(x).relu().t().t()).tanh(), **parts)


def patterns(spec):
    """A fused linear and relu, views that share with it, and biases that derive their scales."""

    def annotator(nodes):
        for linear in (nodes["linear"], nodes["linear_1"]):
            x, weight, bias = linear.args
            annotate(linear, {x: spec, weight: INT8, bias: derived((x, linear), (weight, linear))})
        nodes["linear_1"].meta[KEY].output_qspec = spec
        shared = Shared(annotate(nodes["relu"], output=spec))
        for view in (nodes["t"], nodes["t_1"]):
            annotate(view, {view.args[0]: shared}, shared)
        annotate_all(nodes["tanh"], spec)

    return ByFunction(annotator)


def mixed(widen, flow=OURS, is_qat=False):
    quantizer = MixedQuantizer(patterns(INT8), patterns(INT16), widen=widen)
    return flow.prepare(export(net(), X), quantizer, is_qat)


def wide_ops(model):
    sites = [s for g in explain(model).groups if g.dtype == "int16" for s in g.sites]
    return {site.consumer or site.tensor for site in sites}


@pytest.mark.parametrize("flow", FLOWS.values(), ids=FLOWS)
@pytest.mark.parametrize(
    ("widen", "expected"),
    [
        (["a"], {"linear", "relu"}),
        (["relu"], {"linear", "relu"}),
        (["t"], {"t"}),
        (["t_*", "b"], {"t_1", "linear_1"}),
    ],
)
def test_the_ops_that_match_are_wide_and_no_pattern_is_cut(widen, expected, flow):
    model = mixed(widen, flow)
    assert wide_ops(model) == expected
    assert snr(net()(X), flow.convert(calibrate(model, [X]))(X)) > 35
    assert len(describe(mixed(widen, flow))["sources"]) == 2  # Both biases still derive.


@pytest.mark.parametrize(("widen", "spec"), [([], INT8), (["*"], INT16)])
def test_none_or_all_is_one_of_the_two(widen, spec):
    ours, alone = describe(mixed(widen)), describe(OURS.prepare(export(net(), X), patterns(spec)))
    assert {**ours, "meta": None} == {**alone, "meta": None}


def test_a_spec_that_derives_from_the_other_side_stays():
    def quantizer(spec):
        def annotator(nodes):
            annotate(nodes["linear"], output=spec)
            annotate(nodes["tanh"], output=derived(nodes["linear"]))

        return ByFunction(annotator)

    both = MixedQuantizer(quantizer(INT8), quantizer(INT16), widen="tanh")
    assert [g.dtype for g in explain(OURS.prepare(export(net(), X), both)).groups] == [
        "int8",
        "int32",
    ]


def test_each_checks_its_own_annotations_and_changes_its_own_observers():
    checked = {}

    class Watchful(ByFunction):
        def validate(self, model):
            checked[self] = {x.name for x in model.graph.nodes if KEY in x.meta}

        def prepare_obs_or_fq_callback(self, model, observers):
            observers.update({site: HistogramObserver(self.bins) for site in observers})

    narrow, wide = (Watchful(every_op(spec).function) for spec in (INT8, INT16))
    narrow.bins, wide.bins = 8, 16
    model = OURS.prepare(export(net(), X), MixedQuantizer(narrow, wide, widen="tanh"))
    assert checked == {narrow: {"linear", "relu", "t", "t_1", "linear_1"}, wide: {"tanh"}}
    bins = [x.bins for x in model.children() if hasattr(x, "bins")]
    assert bins[-2:] == [16, 16]
    assert set(bins[:-2]) == {8}


def test_what_it_refuses():
    with pytest.raises(AnnotationError, match="widen pattern 'tan' matches no.*'tanh'"):
        mixed(["tan"])

    def editing(nodes):
        with nodes["tanh"].graph.inserting_before(nodes["tanh"]):
            nodes["tanh"].graph.call_function(aten.neg.default, nodes["tanh"].args)

    with pytest.raises(AnnotationError, match="changed the graph.*transform_for_annotation"):
        OURS.prepare(
            export(net(), X), MixedQuantizer(patterns(INT8), ByFunction(editing), widen=[])
        )


@pytest.mark.parametrize("tidy", ["narrow", "wide"])
def test_a_quantizer_may_remove_dead_code_while_it_annotates(tidy):
    def tidying(spec):
        def annotator(nodes):
            nodes["tanh"].graph.eliminate_dead_code()
            every_op(spec).function({x.name: x for x in nodes["tanh"].graph.nodes})

        return ByFunction(annotator)

    narrow, wide = (
        (tidying if side == tidy else every_op)(spec)
        for side, spec in (("narrow", INT8), ("wide", INT16))
    )
    model = export(Net(lambda m, x: (x.cos(), x.sin().tanh())[1]), X)
    assert wide_ops(OURS.prepare(model, MixedQuantizer(narrow, wide, widen="tanh"))) == {"tanh"}
