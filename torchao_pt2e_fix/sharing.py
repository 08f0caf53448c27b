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
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from torch.fx import Node

from ._compat import (
    Q_ANNOTATION_KEY,
    DerivedQuantizationSpec,
    EdgeOrNode,
    SharedQuantizationSpec,
)
from .errors import AnnotationError, AnnotationWarning, describe

_Sites = list[EdgeOrNode]
_BySite = dict[EdgeOrNode, Any]
_Numbers = dict[EdgeOrNode, int]
_Pointers = dict[EdgeOrNode, EdgeOrNode]
_COMPARED = "dtype is_dynamic quant_min quant_max qscheme ch_axis scale zero_point"


class _Resolution(NamedTuple):
    """Each site's spec. A site is a node's output or one of its input edges."""

    written: _BySite  # as annotated
    specs: _BySite  # with no shared spec left
    shared: _Pointers  # the site that each shared spec names
    ordering: _Numbers
    donors: _BySite  # for a site of each ring, the site whose spec it adopted, if any


def _tensor_of(site: EdgeOrNode) -> Node:
    return site[0] if isinstance(site, tuple) else site


def _op_of(site: EdgeOrNode) -> Node:
    return site[1] if isinstance(site, tuple) else site


def _references(spec: Any) -> _Sites:
    if isinstance(spec, SharedQuantizationSpec):
        return [spec.edge_or_node]
    return list(spec.derived_from) if isinstance(spec, DerivedQuantizationSpec) else []


def _distinct(specs: _BySite) -> Iterable[tuple[EdgeOrNode, Any]]:
    """One site for each spec object. Quantizers put one object on many sites."""
    return {id(item[1]): item for item in specs.items()}.values()


def _show_cycle(cycle: _Sites) -> str:
    steps = [describe(site) for site in (*cycle[:6], cycle[0])]
    if len(cycle) > 6:
        steps.insert(6, f"... {len(cycle) - 6} more")
    return "\n     " + "\n  -> ".join(steps) + "\n"


def _get_ordering_map(specs: _BySite) -> _Numbers:
    """Number the graph in order: each node's annotated input edges, then the node."""
    edges = defaultdict(list)
    for site in specs:
        if isinstance(site, tuple):
            edges[site[1]].append(site)
    sites: _Sites = []
    for node in _op_of(next(iter(specs))).graph.nodes if specs else ():
        sites += edges.get(node, ())
        sites.append(node)
    return {site: ordinal for ordinal, site in enumerate(sites)}


def _check_sites(specs: _BySite) -> None:
    for site in specs:
        if isinstance(site, tuple) and not isinstance(site[0], Node):
            raise AnnotationError(
                f"The input_qspec_map of {describe(site[1])} has the key {site[0]!r}, "
                "which is not a Node. Have the quantizer skip scalar operands, or make "
                "the scalar a tensor in the model."
            )
    for site, spec in _distinct(specs):
        for target in _references(spec):
            if target not in specs:
                raise AnnotationError(
                    f"The spec of {describe(site)} refers to {describe(target)}, which "
                    "has no annotation. Annotate it, or refer to a site that has a spec."
                )


def _find_owners(shared: _Pointers) -> _Pointers:
    """Follow each shared spec to its owner, or to one site of its ring."""
    owners: _Pointers = {}
    for site in shared:
        path = []
        while site in shared and site not in owners:
            owners[site] = site  # Meeting it again on this path closes a ring.
            path.append(site)
            site = shared[site]
        for step in path:
            owners[step] = owners.get(site, site)
    return owners


