"""The groups of a prepared model, and the links that are the reasons for them."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from typing import Any

import networkx as nx

from .._compat import EdgeOrNode
from ..sharing import _asks_to_link, _get_buckets, _get_sources, _op_of, _split_bucket
from .records import Chain, Group, Link, Site
from .survey import UNKNOWN_SPEC, Survey


class Links:
    """Every link, in space linear in the number of sites.

    The implicit links on one tensor could be quadratic in number. So each `crowd`, a pair of
    lists whose sites all link across, passes through two hubs, one for each direction.
    """

    def __init__(self, survey: Survey) -> None:
        resolution, observers = survey.resolution, survey.observers
        position = {node: at for at, node in enumerate(survey.wiring.nodes)}

        def place(site: EdgeOrNode) -> tuple[int, int]:
            return position[_op_of(site)], resolution.ordering.get(site, 0)

        self.site = {raw: Site.of(raw) for raw in sorted(observers, key=place)}
        self.explicit = [
            (self.site[raw], self.site[target])
            for raw, target in resolution.shared.items()
            if raw != target and raw in observers and observers[raw] is observers.get(target)
        ]
        self.crowds = list(self._find_crowds(survey))
        self._adoptions = {
            frozenset((self.site[raw], self.site[donor]))
            for raw, ring in survey.owners.items()
            if raw in observers and (donor := resolution.donors.get(ring)) in self.site
        }
        self._graph = nx.DiGraph()
        self._graph.add_nodes_from(self.site.values())
        for a, b in self.explicit:
            self._join(a, b, "explicit")
        for number, (askers, others) in enumerate(self.crowds):
            for hub, before, after in (
                (2 * number, askers, others),
                (2 * number + 1, others, askers),
            ):
                self._graph.add_edges_from((site, hub) for site in before)
                self._graph.add_edges_from((hub, site) for site in after)
        self.groups = self._find_groups(survey)

    def _join(self, a: Site, b: Site, kind: str) -> None:
        self._graph.add_edges_from([(a, b), (b, a)], kind=kind)

    def _find_crowds(self, survey: Survey) -> Iterator[tuple[list[Site], list[Site]]]:
        observers, sources = survey.observers, _get_sources(survey.resolution.specs)
        keys = {s: (key, id(observers[s])) for s, key in survey.keys.items() if s in observers}
        for bucket in _get_buckets(dict(keys)):
            # Stock links derived specs whatever their sources, and these do have one observer.
            for first, second in _split_bucket(bucket, sources, lambda _: None):
                askers = [self.site[raw] for raw in first if _asks_to_link(raw)]
                if askers and second:
                    yield askers, [self.site[raw] for raw in second]

    def _implicit(self, a: Site, b: Site) -> Link:
        return Link(a, b, "adopted" if frozenset((a, b)) in self._adoptions else "implicit")

    def _few_links(self) -> Iterator[Link]:
        """Each explicit link, and enough implicit ones to connect each crowd."""
        yield from (Link(a, b, "explicit") for a, b in self.explicit)
        seen = set(map(frozenset, self.explicit))
        for askers, others in self.crowds:
            asking = set(askers)
            pairs = [(others[0], site) for site in askers]
            pairs += [(site, askers[0]) for site in others if site not in asking]
            for a, b in pairs:
                if a != b and frozenset((a, b)) not in seen:
                    seen.add(frozenset((a, b)))
                    yield self._implicit(a, b)

    def _find_groups(self, survey: Survey) -> list[Group]:
        members: dict[int, list[EdgeOrNode]] = defaultdict(list)
        for raw in self.site:
            members[id(survey.observers[raw])].append(raw)
        links, connected = defaultdict(list), nx.utils.UnionFind()
        for link in self._few_links():
            links[link.a].append(link)
            connected.union(link.a, link.b)
        groups = []
        for index, raws in enumerate(members.values()):
            first = min(raws, key=survey.resolution.shared.__contains__)
            owner, sites = self.site[first], tuple(self.site[raw] for raw in raws)
            own = [link for site in sites for link in links[site]]
            for site in sites:
                if connected[site] != connected[owner]:
                    connected.union(site, owner)
                    own.append(Link(owner, site, "callback"))
                    self._join(owner, site, "callback")
            spec: Any = survey.resolution.specs.get(first)
            spec = None if spec is UNKNOWN_SPEC else spec
            groups.append(Group(index, sites, owner, spec, survey.observers[first], tuple(own)))
        return groups

    def chain(self, starts: Collection[Site], ends: Collection[Site]) -> Chain:
        """The shortest chain from any of `starts` to any of `ends`.

        networkx's own searches would count a hub as a step, or visit the whole group.
        """
        came_by: dict[Site, Link | None] = dict.fromkeys(starts)
        queue, wanted, opened = deque(came_by), set(ends), set()
        while queue and queue[0] not in wanted:
            site = queue.popleft()
            for step, data in self._graph[site].items():  # Explicit links come first.
                if isinstance(step, Site):
                    links = [Link(site, step, data["kind"])]
                elif step not in opened:
                    opened.add(step)
                    links = [self._implicit(site, other) for other in self._graph[step]]
                else:
                    continue
                for link in links:
                    if link.b not in came_by:
                        came_by[link.b] = link
                        queue.append(link.b)
        chain, last = Chain(), came_by[queue[0]] if queue else None
        while last:
            chain.append(last)
            last = came_by[last.a]
        chain.reverse()
        return chain
