"""Groups, reasons and findings."""

import copy
import json
import pickle
from pathlib import Path

import networkx as nx
import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import HistogramObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from harness.judges.fingerprint import describe
from harness.judges.oracle import Oracle, Unresolvable
from harness.judges.sides import OURS, PREPARE, export, our_prepare, warning_kinds
from harness.models.graphs import (
    INT8,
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
from harness.models.random_graphs import random_graph
from harness.models.random_norms import layer_quantizer
from harness.models.small import Net, conv_net, image
from torchao_pt2e_fix import Options, explain, prepare_pt2e, prepare_qat_pt2e
from torchao_pt2e_fix.sites import site_name

pytestmark = pytest.mark.filterwarnings("ignore::torchao_pt2e_fix.AnnotationWarning")


def two_ops():
    b = Builder()
    relu = annotate_all(b.call(aten.relu.default, b.input(), name="relu"))
    return b.finish(annotate_sharing(b.call(aten.neg.default, relu, name="neg")))


def steps(chain):
    return [(link.a.name, link.kind, link.b.name) for link in chain]


@pytest.mark.parametrize("side", PREPARE)
@pytest.mark.parametrize("handle", [lambda model: model, copy.deepcopy], ids=["itself", "copy"])
def test_groups_and_reasons(side, handle):
    prepared = handle(PREPARE[side](two_ops(), {}, False))
    before = describe(prepared)
    report = explain(prepared)
    first, second = report.groups
    assert [site.name for site in second.sites] == ["relu", "(relu, neg)", "neg"]
    assert (second.owner.name, second.spec, second.sites[1].op) == (
        "relu",
        INT8,
        "aten.neg.default",
    )
    assert first.observer is prepared.activation_post_process_0
    chain = report.why("relu", "neg")
    assert steps(chain) == [("relu", "implicit", "(relu, neg)"), ("(relu, neg)", "explicit", "neg")]
    assert "| implicit" in str(chain)
    assert "aten.neg.default" in str(chain)
    nodes = {node.name: node for node in prepared.graph.nodes}
    assert report.why((nodes["relu"], "neg"), nodes["neg"]) == chain[1:]
    assert report.why("x", "neg") == [] == report.findings
    assert describe(prepared) == before


def test_chains_are_the_shortest_on_random_graphs():
    checked = 0
    for seed in range(120):
        options, model = Options(exact=seed % 4 == 0), random_graph(seed)
        try:
            oracle = Oracle(model, options.exact)
        except Unresolvable:
            continue
        with warning_kinds() as kinds:
            report = explain(our_prepare(model, {}, False, options=options))
        assert set(kinds) <= {finding.kind for finding in report.findings}
        groups = [group for group in oracle.groups if oracle.spec_of(group)]
        assert {frozenset(site.name for site in group.sites) for group in report.groups} == {
            frozenset(map(site_name, group)) for group in groups
        }
        for group in groups:
            start, *others = sorted(group, key=oracle.sites.index)
            for end in others:
                chain = report.why(start, end)
                assert len(chain) == nx.shortest_path_length(oracle.links, start, end), seed
                assert [link.a for link in chain[1:]] == [link.b for link in chain[:-1]]
                assert (chain[0].a.name, chain[-1].b.name) == (site_name(start), site_name(end))
                checked += 1
    assert checked > 300


def test_a_callback_joins_and_parts():
    def swap(_, observers):
        x_edge, *_, neg = observers
        observers[neg] = observers[x_edge]

    report = explain(our_prepare(two_ops(), {}, False, swap))
    assert steps(report.why("x", "neg")) == [("(x, relu)", "callback", "neg")]
    assert report.why("relu", "neg") == []


def test_an_adoption():
    b = Builder()
    x = annotate(b.input(), output=INT8)
    add = b.call(aten.add.Tensor, x, x, name="add")
    report = explain(our_prepare(b.finish(annotate(add, {x: Shared((x, add))})), {}, False))
    assert steps(report.why("x", ("x", "add"))) == [("x", "adopted", "(x, add)")]
    assert [finding.kind for finding in report.findings] == ["ring"]


def test_a_chain_goes_through_a_tuple():
    def share(nodes):
        for name in ("split", "getitem", "getitem_1"):
            annotate_sharing(nodes[name])

    prepared = prepare_pt2e(export(Net(lambda m, x: x.split(2, 1)), image()), ByFunction(share))
    report = explain(prepared)
    assert {link.kind for link in report.why("getitem", "getitem_1")} == {"explicit", "implicit"}
    assert report.findings == []


def test_a_model_that_lost_its_annotations_still_has_groups():
    report = explain(pickle.loads(pickle.dumps(our_prepare(two_ops(), {}, False))))
    assert [len(group.tensors) for group in report.groups] == [1, 2]


@pytest.mark.parametrize(
    ("site", "error", "words"),
    [
        ("rleu", ValueError, "nearest names are 'relu'"),
        (("x", "neg"), ValueError, r"not an input of neg, which takes \['relu'\]"),
        (3, TypeError, "no site"),
    ],
)
def test_an_unknown_site(site, error, words):
    with pytest.raises(error, match=words):
        explain(our_prepare(two_ops(), {}, False)).why(site, "neg")


def test_only_a_prepared_model_can_be_explained():
    model = export(nn.ReLU(), image())
    with pytest.raises(ValueError, match="not prepared"):
        explain(model)
    prepared = prepare_pt2e(model, ByFunction(lambda nodes: annotate_all(nodes["relu"])))
    prepared(image())
    report = explain(prepared)
    for spent in (convert_pt2e(prepared), prepared):
        with pytest.raises(ValueError, match="before convert_pt2e"):
            explain(spent)
    assert len(json.loads(report.to_json())["groups"]) == 2


@pytest.mark.parametrize(
    ("spec", "implicit", "kind", "words"),
    [
        (built_by(HistogramObserver), True, "unlike-observers", "asks for HistogramObserver"),
        (INT8, False, "opt-out-undone", "allow_implicit_sharing"),
        (built_by(HistogramObserver, quant_min=-127), True, "near-equal-specs", "(-128 and -127)"),
    ],
)
def test_what_stock_does_quietly(spec, implicit, kind, words):
    b = Builder()
    x = b.input()
    relu = annotate(b.call(aten.relu.default, x), {x: INT8})
    neg = annotate(b.call(aten.neg.default, x, name="neg"), {x: spec}, implicit=implicit)
    (finding,) = explain(our_prepare(b.finish(relu, neg), {}, False)).findings
    assert (finding.kind, [site.name for site in finding.sites]) == (kind, ["(x, neg)"])
    assert words in finding.message


def test_convs_left_in_float():
    def step(m, x):
        with torch.no_grad():
            x = m.frozen(x)
        return torch.cond(x.sum() > 0, lambda x: m.branch(x), lambda x: -x, (m.plain(x),))

    model = export(conv_net(step, "frozen", "branch", "plain"), image(), strict=True)
    findings = explain(prepare_pt2e(model, ByFunction(len))).findings
    assert [f.kind for f in findings] == ["nothing-annotated", "left-in-float", "left-in-float"]
    assert [site.module for site in findings[1].sites] == ["plain"]
    assert len(findings[2].sites) == 2
    assert "subgraph" in findings[2].message


def test_the_json_format_only_adds_keys_to_what_was_released():
    report = explain(our_prepare(two_ops(), {}, False), inputs=[(torch.tensor([[-1.0, 2.0]]),)])
    released = json.loads(
        (Path(__file__).parents[1] / "compatibility" / "saved" / "report_v1.json").read_text()
    )
    document = json.loads(report.to_json())
    assert {key: document.pop(key) for key in released} == released
    assert list(document)[:6] == ["sqnr", "non_finite", "noise", "batches", "samples", "weights"]
    assert list(document)[6:] == [
        "outputs",
        "lowered",
        "lowered_agreement",
        "noise_by_module",
        "noise_by_kind",
        "agreement",
        "was_uncalibrated",
    ]
    assert document["sqnr"] == report.sqnr
    assert len(document["noise"]) == 2


def test_converting_the_original_does_not_change_the_report_of_its_copy():
    net = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1))
    prepared = prepare_qat_pt2e(export(net, image()), layer_quantizer(is_qat=True))
    prepared(image())
    twin = copy.deepcopy(prepared)
    before = explain(twin).to_json()
    OURS.convert(prepared)
    assert explain(twin).to_json() == before