def _resolve(written: _BySite, fallback: Any = None) -> _Resolution:
    """Settle every spec before any union, so that no spec depends on the forest."""
    shared = {
        site: spec.edge_or_node
        for site, spec in written.items()
        if isinstance(spec, SharedQuantizationSpec)
    }
    ordering = _get_ordering_map(written)
    resolution = _Resolution(written, dict(written), shared, ordering, {})
    rings = defaultdict(list)
    for site, owner in _find_owners(shared).items():
        resolution.specs[site] = written[owner]
        if owner in shared:
            rings[owner].append(site)
    if rings:
        _adopt(rings, resolution, fallback)
    for ring in rings:
        if ring not in resolution.donors:
            cycle = [ring]
            while shared[cycle[-1]] != ring:
                cycle.append(shared[cycle[-1]])
            raise AnnotationError(
                "These shared specs form a ring, with no spec nearby to adopt:"
                f"{_show_cycle(cycle)}Give one of them a QuantizationSpec of its own."
            )
    return resolution


def _adopt(rings: _BySite, resolution: _Resolution, fallback: Any) -> None:
    """Give a spec to each ring of shared specs, and to the sites that point into it.

    It is the first of: the spec of the earliest other site on one of their tensors, the
    output spec of one of their ops, and `fallback`. It is never a derived spec.
    """
    _, specs, _, ordering, donors = resolution
    rings_on, rings_at = defaultdict(set), defaultdict(set)
    for ring, sites in rings.items():
        for site in sites:
            rings_on[_tensor_of(site)].add(ring)
            rings_at[_op_of(site)].add(ring)
    offers: list[tuple[Any, ...]] = []
    earliest: dict[Node, int] = {}
    borrowed = (SharedQuantizationSpec, DerivedQuantizationSpec)

    def offer(site: Any) -> None:
        spec, tensor, ordinal = specs[site], _tensor_of(site), ordering[site]
        if spec is None or isinstance(spec, borrowed):
            return
        if ordinal < earliest.get(tensor, len(ordering)):
            earliest[tensor] = ordinal
            for ring in rings_on.get(tensor, ()):
                heapq.heappush(offers, (0, ordinal, ordering[ring], ring, site))
        for ring in rings_at.get(site, ()):
            heapq.heappush(offers, (1, ordinal, ordering[ring], ring, site))

    for site in specs:
        offer(site)
    for ring in rings if fallback is not None else ():
        heapq.heappush(offers, (2, 0, ordering[ring], ring, None))
    while offers:
        *_, ring, donor = heapq.heappop(offers)
        if ring not in donors:
            donors[ring] = donor
            for site in sorted(rings[ring], key=ordering.__getitem__):
                specs[site] = fallback if donor is None else specs[donor]
                offer(site)  # The next ring may have no other spec in reach.


def _link_key(spec: Any) -> Hashable:
    """Two sites on one tensor can link implicitly if their specs have equal keys."""
    values = [getattr(spec, name, ...) for name in _COMPARED.split()]
    # A tensor compares by value but hashes by identity, and a list has no hash.
    values = [v.tolist() if hasattr(v, "tolist") else v for v in values]
    return tuple(v if isinstance(v, Hashable) else repr(v) for v in values)


def _get_link_keys(specs: _BySite) -> _BySite:
    numbers: dict[Hashable, int] = {}  # A number is quicker to hash than a key.
    keys = {}
    for _, spec in _distinct(specs):
        keys[id(spec)] = numbers.setdefault(_link_key(spec), len(numbers))
    return {site: keys[id(spec)] for site, spec in specs.items() if spec is not None}


def _get_sources(specs: _BySite) -> _BySite:
    """The sites whose resolved specs are derived, with their sources."""
    derived = {id(spec) for _, spec in _distinct(specs) if _references(spec)}
    return {site: s.derived_from for site, s in specs.items() if id(s) in derived}


def _get_buckets(keys: _BySite) -> list[_Sites]:
    """The sets of two or more sites that are on one tensor and have one key."""
    buckets = defaultdict(list)
    for site, key in keys.items():
        buckets[_tensor_of(site), key].append(site)
    return [bucket for bucket in buckets.values() if len(bucket) > 1]


def _asks_to_link(site: EdgeOrNode) -> bool:
    is_edge = isinstance(site, tuple)
    return is_edge and _op_of(site).meta[Q_ANNOTATION_KEY].allow_implicit_sharing


def _is_wired(site: EdgeOrNode) -> bool:
    """False for an edge that a graph rewrite has left behind in an annotation."""
    return not isinstance(site, tuple) or site[1] in site[0].users


