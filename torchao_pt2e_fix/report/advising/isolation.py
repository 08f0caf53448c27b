"""Choose the ops whose isolation gives narrow tensors their precision back.

Sites tied by explicit links form a unit, which no cut can split. We start with every op isolated,
and let each join its neighbours again, the narrowest first, unless a tensor would lose too much.
"""

import math
from collections import defaultdict
from collections.abc import Hashable

import networkx as nx

from ...observing.statistics import Range
from ...sites import Site
from ..grid import Grid, hull
from ..links import Links
from ..records import Chain, Loss


class Cut(str):
    """A node's name for `Options.isolate`, with what isolating that node is expected to give."""

    gain: float  # in bits, for the tensor that gains most
    frees: tuple[str, ...]  # the tensors that gain, most first


class Suggestion(list[Cut]):
    """The entries for `Options.isolate`. `note` says what they cannot fix."""

    note: str = ""
    sqnr: float | None = None  # of the output with these cuts, in dB, if noise was measured

    def __str__(self) -> str:
        lines = [
            f"isolate {cut!r}: gains {cut.gain:.1f} bits for {', '.join(cut.frees[:3])}"
            + (f" and {len(cut.frees) - 3} more" if len(cut.frees) > 3 else "")
            for cut in self
        ]
        return "\n".join(filter(None, [*lines, self.note]))


class _Parts:
    """The parts into which the groups fall if ops are isolated.

    Each set of implicit links meets in a hub. An op's edge joins its hub unless that op is
    isolated.
    """

    def __init__(self, losses: dict[Site, Loss], links: Links, threshold: float) -> None:
        self.losses = losses
        self.parts = nx.utils.UnionFind(losses)
        for group in {loss.group for loss in losses.values()}:
            for link in (x for x in group.links if x.kind in ("explicit", "callback")):
                self.parts.union(link.a, link.b)
        self.hubs: dict[str, dict[Site, int]] = defaultdict(dict)  # by op, for each of its edges
        for hub, (askers, offered) in enumerate(links.crowds):
            for site in filter(losses.__contains__, askers + offered):
                if site.consumer:
                    self.hubs[site.consumer][site] = hub
                else:
                    self.parts.union(site, hub)
        # With every op isolated, find each part's range, and how wide it may become before one of
        # its tensors loses more than `threshold` bits.
        self.spans: dict[Hashable, Range | None] = defaultdict(lambda: None)
        for site, loss in losses.items():
            self.spans[self.parts[site]] = hull([self.spans[self.parts[site]], loss.range])
        self.widest: dict[Hashable, float] = defaultdict(lambda: math.inf)  # that each may become
        for site, loss in losses.items():
            grid = loss.group.grid
            forced = hull(self.spans[x] for x in self.path(site))
            width = grid.width(loss.range if self.bits(site) <= threshold else forced) or math.inf
            for part in self.path(site):
                self.widest[part] = min(self.widest[part], width * 2 ** (threshold + grid.headroom))

    def path(self, site: Site) -> list[Hashable]:
        """The parts whose observers the value goes through: its producer's, and its own."""
        on_the_way = (x for x in (Site(site.tensor), site) if x in self.losses)
        return [
            self.parts[x] for x in on_the_way if self.losses[x].group is self.losses[site].group
        ]

    def bits(self, site: Site) -> float:
        loss = self.losses[site]
        return max(loss.group.grid.lost(loss.range, self.spans[x]) for x in self.path(site))

    def width(self, site: Site) -> float:
        return self.losses[site].group.grid.width(self.spans[self.parts[site]])

    def try_to_join(self, op: str) -> bool:
        """Link the op's edges to their hubs, unless a tensor would then lose too many bits."""
        joined: dict[tuple[Hashable, Grid], set[Hashable]] = defaultdict(set)
        for site, hub in self.hubs[op].items():
            own = self.parts[site]
            joined[own, self.losses[site].group.grid] |= {own, self.parts[hub]}
        for (_, grid), parts in joined.items():
            width = grid.width(hull(self.spans[x] for x in parts))
            if any(width > max(self.widest[x], grid.width(self.spans[x])) for x in parts):
                return False
        for parts in joined.values():
            roots = [self.parts[x] for x in parts]
            self.parts.union(*roots)
            self.spans[self.parts[roots[0]]] = hull([self.spans[x] for x in roots])
            self.widest[self.parts[roots[0]]] = min(self.widest[x] for x in roots)
        return True


def _cuts(parts: _Parts) -> list[Cut]:
    """Return the ops that must stay isolated, each with what that gains, best first."""
    order = sorted(parts.hubs, key=lambda op: max(map(parts.width, parts.hubs[op])))
    cuts = [Cut(op) for op in order if not parts.try_to_join(op)]
    gains = defaultdict(list)
    for site, loss in parts.losses.items():
        gains[parts.parts[site]].append((loss.bits - parts.bits(site), site.tensor))
    for cut in cuts:
        sides = {parts.parts[x] for pair in parts.hubs[cut].items() for x in pair}
        best_first = sorted((x for side in sides for x in gains[side]), key=lambda x: -x[0])
        cut.gain = max(gain for gain, _ in best_first)
        cut.frees = tuple(dict.fromkeys(name for gain, name in best_first if gain >= cut.gain / 4))
    return sorted(cuts, key=lambda cut: -cut.gain)


def suggest(losses: list[Loss], links: Links, threshold: float) -> Suggestion:
    """Return the cuts for the tensors that lose over `threshold` bits, with a note on the rest."""
    bad = [x for x in losses if x.bits > threshold]
    of_tensor = {(x.group, x.tensor): x for x in losses}
    groups = dict.fromkeys(loss.group for loss in bad if loss.group.grid.calibrated)
    sites = {
        x: of_tensor.get((g, x.tensor))
        or Loss(x.tensor, g, None, None, 0, None, False, False, Chain)
        for g in groups
        for x in g.sites
    }
    parts = _Parts(sites, links, threshold)
    suggestion = Suggestion(_cuts(parts))
    left = [(bits, site.name) for site in sites if (bits := parts.bits(site)) > threshold]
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
