"""Read a prepared graph: its annotations, and the observer that each site ended up with."""

import functools
from collections.abc import Hashable, Iterable, Mapping

import torch
from torch.fx import GraphModule, Node

from ..graph.index import GraphIndex
from ..observing.copying import by_name
from ..observing.records import recorded_options
from ..observing.write_edges import find_write_edges
from ..sharing.annotations import (
    SpecBySite,
    distinct,
    read_specs,
    redirected,
    references,
    with_references_repaired,
)
from ..sharing.fusion import FusedKernels, fused_kernels
from ..sharing.groups import Grouping, group_sites
from ..sharing.implicit import Rule
from ..sharing.patterns import OpIndex
from ..sharing.resolution import resolve
from ..sites import EdgeOrNode, op_of, tensor_of

# It stands for `Options.fallback_spec`, which the model does not record.
UNKNOWN_SPEC = object()


def _annotations(model: GraphModule) -> SpecBySite:
    """Return the specs as written, naming this model's own nodes even if it is a copy."""
    local = functools.partial(by_name, {node.name: node for node in model.graph.nodes})
    written = {local(s): x for s, x in read_specs(model).items() if isinstance(tensor_of(s), Node)}
    moved = {id(spec): redirected(spec, local) for _, spec in distinct(written)}
    return {site: moved[id(spec)] for site, spec in written.items()}


def _resolvable(written: SpecBySite) -> SpecBySite:
    """Replace the specs that name no known site. Stock accepts one if it never uses it."""
    specs = with_references_repaired(written)
    broken = set()
    for _, spec in distinct(specs):
        if any(site not in specs for site in references(spec)):
            broken.add(id(spec))
    return {site: UNKNOWN_SPEC if id(spec) in broken else spec for site, spec in specs.items()}


class PreparedGraph:
    """A prepared model's groups, as its observers show them, with the annotations as the reasons.

    If `model` is a snapshot, `originals` has the user's observer for the id of each of its own.
    """

    def __init__(
        self, model: GraphModule, originals: Mapping[int, torch.nn.Module] | None = None
    ) -> None:
        self.model = model
        self._originals = originals or {}
        self.index = GraphIndex(model)
        self.names = OpIndex(model)
        self.edges = self.index.edges()
        self.options = recorded_options(model)
        self.annotations = _annotations(model)
        self.resolution = resolve(_resolvable(self.annotations), UNKNOWN_SPEC)
        self.index.writes = find_write_edges(self.index, self.options.writes, self.resolution.specs)
        self.observers: dict[EdgeOrNode, torch.nn.Module] = {}
        self._read_annotated_sites()
        self.observed = set(self.observers)
        self._place_unobserved_sites()
        self._name_unannotated_observers()
        position = {node: at for at, node in enumerate(self.index.nodes)}
        ordinal = self.resolution.ordering
        sites = sorted(self.observers, key=lambda x: (position[op_of(x)], ordinal.get(x, 0)))
        labels = {site: id(self.observers[site]) for site in sites}
        self.grouping = Grouping.of_labels(self.resolution, self.rule(), labels)

    @functools.cached_property
    def kernels(self) -> FusedKernels:
        """The fused kernels, which `keep_float` takes whole."""
        return fused_kernels(self.index, self.resolution.specs)

    def original(self, observer: torch.nn.Module) -> torch.nn.Module:
        return self._originals.get(id(observer), observer)

    def rule(self, also_isolate: Iterable[str] = ()) -> Rule:
        isolated = self.names.ops([*self.options.isolate, *also_isolate])
        return Rule(isolated, self.options.exact, self.edges.__contains__)

    def _read_annotated_sites(self) -> None:
        """Find the observer that each annotated site has in the graph."""
        observer_at = self.index.observer_at
        for site, spec in self.resolution.specs.items():
            carrier = None
            if isinstance(site, tuple):
                carrier = self.edges.get(site)
            elif site in self.index.observable:
                carrier = next((user for user in site.users if user in observer_at), None)
            if spec is not None and carrier in observer_at:
                self.observers[site] = observer_at[carrier]

    def _place_unobserved_sites(self) -> None:
        """Find the group of each site with no observer node, such as a tuple or a buffer."""
        specs = self.resolution.specs
        if all(site in self.observers or spec is None for site, spec in specs.items()):
            return
        trees = {site: self.resolution.ends.get(site, site) for site in specs}
        labels: Mapping[EdgeOrNode, Hashable]
        for labels in (trees, group_sites(self.resolution, self.rule()).group_of):
            known = {labels[site]: o for site, o in reversed(self.observers.items())}
            for site in specs:
                if labels[site] in known:
                    self.observers.setdefault(site, known[labels[site]])

    def _name_unannotated_observers(self) -> None:
        """Give a site to each observer that no annotation explains."""
        named = {(tensor_of(site), id(o)) for site, o in self.observers.items()}
        for node, observer in self.index.observer_at.items():
            tensor = self.index.tensor(node)
            if (tensor, id(observer)) not in named:
                named.add((tensor, id(observer)))
                site: EdgeOrNode = (tensor, node) if tensor in self.observers else tensor
                self.observers[site] = observer
                self.observed.add(site)
