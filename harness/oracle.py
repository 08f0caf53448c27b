"""The rules of sharing again, slow and literal, with no code in common with the package."""

from __future__ import annotations

import itertools
from typing import Any

import networkx as nx
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import DerivedQuantizationSpec as Derived

from .graphs import KEY, Shared

_COMPARED = "dtype is_dynamic quant_min quant_max qscheme ch_axis scale zero_point".split()


class Unresolvable(Exception):
    """A ring has nothing to adopt, or a derived spec depends on itself."""


def _ends(site: Any) -> tuple[Node, Node]:
    return site if isinstance(site, tuple) else (site, site)


class Oracle:
    """`groups` holds the sets of sites that share. `spec_of(group)` makes their observer."""

    def __init__(self, model: GraphModule, exact: bool = False, isolate: Any = ()) -> None:
        self.exact, self.isolate = exact, isolate
        self.written: dict[Any, Any] = {}
        for node in model.graph.nodes:
            if note := node.meta.get(KEY):
                self.written.update({(x, node): s for x, s in note.input_qspec_map.items()})
                self.written.update({node: note.output_qspec} if note.output_qspec else {})
        self.sites = list(self.written)
        links = nx.Graph()
        links.add_nodes_from(self.sites)
        links.add_edges_from(
            (site, s.edge_or_node) for site, s in self.written.items() if isinstance(s, Shared)
        )
        self.specs = self._resolve(list(nx.connected_components(links)))
        self.links, count = links, -1
        while count != (count := links.number_of_edges()):
            pairs = itertools.permutations(self.sites, 2)
            links.add_edges_from([(a, b) for a, b in pairs if self._links(a, b, links)])
        self.groups = {frozenset(sites) for sites in nx.connected_components(links)}
        needs = nx.DiGraph(
            (group, other)
            for group, other in itertools.product(self.groups, repeat=2)
            if other & set(getattr(self.spec_of(group), "derived_from", ()))
        )
        if not nx.is_directed_acyclic_graph(needs):
            raise Unresolvable

    def _owners(self, sites: Any) -> list[Any]:
        return [s for s in self.sites if s in sites and not isinstance(self.written[s], Shared)]

    def _resolve(self, trees: list[set[Any]]) -> dict[Any, Any]:
        specs = {s: self.written[o] for tree in trees for o in self._owners(tree) for s in tree}
        rings = [tree for tree in trees if not self._owners(tree)]
        while rings:
            offers = [
                (rank, at, rings.index(ring))
                for at, donor in enumerate(self.sites)
                if specs.get(donor) and not isinstance(specs[donor], Derived)
                for ring in rings
                for site in ring
                for rank, fits in enumerate(
                    [_ends(donor)[0] is _ends(site)[0], donor is _ends(site)[1]]
                )
                if fits
            ]
            if not offers:
                raise Unresolvable
            _, donor, ring = min(offers)
            specs.update(dict.fromkeys(rings.pop(ring), specs[self.sites[donor]]))
        return specs

    def _links(self, a: Any, b: Any, links: nx.Graph) -> bool:
        first, second = self.specs[a], self.specs[b]
        allowed = [_ends(site)[1].meta[KEY].allow_implicit_sharing for site in (a, b)]
        if not (isinstance(a, tuple) and allowed[0] and first and second and a[0] is _ends(b)[0]):
            return False
        if any(isinstance(site, tuple) and site[1].name in self.isolate for site in (a, b)):
            return False
        names = _COMPARED + ["observer_or_fake_quant_ctr"] * self.exact
        if any(repr(getattr(first, n, "")) != repr(getattr(second, n, "")) for n in names):
            return False
        if self.exact and not allowed[1]:
            return False
        if isinstance(first, Derived) and isinstance(second, Derived):
            sources = itertools.zip_longest(first.derived_from, second.derived_from)
            return all(x and y and nx.has_path(links, x, y) for x, y in sources)
        return True

    def spec_of(self, group: frozenset[Any]) -> Any:
        return self.specs[(self._owners(group) or [s for s in self.sites if s in group])[0]]
