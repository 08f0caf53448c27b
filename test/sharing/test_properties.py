"""Seeded random graphs, against an independent oracle and against stock."""

import random
from collections import Counter

import pytest
import torch
from torch.fx import Graph

from harness.judges.fingerprint import describe, differing_parts
from harness.judges.oracle import Oracle, Unresolvable
from harness.judges.sides import our_prepare, stock_prepare, warning_kinds
from harness.models.graphs import INT8, KEY, Shared, aten, built_by, derived
from harness.models.random_graphs import random_graph
from torchao_pt2e_fix import AnnotationError, Options
from torchao_pt2e_fix.prepare import _get_edge_or_node_to_qspec

pytestmark = pytest.mark.filterwarnings("ignore::torchao_pt2e_fix.AnnotationWarning")


def snapshot(model):
    nodes = model.graph.nodes
    return str(model.graph), [list(node.users) for node in nodes], list(model.state_dict())


def check_against_oracle(model, is_qat, options):
    oracle, observers = Oracle(model, options.exact, options.isolate), {}
    prepared = our_prepare(model, {}, is_qat, lambda _, m: observers.update(m), options=options)
    prepared.graph.lint()
    assert list(observers) == oracle.sites
    made = []
    for group in oracle.groups:
        (observer,) = {observers[site] for site in group}
        spec = oracle.spec_of(group)
        assert (observer is None) == (spec is None)
        if spec is not None:
            made.append(observer)
            assert observer.dtype == spec.dtype
            sources = [observers[site] for site in getattr(spec, "derived_from", ())]
            assert getattr(observer, "obs_or_fqs", []) == sources
            if constructor := getattr(spec, "observer_or_fake_quant_ctr", None):
                assert repr(observer).count("Moving") == repr(constructor()).count("Moving")
    assert len(set(made)) == len(made)
    for node in prepared.graph.nodes:  # Each annotated input arrives through its own observer.
        for argument in node.all_input_nodes if node.op != "call_module" else ():
            tensor = argument
            while tensor.op == "call_module":
                tensor = tensor.args[0]
            wanted = observers.get((tensor, node)) or observers.get(tensor)
            given = None if argument is tensor else prepared.get_submodule(argument.target)
            assert given is wanted


def check_refused(model, is_qat, options=None):
    before = snapshot(model)
    with pytest.raises(AnnotationError):
        our_prepare(model, {}, is_qat, options=options)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "options", [Options(), Options(exact=True), Options(isolate=["x", "output"])], ids=str
)
def test_groups_are_the_connected_components(options):
    resolved = 0
    for seed in range(400):
        is_qat = seed % 3 == 0
        model = random_graph(seed, is_qat)
        names = [node.name for node in model.graph.nodes]
        chosen = Options(isolate=names[seed % 3 :: 3]) if options.isolate else options
        try:
            check_against_oracle(model, is_qat, chosen)
            resolved += 1
        except Unresolvable:
            check_refused(model, is_qat, chosen)
    assert 200 < resolved < 400


def test_results_are_stocks_wherever_stock_succeeds():
    tally = Counter()
    for seed in range(1000):
        is_qat = seed % 3 == 0
        try:
            stock = stock_prepare(random_graph(seed, is_qat), {}, is_qat)
        except (RecursionError, AssertionError, KeyError, AttributeError) as error:
            tally[type(error)] += 1
            continue
        with warning_kinds() as kinds:
            ours = our_prepare(random_graph(seed, is_qat), {}, is_qat)
        differing = differing_parts(describe(stock), describe(ours))
        assert not differing or "derived-split" in kinds, (seed, differing)
        tally["unlike" if differing else "same"] += 1
    assert tally["same"] > 300, tally
    assert tally[RecursionError] > 30, tally


def erased_node(model):
    with model.graph.inserting_before():
        node = model.graph.call_function(aten.rand.default, ([1],))
    model.graph.erase_node(node)
    return node


BREAKAGES = [
    lambda model, site: Shared(erased_node(model)),
    lambda model, site: Shared(Graph().placeholder("x")),
    lambda model, site: Shared((model.graph.output_node(),) * 2),
    lambda model, site: Shared("x"),
    lambda model, site: Shared([site, site]),
    lambda model, site: Shared((site, [], 3)),
    lambda model, site: derived(site, erased_node(model)),
    lambda model, site: derived(None),
    lambda model, site: derived(list(model.graph.nodes)[-1]),
    lambda model, site: torch.int8,
    lambda model, site: [INT8],
]


def test_broken_annotations_are_refused_with_the_graph_untouched():
    refused = 0
    for seed in range(330):
        model = random_graph(seed)
        sites = list(_get_edge_or_node_to_qspec(model)) or [None]
        if (site := random.Random(seed).choice(sites)) is None:
            continue
        spec = BREAKAGES[seed % len(BREAKAGES)](model, site)
        if not isinstance(site, tuple):
            site.meta[KEY].output_qspec = spec
        elif seed % 7:
            site[1].meta[KEY].input_qspec_map[site[0]] = spec
        else:
            site[1].meta[KEY].input_qspec_map[0.1] = INT8
        check_refused(model, False)
        refused += 1
    assert refused > 300


def test_doubtful_annotations_give_a_working_model_or_a_refusal():
    tally = Counter()
    for seed in range(300):
        rng, model = random.Random(seed), random_graph(seed)
        nodes = list(model.graph.nodes)
        for node in [node for node in nodes if KEY in node.meta and rng.random() < 0.4]:
            key = rng.choice([*nodes, erased_node(model), Graph().placeholder("x")])
            spec = rng.choice([INT8, INT8, Shared((key, node)), built_by(None), derived()])
            node.meta[KEY].input_qspec_map[key] = spec
            if rng.random() < 0.3:
                node.meta.pop("val", None)
        before = snapshot(model)
        try:
            our_prepare(model, {}, False).graph.lint()
            tally["prepared"] += 1
        except AnnotationError:
            assert snapshot(model) == before
            tally["refused"] += 1
    assert tally["prepared"] > 50
    assert tally["refused"] > 50
