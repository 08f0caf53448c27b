"""Which sites share an observer. This is the part that goes upstream.

A site is a node's output (`node`) or one of its input edges (`(producer, node)`).
In `x.clone() == x`, let the clone share with its own input and let eq ask for the same
spec on both of its inputs:

>>> import torch
>>> from torchao.quantization.pt2e import MinMaxObserver
>>> from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec
>>> graph = torch.fx.symbolic_trace(lambda x: x.clone() == x).graph
>>> x, clone, eq, _ = graph.nodes
>>> for op in (clone, eq):
...     op.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation()
>>> int8 = QuantizationSpec(torch.int8, MinMaxObserver)
>>> specs = {(x, clone): int8, clone: SharedQuantizationSpec((x, clone))}
>>> specs |= {(clone, eq): int8, (x, eq): int8}
>>> _get_ordering_map(specs)
{x: 0, (x, clone): 1, clone: 2, (clone, eq): 3, (x, eq): 4, eq: 5, output: 6}
>>> _get_edge_or_node_to_group_id(specs)
{(x, clone): 0, clone: 0, (clone, eq): 0, (x, eq): 0}

Groups are numbered in the order of their first sites, whatever the order of the unions.
The cost is O(n log n) in the number of sites, and nothing recurses. Only the tensors that
carry a derived spec are visited again, once for each round that still merges groups.
"""

import graphlib
import heapq
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from ._compat import (
    Q_ANNOTATION_KEY,
    DerivedQuantizationSpec,
    EdgeOrNode,
    SharedQuantizationSpec,
)
from .errors import AnnotationError, AnnotationWarning, describe

_LINK_ATTRIBUTES = "dtype is_dynamic quant_min quant_max qscheme ch_axis scale zero_point".split()


class _Resolution(NamedTuple):
    """Each site's spec. A site is a node's output or one of its input edges."""

    written: dict[EdgeOrNode, Any]  # as annotated
    specs: dict[EdgeOrNode, Any]  # with no shared spec left
    ordering: dict[EdgeOrNode, int]
    donors: dict[EdgeOrNode, EdgeOrNode | None]  # a site of each ring: whose spec it took


def _tensor_of(site: EdgeOrNode) -> Node:
    return site[0] if isinstance(site, tuple) else site


def _op_of(site: EdgeOrNode) -> Node:
    return site[1] if isinstance(site, tuple) else site


def _references(spec: Any) -> list[EdgeOrNode]:
    if isinstance(spec, SharedQuantizationSpec):
        return [spec.edge_or_node]
    return list(spec.derived_from) if isinstance(spec, DerivedQuantizationSpec) else []


def _show_cycle(cycle: list[EdgeOrNode]) -> str:
    steps = [describe(site) for site in (*cycle[:6], cycle[0])]
    if len(cycle) > 6:
        steps.insert(6, f"... {len(cycle) - 6} more")
    return "\n     " + "\n  -> ".join(steps) + "\n"


def _get_ordering_map(specs: dict[EdgeOrNode, Any]) -> dict[EdgeOrNode, int]:
    """Number the graph in order: each node's annotated input edges, then the node."""
    sites_of = defaultdict(list)
    for site in specs:
        sites_of[_op_of(site)].append(site)
    ordering: dict[EdgeOrNode, int] = {}
    for graph in dict.fromkeys(op.graph for op in sites_of):
        for node in graph.nodes:
            for site in (*sites_of.get(node, ()), node):
                ordering.setdefault(site, len(ordering))
    return ordering


def _check_sites(specs: dict[EdgeOrNode, Any]) -> None:
    for site, spec in specs.items():
        if not isinstance(_tensor_of(site), Node):
            raise AnnotationError(
                f"The input_qspec_map of {describe(_op_of(site))} has the key "
                f"{_tensor_of(site)!r}, which is not a Node. Have the quantizer skip "
                "scalar operands, or make the scalar a tensor in the model."
            )
        for target in _references(spec):
            if target not in specs:
                raise AnnotationError(
                    f"The spec of {describe(site)} refers to {describe(target)}, which "
                    "has no annotation. Annotate it, or refer to a site that has a spec."
                )


def _find_owners(specs: dict[EdgeOrNode, Any]) -> dict[EdgeOrNode, EdgeOrNode]:
    """Follow each site's shared specs to their owner, or to one site of their ring."""
    owners: dict[EdgeOrNode, EdgeOrNode] = {}
    for site in specs:
        path: set[EdgeOrNode] = set()
        while site not in owners and site not in path:
            path.add(site)
            if isinstance(specs[site], SharedQuantizationSpec):
                site = specs[site].edge_or_node
        owners.update(dict.fromkeys(path, owners.get(site, site)))
    return {site: owners[site] for site in specs}


