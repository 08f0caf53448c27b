"""Choose the ops whose isolation gives narrow tensors their precision back.

Sites tied by explicit links form a unit, which no cut can split. For the site that loses most,
a minimum cut of implicit links parts it from the units that are too wide for it. Of equal cuts
the one nearest to the wide units is taken, because it frees the most. That one cut also serves
each site that needs about the same range, so the rounds depend on the spread of the ranges and not
on the number of sites.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import networkx as nx

from ...observing.statistics import Range
from ...sites import Site
from ..grid import hull
from ..links import Links
from ..records import Group, Loss


class Cut(str):
    """A node's name for `Options.isolate`, with what isolating that node is expected to give."""

    gain: float  # in bits, for the tensor that gains most
    frees: tuple[str, ...]  # the tensors that gain, most first


class Suggestion(list[Cut]):
    """The entries for `Options.isolate`. `note` says what they cannot mend."""

    note: str = ""
    sqnr: float | None = None  # of the output with these cuts, in dB, if noise was measured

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
        implicit_links: list[tuple[list[Site], list[Site]]],
        ranges: dict[str, Range | None],
        isolated: dict[str, Cut],
    ) -> None:
        self.group, self.grid, self.implicit_links = group, group.grid, implicit_links
        self.ranges, self.isolated = ranges, isolated
        units = nx.utils.UnionFind(group.sites)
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

    def _link_graph(self) -> nx.Graph:
        """Each unit is joined to its sites, and those to a hub for each set of implicit links."""
        graph = nx.Graph()
        graph.add_nodes_from(self.spans)
        for hub, implicit in enumerate(self.implicit_links):
            askers, others = (
                [s for s in sites if s.consumer not in self.isolated] for sites in implicit
            )
            if not askers or not others:
                continue
            for site in dict.fromkeys(askers + others):
                graph.add_edge(self.unit[site], ("site", site))
                # An edge without a capacity cannot be cut, and only input edges can be isolated.
                capacity = {"capacity": 1} if site.consumer else {}
                graph.add_edge(("site", site), hub, **capacity)
        return graph

    def _update(self) -> None:
        """Find the groups that the cuts so far leave, and the bits that each site then loses."""
        self.graph = self._link_graph()
        self.part: dict[object, int] = {}  # the connected part of each unit, site and hub
        self.units: list[list[Site]] = []  # of each part, widest first
        shared: dict[Site, Range | None] = {}
        for number, part in enumerate(nx.connected_components(self.graph)):
            units = sorted(
                filter(self.spans.__contains__, part),
                key=lambda u: (-self.grid.width(self.spans[u]), u.name),
            )
            self.part |= dict.fromkeys(part, number)
            self.units.append(units)
            shared |= dict.fromkeys(units, hull(self.spans[unit] for unit in units))
        self.bits: dict[Site, float] = {}
        for site in self.group.sites:
            own = self.ranges.get(site.tensor)
            self.bits[site] = max(self.grid.lost(own, shared[unit]) for unit in self._path(site))

    def _width(self, unit: Site) -> float:
        return self.grid.width(self.spans[unit])

    def _limit(self, lossy_site: Site, threshold: float) -> float:
        """The widest unit that `lossy_site` may share with."""
        own = self.ranges.get(lossy_site.tensor)
        forced = hull(self.spans[unit] for unit in self._path(lossy_site))
        base = own if self.grid.lost(own, forced) <= threshold else forced
        return self.grid.width(base) * 2 ** (threshold + self.grid.headroom)

    def _sides(self, lossy_sites: list[Site], threshold: float) -> tuple[set[Site], list[Site]]:
        """The narrow and the wide units of one round. The sites that it serves leave the list."""
        limits: dict[int, float] = {}  # by part: that of its worst site
        narrow, later = set[Site](), []
        for lossy_site in lossy_sites:
            limit = self._limit(lossy_site, threshold)
            for unit in self._path(lossy_site):
                if self._width(self.units[self.part[unit]][0]) <= limit:
                    continue
                worst = limits.setdefault(self.part[unit], limit)
                needs_about_the_same = worst <= limit < 2 * worst and self._width(unit) <= worst
                if limit == worst or needs_about_the_same:
                    narrow.add(unit)
                if limit != worst:
                    later.append(lossy_site)
        lossy_sites[:] = dict.fromkeys(later)
        wide = [
            u for part, limit in limits.items() for u in self.units[part] if self._width(u) > limit
        ]
        return narrow, [unit for unit in wide if unit not in narrow]

    def _boundary(self, narrow: set[Site], wide: list[Site]) -> dict[str, list[object]]:
        """The ops to isolate, each with the nodes on the narrow side of its cuts."""
        flow: nx.Graph = self.graph.copy()
        flow.add_edges_from([("narrow", unit) for unit in narrow] + [(u, "wide") for u in wide])
        _, (near, _) = nx.minimum_cut(flow, "narrow", "wide")
        ops = defaultdict(list)
        for inner, outer in nx.edge_boundary(flow, near):
            _, site = inner if isinstance(inner, tuple) else outer
            ops[site.consumer].append(self.unit[site] if isinstance(inner, tuple) else inner)
        return dict(sorted(ops.items()))

    def _gains(self, before: dict[Site, float]) -> dict[int, tuple[float, tuple[str, ...]]]:
        """By part: the most bits that a tensor gained, and the tensors that gained."""
        by_part = defaultdict(list)
        for site, bits in before.items():
            for unit in self._path(site):
                by_part[self.part[unit]].append((self.bits[site] - bits, site.tensor))
        gains = {}
        for part, changes in by_part.items():
            best = min(changes)[0]
            gainers = [tensor for change, tensor in sorted(changes) if change <= best / 4]
            gains[part] = -best, tuple(dict.fromkeys(gainers))
        return gains

    def cut(self, threshold: float) -> Iterator[Cut]:
        lossy_sites = sorted(self.group.sites, key=lambda site: -self.bits[site])
        while lossy_sites := [site for site in lossy_sites if self.bits[site] > threshold]:
            narrow, wide = self._sides(lossy_sites, threshold)
            if not wide:
                continue
            boundary, before = self._boundary(narrow, wide), self.bits
            self.isolated.update({op: Cut(op) for op in boundary})
            self._update()
            gains = self._gains(before)
            for op, ends in boundary.items():
                cut, parts = self.isolated[op], [self.part[x] for x in ends if x in self.part]
                options = [gains[part] for part in parts] or gains.values()
                cut.gain, cut.frees = max(options, key=lambda gain: gain[0])
                yield cut


