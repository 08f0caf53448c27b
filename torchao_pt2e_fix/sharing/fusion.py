"""Find the ops that a backend fuses into one kernel, from the way in which they are annotated.

    x -int8-> conv ----> relu -int8->        no spec between the two, so they are one pattern

A backend takes such a pattern whole or not at all. With only the relu in float, the conv would have
int8 inputs and a float result, which no kernel computes. So a cure always covers whole patterns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import networkx as nx
from torch.fx import Node

from ..sites import Edge, op_of
from .annotations import SpecBySite


def _inner_edges(edges: list[Edge], specs: SpecBySite) -> Iterable[Edge]:
    """A pattern starts at an op with a spec on an input but none on its output. It goes on along
    the edges with no spec, up to an op with a spec. The `edges` are in the order of their users."""
    sites = [site for site, spec in specs.items() if spec is not None]
    after_a_start = {site[1] for site in sites if isinstance(site, tuple)}
    unobserved = []
    for tensor, user in edges:
        if tensor in after_a_start and not specs.get(tensor) and not specs.get((tensor, user)):
            unobserved.append((tensor, user))
            after_a_start.add(user)
    before_an_end = set(map(op_of, sites))
    for tensor, user in reversed(unobserved):
        if user in before_an_end and user.op != "output":
            before_an_end.add(tensor)
            yield tensor, user


class FusedPatterns:
    """The patterns of one graph. With several annotations of it, those that overlap are one."""

    def __init__(self, edges: Iterable[Edge], *annotations: SpecBySite) -> None:
        edges, self._sets = sorted(edges, key=lambda edge: edge[1]), nx.utils.UnionFind()
        for specs in annotations:
            for edge in _inner_edges(edges, specs):
                self._sets.union(*edge)
        self._members: dict[Node, list[Node]] = defaultdict(list)
        for op in list(self._sets):
            self._members[self._sets[op]].append(op)

    def whole(self, ops: Iterable[Node]) -> set[Node]:
        """`ops`, and the rest of each pattern that one of them is in."""
        roots = {self._sets[op] for op in ops}
        return {op for root in roots for op in self._members.get(root, [root])}
