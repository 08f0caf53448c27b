"""Link the derived specs on one tensor whose sources are in the same groups.

Each such link can bring together the sources of other derived specs. This is congruence closure:
when two groups merge, the one that fewer specs derive from takes the other's label, and only those
specs are looked at again. So a source changes its label at most log n times.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from ..sites import EdgeOrNode
from .annotations import sources
from .forest import find_root, union
from .implicit import ImplicitLinks, Rule
from .resolution import Resolution


@dataclass(eq=False)
class _Derived:
    """One derived spec, with its sites in each set of agreeing sites."""

    sources: list[EdgeOrNode]
    sites: dict[int, list[EdgeOrNode]] = field(default_factory=lambda: defaultdict(list))


@dataclass(eq=False)
class _Label:
    """Stands for a group, whichever site is its root."""

    dependents: list[_Derived] = field(default_factory=list)


_Labels = tuple[_Label, ...]  # those of a derived spec's sources


class _Closure:
    """Links derived specs until no further link follows from those that were made."""

    def __init__(
        self, resolution: Resolution, rule: Rule, parents: dict[EdgeOrNode, EdgeOrNode]
    ) -> None:
        self.ordering = resolution.ordering
        self.rule = rule
        self.parents = parents
        self.labels: dict[EdgeOrNode, _Label] = defaultdict(_Label)  # by root
        self.links_by_sources: dict[_Labels, dict[int, ImplicitLinks]] = defaultdict(dict)
        self.worklist: dict[_Derived, None] = {}

    def run(self, specs: list[_Derived]) -> None:
        for spec in specs:
            for source in spec.sources:
                self._label(source).dependents.append(spec)
        # Each round links the queued specs. A union that changes a source's label queues the specs
        # that derive from it for the next round.
        while specs:
            for spec in specs:
                self._link_by_sources(spec)
            specs = list(self.worklist)
            self.worklist = {}

    def _label(self, site: EdgeOrNode) -> _Label:
        return self.labels[find_root(site, self.parents)]

    def _link_by_sources(self, spec: _Derived) -> None:
        """Put the spec's sites with those whose sources have the same labels, and link them."""
        by_tensor = self.links_by_sources[tuple(map(self._label, spec.sources))]
        for number, sites in spec.sites.items():
            implicit = by_tensor.setdefault(number, ImplicitLinks([], []))
            new = self.rule.links(sites, sites)
            implicit.askers += new.askers
            implicit.offered += new.offered
            if implicit:
                for site in implicit.askers + implicit.offered:
                    self._merge(implicit.askers[0], site)
                del implicit.askers[1:], implicit.offered[1:]  # One of each stands for the rest.

    def _merge(self, a: EdgeOrNode, b: EdgeOrNode) -> None:
        """Unite two groups, and queue the derived specs whose sources thereby get a new label."""
        fewer, more = sorted(map(self._label, (a, b)), key=lambda label: len(label.dependents))
        if union(a, b, self.parents, self.ordering):
            self.labels[find_root(a, self.parents)] = more
            more.dependents += fewer.dependents
            self.worklist.update(dict.fromkeys(fewer.dependents))


def link_derived(
    agreeing: list[list[EdgeOrNode]],
    resolution: Resolution,
    rule: Rule,
    parents: dict[EdgeOrNode, EdgeOrNode],
) -> None:
    """Make the unions in `parents`. Each list in `agreeing` differs at most in its sources."""
    specs: dict[int, _Derived] = {}
    for number, sites in enumerate(agreeing):
        for site in sites:
            spec = resolution.specs[site]
            if id(spec) not in specs:
                specs[id(spec)] = _Derived(list(sources(spec)))
            specs[id(spec)].sites[number].append(site)
    _Closure(resolution, rule, parents).run(list(specs.values()))
