"""Find the ops that a backend fuses into one kernel, from the way in which they are annotated.

    x -int8-> conv ----> relu -int8->        no spec between the two, so they are one kernel
    x ------> linear ----> linear ---->      only weights have specs, so each is whole as it is

A backend takes such a kernel whole or not at all. With only the relu in float, the conv would have
int8 inputs and a float result, which no kernel computes. So a remedy always covers whole kernels.
"""

from collections import defaultdict
from collections.abc import Iterable

import networkx as nx
from torch.fx import Node

from ..graph.constants import independent_of_inputs
from ..graph.index import GraphIndex
from ..sites import Edge, EdgeOrNode, op_of, tensor_of
from .annotations import SpecBySite


def _inner_edges(edges: list[Edge], specs: SpecBySite, borders: list[EdgeOrNode]) -> Iterable[Edge]:
    """Yield the edges that lie inside fused kernels. `edges` must be in graph order.

    A kernel starts at an op with one of the `borders` on an input, and no spec on its output. It
    goes on along the edges with no spec, up to an op with a border. A forward pass finds the edges
    that follow a start, and a backward pass keeps those that also lead to an end.
    """
    after_a_start = {site[1] for site in borders if isinstance(site, tuple)}
    unobserved = []
    for tensor, user in edges:
        if tensor in after_a_start and not specs.get(tensor) and not specs.get((tensor, user)):
            unobserved.append((tensor, user))
            after_a_start.add(user)
    before_an_end = set(map(op_of, borders))
    for tensor, user in reversed(unobserved):
        if user in before_an_end and user.op != "output":
            before_an_end.add(tensor)
            yield tensor, user


class FusedKernels:
    """The kernels of one graph. With several annotations of it, those that overlap are one."""

    def __init__(
        self, edges: Iterable[Edge], annotations: list[tuple[SpecBySite, list[EdgeOrNode]]]
    ) -> None:
        edges = sorted(edges, key=lambda edge: edge[1])
        self._sets = nx.utils.UnionFind()
        for specs, borders in annotations:
            for edge in _inner_edges(edges, specs, borders):
                self._sets.union(*edge)
        self._members: dict[Node, list[Node]] = defaultdict(list)
        for op in list(self._sets):
            self._members[self._sets[op]].append(op)

    def whole(self, ops: Iterable[Node]) -> set[Node]:
        """`ops`, and the rest of each kernel that one of them is in."""
        roots = {self._sets[op] for op in ops}
        return {op for root in roots for op in self._members.get(root, [root])}


def fused_kernels(index: GraphIndex, *annotations: SpecBySite) -> FusedKernels:
    """Find the fused kernels of a graph, under one or more annotations of it.

    Only a static spec on an activation is the border of a kernel. A layer with no more than a
    quantized weight, or a dynamic input, gives a float result by itself.
    """
    constants = independent_of_inputs(index)

    def borders(specs: SpecBySite) -> list[EdgeOrNode]:
        static = {x: s for x, s in specs.items() if s and not getattr(s, "is_dynamic", False)}
        results = [spec for x, spec in static.items() if isinstance(x, Node) and x not in constants]
        # A layer's input may be a constant, such as a learned query. It then has a result's spec.
        of_results = set(map(id, results))
        return [x for x in static if tensor_of(x) not in constants or id(static[x]) in of_results]

    return FusedKernels(index.float_edges(), [(specs, borders(specs)) for specs in annotations])
