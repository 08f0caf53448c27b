"""Choose the ops whose isolation gives narrow tensors their precision back.

Sites tied by explicit links form a unit, which no cut can split. For the site that loses most,
a minimum cut of implicit links parts it from the units that are too wide for it. Of equal cuts
the one nearest to the wide units is taken, because it frees the most. Then the next site.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import networkx as nx

from .links import Links
from .losses import Grid, hull
from .records import Group, Loss, Range, Site


class Cut(str):
    """A node's name for `Options.isolate`, with what isolating that node is expected to give."""

    gain: float  # in bits, for the tensor that gains most
    frees: tuple[str, ...]  # the tensors that gain, most first


class Suggestion(list[Cut]):
    """The entries for `Options.isolate`. `note` says what they cannot mend."""

    note: str = ""

    def __str__(self) -> str:
        lines = [
            f"isolate {cut!r}: gains {cut.gain:.1f} bits for {', '.join(cut.frees[:3])}"
            + (f" and {len(cut.frees) - 3} more" if len(cut.frees) > 3 else "")
            for cut in self
        ]
        return "\n".join(filter(None, [*lines, self.note]))


class _Planner:
    """One group, as it would be with the ops in `isolated` cut off."""

    def __init__(
        self,
        group: Group,
        crowds: list[tuple[list[Site], list[Site]]],
        ranges: dict[str, Range | None],
        isolated: dict[str, Cut],
    ) -> None:
        self.group, self.crowds, self.ranges, self.isolated = group, crowds, ranges, isolated
        self.grid, units = Grid(group), nx.utils.UnionFind(group.sites)
        for link in group.links:
            if link.kind in ("explicit", "callback"):
                units.union(link.a, link.b)
        self.unit = {site: units[site] for site in group.sites}
        self.spans: dict[Site, Range | None] = {}
        for site, unit in self.unit.items():
            self.spans[unit] = hull([self.spans.get(unit), ranges.get(site.tensor)])
        self._update()

    def _path(self, site: Site) -> list[Site]:
        """The units whose observers the value goes through: its producer's comes first."""
        return [self.unit[s] for s in (Site(site.tensor), site) if s in self.unit]

    def _update(self) -> None:
        self.graph = nx.Graph()
        self.graph.add_nodes_from(self.spans)
        for hub, crowd in enumerate(self.crowds):
            askers, others = (
                [s for s in sites if s.consumer not in self.isolated] for sites in crowd
            )
            for site in dict.fromkeys(askers + others) if askers and others else ():
                self.graph.add_edge(self.unit[site], ("site", site))
                # An edge without a capacity cannot be cut, and only input edges can be isolated.
                self.graph.add_edge(
                    ("site", site), hub, **({"capacity": 1} if site.consumer else {})
                )
        self.part: dict[Site, list[Site]] = {}
        shared: dict[Site, Range | None] = {}
        for part in nx.connected_components(self.graph):
            units = sorted(
                part & self.spans.keys(), key=lambda u: (-self.grid.width(self.spans[u]), u.name)
            )
            self.part |= dict.fromkeys(units, units)
            shared |= dict.fromkeys(units, hull(self.spans[unit] for unit in units))
        self.bits = {
            site: max(
                self.grid.lost(self.ranges.get(site.tensor), shared[u]) for u in self._path(site)
            )
            for site in self.group.sites
        }

    def _ops_to_cut(self, victim: Site, threshold: float) -> list[str]:
        path = self._path(victim)
        own, forced = self.ranges.get(victim.tensor), hull(self.spans[unit] for unit in path)
        limit = (
            self.grid.width(own if self.grid.lost(own, forced) <= threshold else forced)
            * 2**threshold
        )
        wide = []
        for unit in path:
            for other in self.part[unit]:
                if self.grid.width(self.spans[other]) <= limit:
                    break
                wide += [other] if other not in path else []
        if not wide:
            return []
        flow: Any = self.graph.copy()
        flow.add_edges_from([("narrow", unit) for unit in path] + [(unit, "wide") for unit in wide])
        _, (near, _) = nx.minimum_cut(flow, "narrow", "wide")
        ends = [end for edge in nx.edge_boundary(flow, near) for end in edge]
        return sorted({end[1].consumer for end in ends if isinstance(end, tuple)})

    def cut(self, threshold: float) -> Iterator[Cut]:
        for victim in sorted(self.group.sites, key=lambda site: -self.bits[site]):
            if self.bits[victim] <= threshold or not (ops := self._ops_to_cut(victim, threshold)):
                continue
            cuts, before = [Cut(op) for op in ops], self.bits
            self.isolated.update(zip(ops, cuts, strict=True))
            self._update()
            gains = sorted((self.bits[site] - before[site], site.tensor) for site in before)
            for cut in cuts:
                cut.gain = -gains[0][0]
                cut.frees = tuple(dict.fromkeys(t for gain, t in gains if gain <= gains[0][0] / 4))
                yield cut


def suggest(losses: list[Loss], links: Links, threshold: float) -> Suggestion:
    ranges: dict[Group, dict[str, Range | None]] = defaultdict(dict)
    for loss in losses:
        ranges[loss.group][loss.tensor] = loss.range
    crowds = defaultdict(list)
    group_of = {site: group for group in links.groups for site in group.sites}
    for crowd in links.crowds:
        crowds[group_of[crowd[0][0]]].append(crowd)
    suggestion, isolated = Suggestion(), dict[str, Cut]()
    left: list[tuple[float, str]] = []
    bad = [loss for loss in losses if loss.bits > threshold]
    for group in dict.fromkeys(loss.group for loss in bad):
        if Grid(group).calibrated:
            planner = _Planner(group, crowds[group], ranges[group], isolated)
            suggestion += planner.cut(threshold)
            left += [(bits, site.name) for site, bits in planner.bits.items() if bits > threshold]
    notes = [] if bad else [f"No tensor loses more than {threshold:g} bits. Nothing to isolate."]
    if left:
        bits, name = max(left)
        start = (
            "What remains comes from explicit links"
            if suggestion
            else "Only explicit links are to blame"
        )
        notes.append(
            f"{start}: {len(left)} site{'s' * (len(left) > 1)}, at worst {bits:.1f} bits at "
            f"{name}. The backend requires those links, so isolate never cuts them."
        )
    if fixed := [loss for loss in bad if Grid(loss.group).fixed]:
        notes.append(
            f"{fixed[0].tensor} shares the fixed range of {fixed[0].set_by}. If the link is "
            "implicit, Options(exact=True) parts them."
        )
    suggestion.note = "\n".join(notes)
    return suggestion
