"""The forest, the rule for implicit links and the groups, with no export in between."""

import dataclasses
import random
from collections import Counter

import networkx as nx
import pytest
import torch
from torchao.quantization.pt2e import MinMaxObserver, PlaceholderObserver

from benchmarks import exhaustive
from benchmarks.workloads import forward_derived
from harness.judges.fingerprint import describe
from harness.judges.oracle import Oracle, Unresolvable
from harness.judges.sides import PREPARE, observers_of
from harness.models.graphs import (
    FIXED,
    INT8,
    UINT8,
    Builder,
    Shared,
    annotate,
    aten,
    built_by,
    derived,
)
from harness.models.random_graphs import random_graph
from torchao_pt2e_fix import prepare as ours_module
from torchao_pt2e_fix.compat.names import torchaos_prepare
from torchao_pt2e_fix.prepare import _get_edge_or_node_to_qspec, _union
from torchao_pt2e_fix.sharing.annotations import constructor_key, fields_key
from torchao_pt2e_fix.sharing.forest import find_root, ordering_map
from torchao_pt2e_fix.sharing.groups import Grouping, group_sites
from torchao_pt2e_fix.sharing.implicit import Rule
from torchao_pt2e_fix.sharing.resolution import resolve

DIFFERENT = {
    "dtype": (INT8, {"dtype": torch.int16}),
    "is_dynamic": (built_by(PlaceholderObserver), {"is_dynamic": True}),
    "quant_min": (INT8, {"quant_min": -127}),
    "quant_max": (INT8, {"quant_max": 126}),
    "qscheme": (INT8, {"qscheme": torch.per_tensor_symmetric}),
    "ch_axis": (INT8, {"ch_axis": 0}),
    "scale": (FIXED, {"scale": 0.5}),
    "zero_point": (FIXED, {"zero_point": 0}),
}


@pytest.mark.parametrize("field", DIFFERENT)
def test_one_field_is_enough_to_keep_two_specs_apart(field):
    spec, change = DIFFERENT[field]

    def work(prepare):
        b = Builder()
        x, specs = b.input(), [spec, dataclasses.replace(spec), dataclasses.replace(spec, **change)]
        return prepare(
            b.finish(*(annotate(b.call(aten.neg.default, x), {x: s}) for s in specs)), {}, False
        )

    stock, ours = map(work, PREPARE.values())
    assert describe(ours) == describe(stock)
    assert len(observers_of(ours)) == 2


@pytest.mark.parametrize("stale_asks", [False, True])
def test_a_stale_edge_may_ask_for_a_link_but_is_not_offered(stale_asks):
    b = Builder()
    x, y = b.input(), b.input("y")
    annotate(b.call(aten.neg.default, x), {x: INT8}, implicit=not stale_asks)
    model = b.finish(annotate(b.call(aten.neg.default, y), {x: INT8}, implicit=stale_asks))
    specs = ours_module._get_edge_or_node_to_qspec(model)
    stock, ours = (
        side._get_edge_or_node_to_group_id(specs) for side in (torchaos_prepare, ours_module)
    )
    assert ours == stock
    assert len(set(ours.values())) == 2 - stale_asks


def test_the_order_of_unions_does_not_matter():
    """No parent comes after its child, so each root is its group's earliest member."""
    rng = random.Random(0)
    ordering = {site: site for site in range(40)}
    pairs = [(rng.randrange(40), rng.randrange(40)) for _ in range(25)]
    results = set()
    for _ in range(20):
        parents = dict(ordering)
        for pair in rng.sample(pairs, len(pairs)):
            _union(*rng.sample(pair, 2), parents, ordering)
            assert all(parent <= site for site, parent in parents.items())
        results.add(tuple(find_root(site, parents) for site in ordering))
    earliest = {x: min(group) for group in nx.connected_components(nx.Graph(pairs)) for x in group}
    assert results == {tuple(earliest.get(site, site) for site in ordering)}


def test_each_root_is_its_trees_first_site_in_the_graph():
    for seed in range(30):
        rng, sites = random.Random(seed), list(_get_edge_or_node_to_qspec(random_graph(seed)))
        parents, ordering = {site: site for site in sites}, ordering_map(sites)
        for _ in sites:
            a, b = rng.choices(sites, k=2)
            apart = find_root(a, parents) is not find_root(b, parents)
            assert _union(a, b, parents, ordering) is apart
        assert sorted(set(map(ordering.get, sites))) == list(map(ordering.get, sites))
        assert all(sites.index(find_root(s, parents)) <= sites.index(s) for s in sites)