def _resolve(written: dict[EdgeOrNode, Any], fallback: Any = None) -> _Resolution:
    """Settle every spec before any union, so that no spec depends on the forest.

    A ring of shared specs has no owner. It adopts, with the sites that point into it,
    the first of: the spec of the earliest other site on one of their tensors, the
    output spec of one of their ops, and `fallback`.
    """
    ordering, owners = _get_ordering_map(written), _find_owners(written)
    specs = {site: written[owner] for site, owner in owners.items()}
    members, rings_on, rings_at = defaultdict(list), defaultdict(set), defaultdict(set)
    for site, ring in owners.items():
        if isinstance(specs[site], SharedQuantizationSpec):
            members[ring].append(site)
            rings_on[_tensor_of(site)].add(ring)
            rings_at[_op_of(site)].add(ring)
    offers: list[tuple[Any, ...]] = []
    earliest: dict[Node, int] = {}

    def offer(site: Any) -> None:
        spec, tensor, ordinal = specs[site], _tensor_of(site), ordering[site]
        if spec is None or isinstance(spec, (SharedQuantizationSpec, DerivedQuantizationSpec)):
            return
        if ordinal < earliest.get(tensor, len(ordering)):
            earliest[tensor] = ordinal
            for ring in rings_on.get(tensor, ()):
                heapq.heappush(offers, (0, ordinal, ordering[ring], ring, site))
        for ring in rings_at.get(site, ()):
            heapq.heappush(offers, (1, ordinal, ordering[ring], ring, site))

    for site in written if members else ():
        offer(site)
    for ring in members if fallback is not None else ():
        heapq.heappush(offers, (2, 0, ordering[ring], ring, None))
    donors: dict[EdgeOrNode, EdgeOrNode | None] = {}
    while offers:
        *_, ring, donor = heapq.heappop(offers)
        if ring not in donors:
            donors[ring] = donor
            for site in members[ring]:
                specs[site] = fallback if donor is None else specs[donor]
                offer(site)  # The next ring may have no other spec in reach.
    for ring in members:
        if ring not in donors:
            cycle = [ring]
            while (step := written[cycle[-1]].edge_or_node) != ring:
                cycle.append(step)
            raise AnnotationError(
                "These shared specs form a ring, with no spec nearby to adopt:"
                f"{_show_cycle(cycle)}Give one of them a QuantizationSpec of its own."
            )
    return _Resolution(written, specs, ordering, donors)


def _link_key(spec: Any) -> Hashable:
    """Two sites on one tensor can link implicitly if their specs have equal keys."""
    key = tuple([getattr(spec, name, ...) for name in _LINK_ATTRIBUTES])
    # A tensor compares by value but hashes by identity, and a list has no hash.
    plain = [value.tolist() if hasattr(value, "tolist") else value for value in key]
    return tuple([value if isinstance(value, Hashable) else repr(value) for value in plain])


def _get_link_keys(specs: dict[EdgeOrNode, Any]) -> dict[EdgeOrNode, Hashable]:
    distinct = {id(spec): spec for spec in specs.values()}
    keys = {identity: _link_key(spec) for identity, spec in distinct.items()}
    return {site: keys[id(spec)] for site, spec in specs.items() if spec is not None}


def _get_buckets(keys: dict[EdgeOrNode, Hashable]) -> list[list[EdgeOrNode]]:
    """The sets of two or more sites that are on one tensor and have one key."""
    buckets = defaultdict(list)
    for site, key in keys.items():
        buckets[_tensor_of(site), key].append(site)
    return [bucket for bucket in buckets.values() if len(bucket) > 1]


def _asks_to_link(site: EdgeOrNode) -> bool:
    return isinstance(site, tuple) and site[1].meta[Q_ANNOTATION_KEY].allow_implicit_sharing


def _is_wired(site: EdgeOrNode) -> bool:
    """False for an edge that a graph rewrite has left behind in an annotation."""
    return not isinstance(site, tuple) or site[1] in site[0].users


def _implicit_links(
    bucket: list[EdgeOrNode],
    specs: dict[EdgeOrNode, Any],
    group_of: Callable[[EdgeOrNode], Hashable],
    is_wired: Callable[[EdgeOrNode], bool] = _is_wired,
) -> Iterator[tuple[list[EdgeOrNode], list[EdgeOrNode]]]:
    """Yield pairs of lists: each site of the first links to each site of the second."""
    plain, derived, by_sources = [], [], defaultdict(list)
    for site in bucket:
        if isinstance(specs[site], DerivedQuantizationSpec):
            derived.append(site)
            by_sources[tuple(map(group_of, specs[site].derived_from))].append(site)
        else:
            plain.append(site)
    alike = [(sites, sites) for sites in by_sources.values()]
    for first, second in ((plain, bucket), (derived, plain), *alike):
        askers = list(filter(_asks_to_link, first))
        if askers and (others := list(filter(is_wired, second))):
            yield askers, others