def suggest(losses: list[Loss], links: Links, threshold: float) -> Suggestion:
    ranges: dict[Group, dict[str, Range | None]] = defaultdict(dict)
    for loss in losses:
        ranges[loss.group][loss.tensor] = loss.range
    implicit_links = defaultdict(list)
    group_of = {site: group for group in links.groups for site in group.sites}
    for implicit in links.crowds:
        implicit_links[group_of[implicit[0][0]]].append(implicit)
    suggestion, isolated = Suggestion(), dict[str, Cut]()
    left: list[tuple[float, str]] = []
    bad = [loss for loss in losses if loss.bits > threshold]
    for group in dict.fromkeys(loss.group for loss in bad):
        if group.grid.calibrated:
            planner = _Planner(group, implicit_links[group], ranges[group], isolated)
            suggestion += planner.cut(threshold)
            left += [(bits, site.name) for site, bits in planner.bits.items() if bits > threshold]
    notes = [] if bad else [f"No tensor loses more than {threshold:g} bits. Nothing to isolate."]
    if left:
        bits, name = max(left)
        start = "Only explicit links are to blame"
        if suggestion:
            start = "What remains comes from explicit links"
        notes.append(
            f"{start}: {len(left)} site{'s' * (len(left) > 1)}, at worst {bits:.1f} bits at "
            f"{name}. The backend requires those links, so isolate never cuts them."
        )
    if fixed := [loss for loss in bad if loss.group.grid.fixed]:
        notes.append(
            f"{fixed[0].tensor} shares the fixed range of {fixed[0].set_by}. If the link is "
            "implicit, Options(exact=True) parts them."
        )
    suggestion.note = "\n".join(notes)
    return suggestion
