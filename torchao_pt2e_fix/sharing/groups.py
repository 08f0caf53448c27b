"""The groups: the connected components of the explicit and the implicit links.

In `x.clone() == x`, let the clone share with its own input and let eq ask for the same spec on
both of its inputs:

>>> import torch
>>> from torchao.quantization.pt2e import MinMaxObserver, quantizer
>>> from torchao_pt2e_fix.sharing.resolution import resolve
>>> x, clone, eq, _ = torch.fx.symbolic_trace(lambda x: x.clone() == x).graph.nodes
>>> for op in (clone, eq):
...     op.meta["quantization_annotation"] = quantizer.QuantizationAnnotation()
>>> int8 = quantizer.QuantizationSpec(torch.int8, MinMaxObserver)
>>> specs = {(x, clone): int8, clone: quantizer.SharedQuantizationSpec((x, clone))}
>>> specs |= {(clone, eq): int8, (x, eq): int8}
>>> grouping = group_sites(resolve(specs), Rule())
>>> grouping.group_of
{(x, clone): 0, clone: 0, (clone, eq): 0, (x, eq): 0}
>>> grouping.owners
{0: (x, clone)}
>>> for link in grouping.links():
...     print(*link)
clone (x, clone) explicit
(x, clone) (x, eq) implicit
clone (clone, eq) implicit

Groups are numbered in the order of their first sites, whatever the order of the unions. The cost
is O(n log n) in the number of sites and sources, and nothing recurses.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..sites import EdgeOrNode
from .annotations import Spec
from .derived import link_derived
from .forest import find_root, union
from .implicit import ImplicitLinks, Rule
from .resolution import Resolution


class NodeLink(NamedTuple):
    a: EdgeOrNode
    b: EdgeOrNode
    kind: Literal["explicit", "implicit", "adopted"]


@dataclass(frozen=True)
class Grouping:
    """Each site's group, each group's owner, and on demand the links that are the reasons."""

    resolution: Resolution
    rule: Rule
    group_of: dict[EdgeOrNode, int]

    @classmethod
    def of_labels(
        cls, resolution: Resolution, rule: Rule, label_of: Mapping[EdgeOrNode, Hashable]
    ) -> Grouping:
        """A group for each label: a root of the forest, or an observer in a prepared model."""
        numbers: dict[Hashable, int] = {}
        group_of = {site: numbers.setdefault(x, len(numbers)) for site, x in label_of.items()}
        return cls(resolution, rule, group_of)

    @functools.cached_property
    def owners(self) -> dict[int, EdgeOrNode]:
        """Each group's first site with a spec of its own, or else its first site."""
        owners: dict[int, EdgeOrNode] = {}
        for site in sorted(self.group_of, key=self.resolution.shared.__contains__):
            owners.setdefault(self.group_of[site], site)
        return owners

    def spec(self, group: int) -> Spec:
        """The spec that makes the group's observer."""
        return self.resolution.specs.get(self.owners[group])

    def implicit_links(self) -> Iterator[ImplicitLinks]:
        """All the implicit links inside the groups."""
        for sites in self.rule.agreeing(self.resolution.specs):
            by_group = defaultdict(list)
            for site in filter(self.group_of.__contains__, sites):
                by_group[self.group_of[site]].append(site)
            for members in by_group.values():
                if len(members) > 1 and (implicit := self.rule.links(members, members)):
                    yield implicit

    def adoptions(self) -> Iterator[tuple[EdgeOrNode, EdgeOrNode]]:
        """Each site that got its spec through a ring, with the site that gave it."""
        for site, end in self.resolution.ends.items():
            if (donor := self.resolution.donors.get(end)) is not None:
                yield site, donor

    def links(self) -> Iterator[NodeLink]:
        """Each explicit link, and enough implicit ones to connect the sites that those join."""
        seen = set()
        adoptions = set(map(frozenset, self.adoptions()))
        for site, target in self.resolution.shared.items():
            group = self.group_of.get(site)
            if site != target and group is not None and group == self.group_of.get(target):
                seen.add(frozenset((site, target)))
                yield NodeLink(site, target, "explicit")
        for implicit in self.implicit_links():
            asking = set(implicit.askers)
            pairs = [(implicit.offered[0], site) for site in implicit.askers]
            pairs += [(site, implicit.askers[0]) for site in implicit.offered if site not in asking]
            for a, b in pairs:
                if a != b and (pair := frozenset((a, b))) not in seen:
                    seen.add(pair)
                    yield NodeLink(a, b, "adopted" if pair in adoptions else "implicit")

    def split_by_sources(self) -> Iterator[EdgeOrNode]:
        """The sites with derived specs that would link, as in stock, but for their sources."""
        for sites in self.rule.agreeing(self.resolution.derived):
            if self.rule.links(sites, sites):
                first = self.group_of.get(sites[0])
                yield from (site for site in sites if self.group_of.get(site) != first)


def group_sites(resolution: Resolution, rule: Rule) -> Grouping:
    """Unite the linked sites, and return their groups."""
    specs = resolution.specs
    ordering = resolution.ordering
    parents = {site: site for site in specs}

    def join(implicit: ImplicitLinks) -> None:
        if implicit:
            first, *others = dict.fromkeys(implicit.askers + implicit.offered)
            for site in others:
                union(first, site, parents, ordering)

    for site, target in resolution.shared.items():
        # The explicit links come first. Only those around a fused clip are left out.
        if rule.sides.get(site) == rule.sides.get(target):
            union(site, target, parents, ordering)
    undecided = []  # Whether two derived specs agree depends on the groups of their sources.
    for sites in rule.agreeing(specs):
        if resolution.derived.keys().isdisjoint(sites):
            join(rule.links(sites, sites))
            continue
        # A link with a plain spec at either end holds whatever the sources are, so make those now.
        plain = [site for site in sites if site not in resolution.derived]
        derived = [site for site in sites if site in resolution.derived]
        join(rule.links(plain, sites))
        join(rule.links(derived, plain))
        undecided.append(derived)
    link_derived(undecided, resolution, rule, parents)
    return Grouping.of_labels(resolution, rule, {site: find_root(site, parents) for site in specs})
