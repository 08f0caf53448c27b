"""The groups of a prepared model as records, and chains of the links that are their reasons."""

from collections import defaultdict, deque
from collections.abc import Collection

import networkx as nx

from ..sites import Site
from .prepared_graph import UNKNOWN_SPEC, PreparedGraph
from .records import Chain, Group, Link


class Links:
    """Every link, by name, in space linear in the number of sites.

    Each set of implicit links passes through two hubs, one for each direction.
    """

    def __init__(self, prepared: PreparedGraph) -> None:
        grouping = prepared.grouping
        named = {site: Site.of(site) for site in grouping.group_of}
        links = [Link(named[a], named[b], kind) for a, b, kind in grouping.links()]
        # The two sides of each set of implicit links. Pickled reports have it under this name.
        self.crowds: list[tuple[list[Site], list[Site]]] = []
        for implicit in grouping.implicit_links():
            askers = [named[site] for site in implicit.askers]
            offered = [named[site] for site in implicit.offered]
            self.crowds.append((askers, offered))
        self._adoptions = {frozenset(map(named.get, pair)) for pair in grouping.adoptions()}
        self._graph = nx.DiGraph()
        self._graph.add_nodes_from(named.values())
        for link in links:
            if link.kind == "explicit":
                self._join(link)
        # Each asker links with each offered site. A hub between the two lists stands for all those
        # links, and one more hub for their reverse.
        for number, (askers, offered) in enumerate(self.crowds):
            for hub, before, after in (
                (2 * number, askers, offered),
                (2 * number + 1, offered, askers),
            ):
                self._graph.add_edges_from((site, hub) for site in before)
                self._graph.add_edges_from((hub, site) for site in after)
        members = defaultdict(list)
        starting = defaultdict(list)
        connected = nx.utils.UnionFind()
        for site, group in grouping.group_of.items():
            members[group].append(named[site])
        for link in links:
            starting[link.a].append(link)
            connected.union(link.a, link.b)
        self.groups: list[Group] = []
        for index, sites in members.items():
            owner = named[grouping.owners[index]]
            own = [link for site in sites for link in starting[site]]
            # A member that no link connects to the owner shares for a reason that we cannot see.
            for member in sites:
                if connected[member] != connected[owner]:
                    connected.union(member, owner)
                    own.append(self._join(Link(owner, member, "callback")))
            spec = None if grouping.spec(index) is UNKNOWN_SPEC else grouping.spec(index)
            observer = prepared.original(prepared.observers[grouping.owners[index]])
            self.groups.append(Group(index, tuple(sites), owner, spec, observer, tuple(own)))

    def _join(self, link: Link) -> Link:
        self._graph.add_edges_from([(link.a, link.b), (link.b, link.a)], kind=link.kind)
        return link

    def _implicit(self, a: Site, b: Site) -> Link:
        return Link(a, b, "adopted" if frozenset((a, b)) in self._adoptions else "implicit")

    def chain(self, starts: Collection[Site], ends: Collection[Site]) -> Chain:
        """The shortest chain from any of `starts` to any of `ends`.

        networkx's own searches would count a hub as a step, or visit the whole group.
        """
        # This is a breadth-first search that opens each hub only once.
        came_by: dict[Site, Link | None] = dict.fromkeys(starts)
        queue = deque(came_by)
        wanted = set(ends)
        opened = set()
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
        chain = Chain()
        last = came_by[queue[0]] if queue else None
        while last:
            chain.append(last)
            last = came_by[last.a]
        chain.reverse()
        return chain