def _split_bucket(
    bucket: _Sites, sources: _BySite, group_of: Callable
) -> list[tuple[_Sites, _Sites]]:
    """Pairs of lists: each site of the first agrees with each site of the second.

    Two derived specs agree only if their sources are in the same groups.
    """
    if sources.keys().isdisjoint(bucket):
        return [(bucket, bucket)]
    plain = [site for site in bucket if site not in sources]
    derived, alike = [site for site in bucket if site in sources], defaultdict(list)
    for site in derived:
        alike[tuple(map(group_of, sources[site]))].append(site)
    return [(plain, bucket), (derived, plain), *((s, s) for s in alike.values())]


def _find_root(site: EdgeOrNode, shared_with_map: _Pointers) -> EdgeOrNode:
    parent = shared_with_map[site]
    while (grandparent := shared_with_map[parent]) is not parent:
        shared_with_map[site] = grandparent  # Later searches are shorter.
        site, parent = parent, grandparent
    return parent


def _union(a: EdgeOrNode, b: EdgeOrNode, shared_with_map: _Pointers, ordering: _Numbers) -> bool:
    """Point the later root at the earlier one, and tell whether they were apart.

    Every pointer goes to a lower ordinal, so no cycle can form.
    """
    early, late = _find_root(a, shared_with_map), _find_root(b, shared_with_map)
    if early is late:
        return False
    if ordering[early] > ordering[late]:
        early, late = late, early
    shared_with_map[late] = early
    return True


def _get_groups(resolution: _Resolution, keys: _BySite) -> _Numbers:
    """Number the connected components of the explicit and implicit links."""
    _, specs, shared, ordering, _ = resolution
    shared_with_map = {site: site for site in specs}

    def root_of(site: EdgeOrNode) -> EdgeOrNode:
        return _find_root(site, shared_with_map)

    for site, target in shared.items():
        _union(site, target, shared_with_map, ordering)
    buckets, sources = _get_buckets(keys), _get_sources(specs)
    while buckets:
        merged = False
        for bucket in buckets:
            for first, second in _split_bucket(bucket, sources, root_of):
                askers = list(filter(_asks_to_link, first))
                if askers and (others := list(filter(_is_wired, second))):
                    for site in askers + others:
                        if site is not askers[0]:
                            merged |= _union(askers[0], site, shared_with_map, ordering)
        # A merge can bring together the sources of two derived specs.
        buckets = [b for b in buckets if merged and not sources.keys().isdisjoint(b)]
    numbers: _Numbers = {}
    return {site: numbers.setdefault(root_of(site), len(numbers)) for site in specs}


def _get_group_owners(groups: _Numbers, resolution: _Resolution) -> dict[int, EdgeOrNode]:
    """Each group's first site with a spec of its own, or else its first site."""
    owners: dict[int, EdgeOrNode] = {}
    for site in sorted(groups, key=resolution.shared.__contains__):
        owners.setdefault(groups[site], site)
    return owners


def _make_observers(groups: _Numbers, resolution: _Resolution, create: Callable) -> _BySite:
    """Call `create(owner, observers of its sources)` once a group, sources first."""
    owners = _get_group_owners(groups, resolution)
    sources = {g: _references(resolution.specs[site]) for g, site in owners.items()}
    needs = {g: [groups[s] for s in sites] for g, sites in sources.items() if sites}
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = [owners[group] for group in reversed(error.args[1][1:])]
        raise AnnotationError(
            "A derived spec depends on itself. Each site here needs the observer of "
            f"the next:{_show_cycle(cycle)}Derive one from sites outside these groups."
        ) from None
    made: dict[int, Any] = {}
    for g in [g for g in owners if g not in needs] + [g for g in order if g in needs]:
        made[g] = create(owners[g], {site: made[groups[site]] for site in sources[g]})
    return {site: made[groups[site]] for site in resolution.written}


def _get_edge_or_node_to_group_id(edge_or_node_to_qspec: _BySite) -> _Numbers:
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