def test_a_search_shortens_its_path():
    parents = {site: max(site - 1, 0) for site in range(9)}
    assert find_root(8, parents) == 0
    assert list(parents.values()) == [0, 0, 0, 1, 2, 3, 4, 5, 6]


def test_derived_specs_link_through_any_number_of_rounds():
    model = forward_derived(24)
    assert len(Oracle(model).groups) == 12
    assert exhaustive.compare(model) == "same groups"


def test_crowded_derived_specs_have_the_oracles_groups():
    """Many on few tensors, so that links between them bring other sources together."""
    merged = 0
    for seed in range(120):
        rng, b = random.Random(seed), Builder()
        tensors = [b.input(f"x{at}") for at in range(4)]
        edges = [(x, b.call(aten.neg.default, x)) for x in tensors for _ in range(3)]
        model = b.finish(edges[0][1])
        for at, (x, op) in enumerate(edges):
            later = edges[at // 3 * 3 + 3 :][:3]
            spec = derived(*rng.choices(later, k=rng.choice([1, 1, 2]))) if later else INT8
            annotate(op, {x: spec}, implicit=rng.random() < 0.7)
        assert exhaustive.compare(model) == "same groups", seed
        merged += len(Oracle(model).groups) < 8
    assert merged > 20


def grouped(model, fallback=None, **rule):
    return group_sites(resolve(_get_edge_or_node_to_qspec(model), fallback), Rule(**rule))


@pytest.mark.parametrize("narrowing", ["none", "exact", "isolated"])
def test_the_links_are_the_oracles_and_connect_each_group(narrowing):
    compared = 0
    for seed in range(100):
        model = random_graph(seed)
        isolated = list(model.graph.nodes)[::3] if narrowing == "isolated" else []
        try:
            oracle = Oracle(model, narrowing == "exact", [node.name for node in isolated])
        except Unresolvable:
            continue
        grouping = grouped(model, exact=narrowing == "exact", isolated=isolated)
        links, graph = list(grouping.links()), nx.Graph()
        graph.add_nodes_from(oracle.sites)
        graph.add_edges_from(link[:2] for link in links)
        assert set(map(frozenset, nx.connected_components(graph))) == oracle.groups, seed
        times = Counter(frozenset(link[:2]) for link in links)
        for a, b, kind in links:
            names = [
                getattr(oracle.written[x], "edge_or_node", None) == y for x, y in [(a, b), (b, a)]
            ]
            assert (kind == "explicit") == any(names)
            assert a != b
            assert times[frozenset((a, b))] == max(sum(names), 1)
            assert oracle.links.has_edge(a, b) or hasattr(oracle.specs[a], "derived_from")
        compared += bool(links)
    assert compared > 60


def readers_of(b, x, specs, implicit=True):
    return [annotate(b.call(aten.neg.default, x), {x: spec}, implicit=implicit) for spec in specs]


def test_links_go_from_a_tensors_first_sites_and_stay_inside_the_groups_that_are_given():
    b = Builder()
    x = annotate(b.input(), output=INT8)
    ops = [*readers_of(b, x, [INT8] * 2), *readers_of(b, x, [INT8], implicit=False)]
    ops += readers_of(b, x, [Shared(x), Shared((x, ops[0]))])
    grouping, edges = grouped(b.finish(*ops)), [(x, op) for op in ops]
    assert [link[:2] for link in grouping.links() if link.kind == "implicit"] == [
        *((x, edges[at]) for at in (0, 1, 4)),
        (edges[2], edges[0]),
    ]
    for first, second in ("ab", "ba"):
        labels = {edges[3]: second, x: first, edges[0]: first, edges[1]: "c"}
        for order in (labels, dict(reversed(labels.items()))):
            given = Grouping.of_labels(grouping.resolution, grouping.rule, order)
            assert list(given.links()) == [(x, edges[0], "implicit")]
            assert len(list(given.implicit_links())) == 1


def test_derived_specs_that_stay_apart_are_listed_if_stock_would_link_them():
    b = Builder()
    x, y, z = (annotate(b.input(name), output=INT8) for name in "xyz")
    specs = [derived(x), derived(y), derived(x), derived(z)]
    asking, opted_out = (readers_of(b, b.input(f"w{at}"), specs, at == 0) for at in range(2))
    plain = readers_of(b, b.input("w"), [INT8, INT8])
    grouping = grouped(b.finish(*asking, *opted_out, *plain))
    assert [op for _, op in grouping.split_by_sources()] == asking[1::2]
    labels = dict(reversed(grouping.group_of.items()))
    given = Grouping.of_labels(grouping.resolution, grouping.rule, labels)
    assert [op for _, op in given.split_by_sources()] == asking[1::2]


def test_a_stale_edge_links_to_a_derived_spec_that_others_have_linked_to_before():
    b = Builder()
    x, y = b.input(), annotate(b.input("y"), output=INT8)
    wired = readers_of(b, x, [derived(y), derived(y)])
    stale = annotate(b.call(aten.neg.default, y), {x: derived(y)})
    assert list(grouped(b.finish(*wired, stale)).group_of.values()) == [0, 1, 1, 1]


def test_a_ring_takes_the_fallback_last_and_passes_it_on():
    b = Builder()
    x, y = b.input(), annotate(b.input("y"), output=INT8)
    first, near = b.call(aten.neg.default, x), b.call(aten.neg.default, y)
    second = b.call(aten.neg.default, first)
    annotate(first, {x: Shared(first)}, Shared((x, first)))
    annotate(near, {y: Shared((y, near))})
    model = b.finish(annotate(second, {first: Shared((first, second))}), near)
    grouping = grouped(model, fallback=UINT8)
    assert grouping.resolution.donors == {(y, near): y, (x, first): None, (first, second): first}
    assert list(map(grouping.spec, grouping.owners)) == [INT8, UINT8]
    assert {link[:2] for link in grouping.links() if link.kind == "adopted"} == {
        (y, (y, near)),
        (first, (first, second)),
    }
    assert grouped(model).resolution.specs[x, first] is INT8  # that of the other activations


def test_specs_and_constructors_compare_by_value():
    def key(**keywords):
        return constructor_key(built_by(MinMaxObserver.with_args(**keywords)))

    def with_callables(function):
        return constructor_key(
            built_by(MinMaxObserver.with_args(a=1).with_callable_args(a=function))
        )

    twice = MinMaxObserver.with_args(a=0, b=[2]).with_args(a=1)
    assert constructor_key(built_by(twice)) == key(a=1, b=[2]) != key(a=1, b=[3])
    assert key() == constructor_key(INT8)
    assert with_callables(len) != with_callables(abs)
    assert key(a=torch.ones(2)) == key(a=torch.ones(2)) != key(a=torch.zeros(2))
    assert constructor_key(derived()) != constructor_key(
        dataclasses.replace(derived(), derive_qparams_fn=len)
    )
    first, second, third = (dataclasses.replace(FIXED, scale=torch.tensor([x])) for x in (1, 1, 2))
    assert hash(fields_key(first)) == hash(fields_key(second)) != hash(fields_key(third))


def test_small_and_random_annotations_have_the_oracles_groups_and_specs():
    small, others = exhaustive.small_graphs(2), exhaustive.random_graphs(3000)
    tally = Counter(exhaustive.compare(model) for models in (small, others) for model in models)
    assert not tally["different"]
    assert tally["same groups"] > 2000
    assert tally["both refuse"] > 100


def test_any_three_sites_of_a_graph_are_among_the_small_graphs():
    listed, met = list(map(tuple, exhaustive.layouts(3))), set()
    for seed in range(150):
        rng, model = random.Random(seed), random_graph(seed)
        every = list(_get_edge_or_node_to_qspec(model))
        for _ in range(100):
            sites = rng.sample(every, min(len(every), rng.choice([1, 2, 3, 3, 3])))
            layout = {}
            for node in model.graph.nodes:
                operands = [s[0] for s in sites if isinstance(s, tuple) and s[1] is node]
                if operands or node in sites:
                    layout |= {x: ((), False) for x in operands if x not in layout}
                    layout[node] = (tuple(map(list(layout).index, operands)), node in sites)
            met.add(tuple(layout.values()))
    assert met - {()} == set(listed)
    assert len(set(listed)) == len(listed)