def _find_root(site: EdgeOrNode, shared_with_map: dict[EdgeOrNode, EdgeOrNode]) -> EdgeOrNode:
    while (parent := shared_with_map[site]) != site:
        shared_with_map[site] = shared_with_map[parent]  # path halving
        site = shared_with_map[site]
    return site


def _union(
    first: EdgeOrNode,
    second: EdgeOrNode,
    shared_with_map: dict[EdgeOrNode, EdgeOrNode],
    ordering: dict[EdgeOrNode, int],
) -> bool:
    """Point the later root at the earlier one, and tell whether they were apart.

    Every pointer goes to a lower ordinal, so no cycle can form.
    """
    early, late = _find_root(first, shared_with_map), _find_root(second, shared_with_map)
    if ordering[early] > ordering[late]:
        early, late = late, early
    shared_with_map[late] = early
    return early != late


def _get_groups(resolution: _Resolution, keys: dict[EdgeOrNode, Hashable]) -> dict[EdgeOrNode, int]:
    """Number the connected components of the explicit and implicit links."""
    written, specs, ordering, _ = resolution
    shared_with_map = {site: site for site in written}

    def root_of(site: EdgeOrNode) -> EdgeOrNode:
        return _find_root(site, shared_with_map)

    for site, spec in written.items():
        if isinstance(spec, SharedQuantizationSpec):
            _union(site, spec.edge_or_node, shared_with_map, ordering)
    buckets = _get_buckets(keys)
    while buckets:
        merged = False
        for bucket in buckets:
            for askers, others in _implicit_links(bucket, specs, root_of):
                for site in askers[1:] + others:
                    merged |= _union(askers[0], site, shared_with_map, ordering)
        # A merge can bring together the sources of two derived specs.
        buckets = [b for b in buckets if merged and any(_references(specs[s]) for s in b)]
    numbers: dict[EdgeOrNode, int] = {}
    return {site: numbers.setdefault(root_of(site), len(numbers)) for site in written}


def _get_group_owners(
    groups: dict[EdgeOrNode, int], written: dict[EdgeOrNode, Any]
) -> dict[int, EdgeOrNode]:
    """Each group's first site with a spec of its own, or else its first site."""
    owners: dict[int, EdgeOrNode] = {}
    for site in sorted(groups, key=lambda s: isinstance(written[s], SharedQuantizationSpec)):
        owners.setdefault(groups[site], site)
    return owners


def _make_observers(
    groups: dict[EdgeOrNode, int],
    resolution: _Resolution,
    create: Callable[[EdgeOrNode, dict[EdgeOrNode, Any]], Any],
) -> dict[EdgeOrNode, Any]:
    """Call `create(owner, observers of its sources)` once a group, sources first."""
    owners = _get_group_owners(groups, resolution.written)
    sources = {group: _references(resolution.specs[site]) for group, site in owners.items()}
    needs = {group: [groups[s] for s in sites] for group, sites in sources.items() if sites}
    try:
        derived = [g for g in graphlib.TopologicalSorter(needs).static_order() if g in needs]
    except graphlib.CycleError as error:
        cycle = [owners[group] for group in reversed(error.args[1][1:])]
        raise AnnotationError(
            "A derived spec depends on itself. Each site here is derived from the observer "
            f"of the next:{_show_cycle(cycle)}Derive one from sites outside these groups."
        ) from None
    made: dict[int, Any] = {}
    for group in [group for group in owners if group not in needs] + derived:
        made[group] = create(owners[group], {site: made[groups[site]] for site in sources[group]})
    return {site: made[groups[site]] for site in resolution.written}


def _get_edge_or_node_to_group_id(
    edge_or_node_to_qspec: dict[EdgeOrNode, Any],
) -> dict[EdgeOrNode, int]:
    """Give one number to the sites that must share an observer.

    A shared spec links its site to the one that it names. Sites on one tensor link
    implicitly if their specs agree and one is an input edge whose op allows it.
    """
    _check_sites(edge_or_node_to_qspec)
    resolution = _resolve(edge_or_node_to_qspec)
    if rings := list(resolution.donors):
        warnings.warn(
            f"{len(rings)} ring(s) of shared specs had no owner and adopted a nearby "
            f"spec, at {', '.join(map(describe, rings[:3]))}.",
            AnnotationWarning,
            stacklevel=2,
        )
    return _get_groups(resolution, _get_link_keys(resolution.specs))
