"""The counterpart of `torchao.quantization.pt2e.prepare`, under stock's names.

    resolve        each shared spec becomes the spec that it leads to     sharing/resolution.py
    order          the nodes and edges get their numbers                  sharing/forest.py
    unite          each union points the later root at the earlier        sharing/groups.py
    insert         each group gets one observer                           observing/insertion.py

Stock looks specs up in the forest while it is still uniting, and that search need not end.
"""

from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node

from .compat.flow import mark_prepared
from .compat.names import is_observer
from .graph.collector import collector_paused
from .observing import notices
from .observing.observers import ObserverBySite, observers_for, observers_one_by_one
from .observing.planner import Planner
from .observing.records import record_backend, record_options
from .options import Options, check_options
from .problems import Problem
from .saving import layout_for
from .sharing import forest
from .sharing.annotations import SpecBySite, check_sites, read_specs
from .sharing.groups import Grouping, group_sites
from .sharing.implicit import Rule
from .sharing.resolution import resolve
from .sites import EdgeOrNode

__all__ = [
    "_get_edge_or_node_to_group_id",
    "_get_edge_or_node_to_qspec",
    "_get_obs_or_fq_map",
    "_is_activation_post_process_node",
    "_union",
    "prepare",
]

Callback = Callable[[GraphModule, ObserverBySite], None]


@collector_paused()
def prepare(
    model: GraphModule,
    node_name_to_scope: dict[str, tuple[str, type]],
    is_qat: bool,
    obs_or_fq_callback: Callback | None = None,
    *,
    options: Options | None = None,
    _planner: Planner | None = None,
) -> GraphModule:
    """Insert the observers that the annotations on `model` ask for.

    This is the inner step of `prepare_pt2e`, for callers that run the quantizer themselves. Every
    error and warning comes before the first change to the graph.

    Args:
        model: An annotated model. As in stock, its graph is changed in place and moves to the
            module that is returned.
        node_name_to_scope: Each node's module path and class, which convert looks up.
        is_qat: Whether a spec with a fixed scale gets a fake quantize, and not an observer.
        obs_or_fq_callback: Gets the model and the observer of each site, and may replace them.
        options: See `Options`.

    Returns:
        The prepared model.

    Raises:
        AnnotationError: If the annotations or the options cannot be applied.

    Example::

        prepared = prepare(quantizer.annotate(exported), {}, is_qat=False)
    """
    check_options(options)
    options = options or Options()
    planner = _planner or Planner(model, options, layout_for(options))

    resolution = resolve(
        planner.checked_specs(), planner.options.fallback_spec, planner.layout.adopts_dynamic
    )
    resolution, rule = planner.apply_options(resolution)
    grouping = group_sites(resolution, rule)  # by `_union`, with `resolution.ordering`
    grouping = planner.layout.regroup(planner.index, grouping)

    observers = observers_for(grouping, is_qat)
    if obs_or_fq_callback:
        obs_or_fq_callback(model, observers)
    planner.check(grouping, observers)
    planner.insert(grouping, observers)

    del resolution, rule, grouping, observers  # Memory peaks while the code is generated.
    prepared = GraphModule(model, model.graph)
    mark_prepared(prepared, node_name_to_scope, is_qat)
    record_options(prepared, planner.options, planner.layout.flags)
    record_backend(prepared, planner.backend)
    return prepared


def _get_edge_or_node_to_qspec(model: GraphModule) -> SpecBySite:
    """Return every annotated site with its spec, as the quantizer wrote it."""
    return read_specs(model)


def _get_edge_or_node_to_group_id(edge_or_node_to_qspec: SpecBySite) -> dict[EdgeOrNode, int]:
    """Give one number to the sites that must share an observer."""
    check_sites(edge_or_node_to_qspec)
    resolution = resolve(edge_or_node_to_qspec)
    if resolution.donors:
        Problem.at("ring", notices.MESSAGES["ring"], *resolution.donors).warn()
    return group_sites(resolution, Rule()).group_of


def _get_obs_or_fq_map(
    edge_or_node_to_group_id: dict[EdgeOrNode, int], edge_or_node_to_qspec: SpecBySite, is_qat: bool
) -> ObserverBySite:
    """Make one observer for each group, from the spec of its owner."""
    grouping = Grouping(resolve(edge_or_node_to_qspec), Rule(), edge_or_node_to_group_id)
    return observers_one_by_one(grouping, is_qat)


def _is_activation_post_process_node(
    node: object, named_modules: dict[str, torch.nn.Module]
) -> bool:
    """Whether `node` calls an observer or a fake quantize."""
    if not isinstance(node, Node) or node.op != "call_module":
        return False
    return is_observer(named_modules[str(node.target)])


_union = forest.union
