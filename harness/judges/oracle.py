"""The rules of sharing again, slow and literal, with no code in common with the package."""

from __future__ import annotations

import itertools
from typing import Any

import networkx as nx
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import DerivedQuantizationSpec as Derived
from torchao.quantization.pt2e.quantizer import QuantizationSpec as Plain

from harness.models.graphs import KEY, Shared

_COMPARED = "dtype is_dynamic quant_min quant_max qscheme ch_axis scale zero_point".split()


class Unresolvable(Exception):
    """A derived spec depends on itself."""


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
        edges = [site for site in self.sites if isinstance(site, tuple)]
        tensors = [(site, _ends(site)[0]) for site in self.sites]
        pairs = [(a, b) for a in edges for b, tensor in tensors if tensor is a[0] and b is not a]
        self.links = links
        while new := [x for x in pairs if not links.has_edge(*x) and self._links(*x, links)]:
            links.add_edges_from(new)
        self.groups = {frozenset(sites) for sites in nx.connected_components(links)}
        needs = [
            (group, other)
            for group in self.groups
            for source in getattr(self.spec_of(group), "derived_from", ())
            for other in self.groups
            if source in other
        ]
        if needs and not nx.is_directed_acyclic_graph(nx.DiGraph(needs)):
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
                if not getattr(specs[donor], "is_dynamic", False)
                for ring in rings
                for site in ring
                for rank, fits in enumerate(
                    [_ends(donor)[0] is _ends(site)[0], donor is _ends(site)[1]]
                )
                if fits
            ]
            if not offers:
                first = min(rings, key=lambda ring: min(map(self.sites.index, ring)))
                rings.remove(first)
                specs.update(dict.fromkeys(first, self._usual_spec()))
                continue
            _, donor, ring = min(offers)
            specs.update(dict.fromkeys(rings.pop(ring), specs[self.sites[donor]]))
        return specs

    def _usual_spec(self) -> Any:
        """Of the plain specs on tensors that an input leads to, the first of the commonest kind."""
        nodes = _ends(self.sites[0])[0].graph.nodes
        flow = nx.DiGraph((x, node) for node in nodes for x in node.all_input_nodes)
        flow.add_edges_from(("inputs", node) for node in nodes if node.op == "placeholder")
        varying = nx.descendants(flow, "inputs")
        specs = [x for s, x in self.written.items() if type(x) is Plain and _ends(s)[0] in varying]
        kinds = [[getattr(x, name, "") for name in _COMPARED] for x in specs]
        return specs[kinds.index(max(kinds, key=kinds.count))] if specs else None

    def _links(self, a: Any, b: Any, links: nx.Graph) -> bool:
        """`a` is an edge, and `b` is another site on its tensor."""
        first, second = self.specs[a], self.specs[b]
        allowed = [_ends(site)[1].meta[KEY].allow_implicit_sharing for site in (a, b)]
        if not (allowed[0] and first and second):
            return False
        if any(isinstance(site, tuple) and site[1].name in self.isolate for site in (a, b)):
            return False
        if any(getattr(first, name, "") != getattr(second, name, "") for name in _COMPARED):
            return False
        if self.exact:
            made = {repr(getattr(x, "observer_or_fake_quant_ctr", "")) for x in (first, second)}
            if len(made) > 1 or not allowed[1]:
                return False
        if isinstance(first, Derived) and isinstance(second, Derived):
            sources = itertools.zip_longest(first.derived_from, second.derived_from)
            return all(x and y and nx.has_path(links, x, y) for x, y in sources)
        return True

    def spec_of(self, group: frozenset[Any]) -> Any:
        return self.specs[(self._owners(group) or [s for s in self.sites if s in group])[0]]
