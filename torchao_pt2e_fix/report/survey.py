"""Read a prepared graph: its annotations, and the observer that each site ended up with."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from .._compat import DerivedQuantizationSpec, EdgeOrNode, SharedQuantizationSpec, is_erased
from ..linking import link_keys, recorded_options
from ..reading import _get_edge_or_node_to_qspec
from ..sharing import _find_owners, _get_groups, _references, _resolve, _tensor_of
from ..wiring import Wiring

UNKNOWN_SPEC = object()  # stands for `Options.fallback_spec`, which the model does not record


def _annotations(model: GraphModule) -> dict[EdgeOrNode, Any]:
    """The specs as written. On a copy of a model they name the original's nodes."""
    by_name = {node.name: node for node in model.graph.nodes}

    def local(node: Node) -> Node:
        return node if is_erased(node) else by_name.get(node.name, node)

    specs: dict[Any, Any] = {}
    for site, spec in _get_edge_or_node_to_qspec(model).items():
        if isinstance(spec, SharedQuantizationSpec):
            spec = SharedQuantizationSpec(map_arg(spec.edge_or_node, local))
        elif isinstance(spec, DerivedQuantizationSpec):
            spec = dataclasses.replace(spec, derived_from=list(map_arg(spec.derived_from, local)))
        if isinstance(_tensor_of(site), Node):
            specs[map_arg(site, local)] = spec
    # Stock accepts a dangling reference in a spec that it never uses.
    return {
        site: spec if all(target in specs for target in _references(spec)) else UNKNOWN_SPEC
        for site, spec in specs.items()
    }


class Survey:
    def __init__(self, model: GraphModule) -> None:
        self.model = model
        self.wiring = Wiring(model, list(model.graph.nodes))
        self.edges = self.wiring.edges()
        self.resolution = _resolve(_annotations(model), UNKNOWN_SPEC)
        self.keys = link_keys(model, self.resolution.specs, recorded_options(model))
        self.owners = _find_owners(self.resolution.shared)
        self.observers: dict[EdgeOrNode, torch.nn.Module] = {}
        self._read_annotated_sites()
        self.observed = set(self.observers)
        self._place_unobserved_sites()
        self._name_unannotated_observers()

    def _read_annotated_sites(self) -> None:
        observer_at = self.wiring.observer_at
        for site, spec in self.resolution.specs.items():
            carrier = None
            if isinstance(site, tuple):
                carrier = self.edges.get(site)
            elif site in self.wiring.observable:
                carrier = next((user for user in site.users if user in observer_at), None)
            if spec is not None and carrier in observer_at:
                self.observers[site] = observer_at[carrier]

    def _place_unobserved_sites(self) -> None:
        """A tuple, or a buffer being written, has no observer node but can still join others."""
        specs = self.resolution.specs
        if all(site in self.observers or spec is None for site, spec in specs.items()):
            return
        trees = {site: self.owners.get(site, site) for site in specs}
        families: dict[EdgeOrNode, Any]
        for families in (trees, _get_groups(self.resolution, self.keys)):
            known = {families[site]: o for site, o in reversed(self.observers.items())}
            for site in specs:
                if families[site] in known:
                    self.observers.setdefault(site, known[families[site]])

    def _name_unannotated_observers(self) -> None:
        named = {(_tensor_of(site), id(o)) for site, o in self.observers.items()}
        for node, observer in self.wiring.observer_at.items():
            tensor = self.wiring.tensor(node)
            if (tensor, id(observer)) not in named:
                named.add((tensor, id(observer)))
                site: EdgeOrNode = (tensor, node) if tensor in self.observers else tensor
                self.observers[site] = observer
                self.observed.add(site)
