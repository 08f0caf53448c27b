"""Settle every spec before any union, so that no spec depends on the forest.

Following a shared spec ends at a site that owns a spec, or in a ring. A ring adopts a spec.
"""

import enum
import functools
import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from ..compat.names import DerivedQuantizationSpec, QuantizationSpec, SharedQuantizationSpec
from ..sites import EdgeOrNode, op_of, tensor_of
from .annotations import Spec, SpecBySite, distinct, fields_key, sources
from .forest import ordering_map


@dataclass(frozen=True)
class Resolution:
    """Each site's spec, and where it came from."""

    written: SpecBySite  # as annotated
    specs: SpecBySite  # with no shared spec left
    shared: dict[EdgeOrNode, EdgeOrNode]  # the site that each shared spec names
    ends: dict[EdgeOrNode, EdgeOrNode]  # where following it ends: an owner, or a site of a ring
    donors: dict[EdgeOrNode, EdgeOrNode | None]  # whose spec each ring adopted, if one nearby
    ordering: dict[EdgeOrNode, int]

    @functools.cached_property
    def distinct_specs(self) -> list[Spec]:
        """Each object in `specs`, once."""
        return [spec for _, spec in distinct(self.specs)]

    @functools.cached_property
    def derived(self) -> SpecBySite:
        """The part of `specs` that has sources."""
        found = {id(spec) for spec in self.distinct_specs if sources(spec)}
        return {site: spec for site, spec in self.specs.items() if id(spec) in found}

    def cycle(self, ring: EdgeOrNode) -> list[EdgeOrNode]:
        """The sites of a ring, from this one on."""
        sites = [ring]
        while (following := self.shared[sites[-1]]) != ring:
            sites.append(following)
        return sites


class _Rank(enum.IntEnum):
    """What a ring would rather adopt. The lowest wins."""

    ON_ITS_TENSOR = enum.auto()
    OUTPUT_OF_ITS_OP = enum.auto()


class _Offer(NamedTuple):
    """A spec within a ring's reach. Offers sort from the best to the worst."""

    rank: _Rank
    donor_ordinal: int
    ring_number: int


def _follow(shared: dict[EdgeOrNode, EdgeOrNode]) -> dict[EdgeOrNode, EdgeOrNode]:
    """Follow each shared spec to its owner, or to one site of its ring."""
    ends: dict[EdgeOrNode, EdgeOrNode] = {}
    for site in shared:
        path = []
        while site in shared and site not in ends:
            ends[site] = site  # Meeting it again on this path closes a ring.
            path.append(site)
            site = shared[site]
        # The walk stopped at an owner, or at a site whose end is known. All on the path get that
        # end, so no chain is walked twice.
        for step in path:
            ends[step] = ends.get(site, site)
    return ends


class _Adoption:
    """Gives a spec to each ring, and to the sites that point into it.

    It is the first of: the spec of the earliest other site on one of their tensors, the output
    spec of one of their ops, the fallback, and the graph's usual spec for activations. It is never
    a derived or a dynamic spec, which suit only the op that they were made for. With none of these,
    the ring stays in float.
    """

    def __init__(
        self,
        resolution: Resolution,
        rings: dict[EdgeOrNode, list[EdgeOrNode]],
        adopts_dynamic: bool,
    ) -> None:
        self.resolution = resolution
        self.members = rings
        self.rings = list(rings)
        self.adopts_dynamic = adopts_dynamic
        self.site_at = list(resolution.ordering)
        self.rings_on: dict[Node, set[int]] = defaultdict(set)
        self.rings_at: dict[EdgeOrNode, set[int]] = defaultdict(set)
        for number, sites in enumerate(rings.values()):
            for site in sites:
                self.rings_on[tensor_of(site)].add(number)
                self.rings_at[op_of(site)].add(number)
        self.offers: list[_Offer] = []
        self.earliest: dict[Node, int] = {}  # Only a tensor's earliest site is worth offering.

    def run(self, fallback: Spec) -> None:
        """Take the best offers first. A ring that adopts then offers its spec to the next."""
        for site in self.resolution.specs:
            self._offer(site)
        self._take_offers()
        for ring in self.rings:
            if ring not in self.resolution.donors:
                self._adopt(ring, None, fallback or self._usual_spec_for(ring))
                self._take_offers()

    def _offer(self, site: EdgeOrNode) -> None:
        """Offer the site's spec to the rings on its tensor, and to those at its op."""
        spec = self.resolution.specs[site]
        ordinal = self.resolution.ordering[site]
        if spec is None or isinstance(spec, SharedQuantizationSpec | DerivedQuantizationSpec):
            return
        if getattr(spec, "is_dynamic", False) and not self.adopts_dynamic:
            return
        tensor = tensor_of(site)
        if tensor not in self.earliest or ordinal < self.earliest[tensor]:
            self.earliest[tensor] = ordinal
            for number in self.rings_on.get(tensor, ()):
                heapq.heappush(self.offers, _Offer(_Rank.ON_ITS_TENSOR, ordinal, number))
        for number in self.rings_at.get(site, ()):
            heapq.heappush(self.offers, _Offer(_Rank.OUTPUT_OF_ITS_OP, ordinal, number))

    def _take_offers(self) -> None:
        while self.offers:
            offer = heapq.heappop(self.offers)
            ring = self.rings[offer.ring_number]
            donor = self.site_at[offer.donor_ordinal]
            if ring not in self.resolution.donors:
                self._adopt(ring, donor, self.resolution.specs[donor])

    def _adopt(self, ring: EdgeOrNode, donor: EdgeOrNode | None, spec: Spec) -> None:
        self.resolution.donors[ring] = donor
        for site in self.members[ring]:
            self.resolution.specs[site] = spec
            self._offer(site)  # The next ring may have no other spec in reach.

    def _usual_spec_for(self, ring: EdgeOrNode) -> Spec:
        value = tensor_of(ring).meta.get("val")
        holds_integers = isinstance(value, torch.Tensor) and not value.is_floating_point()
        return None if holds_integers else self._usual_spec

    @functools.cached_property
    def _usual_spec(self) -> Spec:
        """The commonest static spec with one scale, on the tensors that depend on an input."""
        activations: set[Node] = set()
        for node in op_of(self.rings[0]).graph.nodes:
            if node.op == "placeholder" or not activations.isdisjoint(node.all_input_nodes):
                activations.add(node)
        specs = [
            spec
            for site, spec in self.resolution.written.items()
            if tensor_of(site) in activations and isinstance(spec, QuantizationSpec)
            if not spec.is_dynamic and "channel" not in str(spec.qscheme)
        ]
        counts = Counter(map(fields_key, specs))
        return max(specs, key=lambda spec: counts[fields_key(spec)], default=None)


def resolve(written: SpecBySite, fallback: Spec = None, adopts_dynamic: bool = False) -> Resolution:
    """Replace each shared spec by the spec that it leads to.

    `fallback` is for a ring that has no spec nearby to adopt. `adopts_dynamic` gives the rule of
    the layouts before 0.8.
    """
    shared = {
        site: spec.edge_or_node
        for site, spec in written.items()
        if isinstance(spec, SharedQuantizationSpec)
    }
    ends = _follow(shared)
    resolution = Resolution(written, dict(written), shared, ends, {}, ordering_map(written))
    rings = defaultdict(list)
    for site in shared:
        if (end := ends[site]) in shared:
            rings[end].append(site)
        else:
            resolution.specs[site] = written[end]
    if rings:
        _Adoption(resolution, rings, adopts_dynamic).run(fallback)
    return resolution
