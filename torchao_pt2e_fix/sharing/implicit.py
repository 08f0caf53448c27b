"""The rule for implicit links.

Two sites on one tensor link if their specs agree, and one of them asks: it is an input edge whose
op allows implicit sharing. The links on one tensor can be quadratic in number, so they are held as
two lists of sites, and never pair by pair.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from torch.fx import Node

from ..compat.names import Q_ANNOTATION_KEY
from ..sites import Edge, EdgeOrNode, op_of, tensor_of
from .annotations import SpecBySite, constructor_key, distinct, fields_key


@dataclass
class ImplicitLinks:
    """Links among sites on one tensor: each of `askers` with each of `offered`.

    An asker is an input edge that allows implicit sharing. Any site in the graph is offered.
    """

    askers: list[EdgeOrNode]
    offered: list[EdgeOrNode]

    def __bool__(self) -> bool:
        return bool(self.askers and self.offered)


def allows_sharing(site: EdgeOrNode) -> bool:
    return op_of(site).meta[Q_ANNOTATION_KEY].allow_implicit_sharing


def _is_in_graph(edge: Edge) -> bool:
    return edge[1] in edge[0].users


@dataclass(frozen=True)
class Rule:
    """Which sites may link implicitly.

    Attributes:
        isolated: The ops whose input edges take no part.
        exact: Constructors must be equal too, and neither side may opt out.
        is_wired: False for an edge that a rewrite has left behind in an annotation. As in stock,
            such an edge may ask, but is not offered to others.
        sides: Two sites link only if they are on the same side, or on none. See `clips.py`.
    """

    isolated: Container[Node] = ()
    exact: bool = False
    is_wired: Callable[[Edge], bool] = _is_in_graph
    sides: Mapping[EdgeOrNode, Hashable] = field(default_factory=dict)

    def takes_part(self, site: EdgeOrNode) -> bool:
        if isinstance(site, tuple) and site[1] in self.isolated:
            return False
        return not self.exact or allows_sharing(site)

    def agreeing(self, specs: SpecBySite) -> list[list[EdgeOrNode]]:
        """The sets of two or more sites that are on one tensor and whose specs agree."""
        numbers: dict[Hashable, int] = {}  # A number is quicker to hash than a key.
        number_of = {}
        for _, spec in distinct(specs):
            key = (fields_key(spec), constructor_key(spec) if self.exact else None)
            number_of[id(spec)] = numbers.setdefault(key, len(numbers))
        sets = defaultdict(list)
        for site, spec in specs.items():
            if spec is not None and self.takes_part(site):
                sets[tensor_of(site), number_of[id(spec)], self.sides.get(site)].append(site)
        return [sites for sites in sets.values() if len(sites) > 1]

    def links(self, first: Iterable[EdgeOrNode], second: Iterable[EdgeOrNode]) -> ImplicitLinks:
        """Return the implicit links from `first` to `second`. All their specs agree."""
        return ImplicitLinks(
            [site for site in first if isinstance(site, tuple) and allows_sharing(site)],
            [site for site in second if not isinstance(site, tuple) or self.is_wired(site)],
        )