@pytest.mark.parametrize(
    "handle", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_report_can_be_copied_and_pickled(handle):
    class Local(HistogramObserver):
        pass

    b = Builder()
    x, y = b.input(), b.input("y")
    cat = annotate_sharing(b.call(aten.cat.default, [x, y], name="cat"), built_by(Local))
    model = b.finish(cat, annotate(b.call(aten.neg.default, y), {y: INT8}, derived(cat)))
    report = explain(our_prepare(model, {}, False), inputs=[(image() * 64, image())])
    page, twin = report.to_html(), handle(report)
    assert (str(twin), twin.to_json(), twin.to_html()) == (str(report), report.to_json(), page)
    assert twin.why("x", "y") == report.why("x", "y") != []
    assert twin.noise[0].group in twin.groups


@pytest.mark.slow
def test_a_report_on_20000_ops_stays_small():
    b = Builder()
    hub = node = annotate(b.input(), output=INT8)
    leaves = [annotate_sharing(b.call(aten.neg.default, hub)) for _ in range(10_000)]
    for _ in range(10_000):
        node = annotate_sharing(b.call(aten.neg.default, node))
    report = explain(our_prepare(b.finish(node, *leaves), {}, False))
    (group,) = report.groups
    assert len(group.links) == len(group.sites) - 1 == 40_000
    assert len(report.why(leaves[0], node)) == 20_001
    assert "abridged: the 40 of 40001 sites" in report.to_dot(0)
    assert len(str(report).splitlines()) < 25
