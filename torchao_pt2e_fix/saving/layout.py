"""`Options(layout=state)`: take from a state's record what today's rules would decide.

That is which ops are in float, which are wide, and which sites share an observer. The rules still
decide for the ops that the record does not know.
"""

from collections.abc import Hashable

from torch.fx import Node

from ..graph.index import GraphIndex
from ..sharing.annotations import SpecBySite, fields_key
from ..sharing.groups import Grouping
from ..sharing.layout import Layout
from ..sites import Edge, EdgeOrNode
from .matching import Paths, match_ops
from .record import IN_FLOAT, WIDE, Entry, Record, Role, sketch_of


class _Twins:
    """Finds the nodes of a graph that is being prepared among the saved entries."""

    def __init__(self, index: GraphIndex, record: Record) -> None:
        self.own, self.place_of = sketch_of(index)
        addresses = {entry.address for entry in self.own}
        # A loop body is prepared by a call of its own, which is not told which subgraph it has.
        self.saved = max(record.graphs, key=lambda graph: _overlap(graph, addresses))
        twins = match_ops(Paths(self.own), Paths(self.saved))
        views = {x.address: at for at, x in enumerate(self.saved) if x.passes_on and x.address}
        for at, entry in enumerate(self.own):
            if entry.passes_on and entry.address in views:
                twins[at] = views[entry.address]
        self.twin_of = {node: twins[at] for node, at in self.place_of.items() if at in twins}
        self._twinned = set(twins.values())

    def marked(self, mark: str) -> set[Node]:
        return {node for node, at in self.twin_of.items() if mark in self.saved[at].marks}

    def observers_on(self, edge: Edge) -> list[int]:
        """Return the saved observers between a tensor and an op that reads it, in that order."""
        tensor, user = edge
        if user not in self.twin_of or tensor not in self.place_of:
            return []
        saved_operands = self.saved[self.twin_of[user]].operands
        for name, operand in self.own[self.place_of[user]].operands.items():
            if operand == self.place_of[tensor] and name in saved_operands:
                return self._observers_before(saved_operands[name])
        return []

    def _observers_before(self, at: int) -> list[int]:
        found = []
        while (entry := self.saved[at]).passes_on and at not in self._twinned:
            if entry.role is Role.OBSERVER:
                found.append(at)
            at = entry.operand
        return found[::-1]

    def group_of(self, site: EdgeOrNode) -> int | None:
        """Return the saved group of a site, if the record shows one."""
        if isinstance(site, tuple):
            observers = self.observers_on(site)
            return self.saved[observers[-1]].group if observers else None
        # An output's observer comes before those of its edges.
        first = [x for user in site.users for x in self.observers_on((site, user))[:1]]
        return self.saved[min(first)].group if first else None


def _overlap(graph: list[Entry], addresses: set[str]) -> int:
    saved = {entry.address for entry in graph}
    return len(saved & addresses) - len(saved ^ addresses)


class RecordedLayout(Layout):
    """The layout that a state records."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.flags = record.flags

    def ops_in_float(self, index: GraphIndex, matching: set[Node], specs: SpecBySite) -> set[Node]:
        twins = _Twins(index, self.record)
        marked = twins.marked(IN_FLOAT)
        by_rules = super().ops_in_float(index, matching | marked, specs)
        return marked | (by_rules - twins.twin_of.keys())

    def wide_ops(self, index: GraphIndex, matching: set[Node], *both: SpecBySite) -> set[Node]:
        twins = _Twins(index, self.record)
        marked = twins.marked(WIDE)
        by_rules = super().wide_ops(index, matching | marked, *both)
        return marked | (by_rules - twins.twin_of.keys())

    def regroup(self, index: GraphIndex, grouping: Grouping) -> Grouping:
        twins = _Twins(index, self.record)
        saved: dict[EdgeOrNode, Hashable] = {}
        for site, spec in grouping.resolution.specs.items():
            if spec is not None and (group := twins.group_of(site)) is not None:
                saved[site] = group, fields_key(spec)  # One observer cannot serve unlike specs.
        # A site that the record does not show stays with the first of its group that it does.
        label_of_group: dict[int, Hashable] = {}
        for site, label in saved.items():
            label_of_group.setdefault(grouping.group_of[site], label)
        labels = {}
        for site, group in grouping.group_of.items():
            labels[site] = saved.get(site) or label_of_group.get(group, group)
        return Grouping.of_labels(grouping.resolution, grouping.rule, labels)
