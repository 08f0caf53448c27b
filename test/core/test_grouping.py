"""The forest, the rule for implicit links and the groups, with no export in between."""

import dataclasses
import random
from collections import Counter

import pytest
import torch
from torchao.quantization.pt2e import PlaceholderObserver

from benchmarks import exhaustive
from benchmarks.workloads import forward_derived
from harness.fingerprint import describe
from harness.graphs import FIXED, INT8, Builder, annotate, aten, built_by, derived
from harness.oracle import Oracle
from harness.random_graphs import random_graph
from harness.sides import PREPARE, observers_of
from torchao_pt2e_fix import _compat
from torchao_pt2e_fix import prepare as ours_module
from torchao_pt2e_fix.prepare import _get_edge_or_node_to_qspec, _union
from torchao_pt2e_fix.sharing.forest import find_root, ordering_map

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
    assert describe(ours) == describe(stock) and len(observers_of(ours)) == 2


@pytest.mark.parametrize("stale_asks", [False, True])
def test_a_stale_edge_may_ask_for_a_link_but_is_not_offered(stale_asks):
    b = Builder()
    x, y = b.input(), b.input("y")
    annotate(b.call(aten.neg.default, x), {x: INT8}, implicit=not stale_asks)
    model = b.finish(annotate(b.call(aten.neg.default, y), {x: INT8}, implicit=stale_asks))
    specs = ours_module._get_edge_or_node_to_qspec(model)
    stock, ours = (
        side._get_edge_or_node_to_group_id(specs) for side in (_compat.stock, ours_module)
    )
    assert ours == stock and len(set(ours.values())) == 2 - stale_asks


def test_the_order_of_unions_does_not_matter():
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
    assert len(results) == 1 and len(set(*results)) < 40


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


def test_small_and_random_annotations_have_the_oracles_groups_and_specs():
    small, others = exhaustive.small_graphs(2), exhaustive.random_graphs(3000)
    tally = Counter(exhaustive.compare(model) for models in (small, others) for model in models)
    assert not tally["different"] and tally["same groups"] > 3000 and tally["both refuse"] > 1000


def test_derived_specs_link_through_any_number_of_rounds():
    model = forward_derived(24)
    assert len(Oracle(model).groups) == 12 and exhaustive.compare(model) == "same groups"


def test_crowded_derived_specs_have_the_oracles_groups():
    """Many on few tensors, so that links between them bring other sources together."""
    merged = 0
    for seed in range(300):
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
    assert merged > 50
