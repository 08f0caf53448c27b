"""The counterpart of `torchao.quantization.pt2e.prepare`, under stock's names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from . import _compat
from .collector import collector_paused
from .errors import AnnotationError, warn
from .observing import checks, foreign, notices
from .observing.graph_index import GraphIndex
from .observing.insertion import insert_observers
from .observing.keep_float import write_annotations
from .observing.observers import ObserverBySite
from .observing.records import record_options
from .options import PATTERN_OPTIONS, Options, check_options
from .sharing import floating, forest
from .sharing.annotations import (
    SpecBySite,
    check_classes,
    check_sites,
    checked_specs,
    read_specs,
)
from .sharing.groups import Grouping, group_sites
from .sharing.implicit import Rule
from .sharing.patterns import OpIndex
from .sharing.resolution import resolve
from .sharing.sites import EdgeOrNode, Site

__all__ = [
    "_get_edge_or_node_to_group_id",
    "_get_edge_or_node_to_qspec",
    "_get_obs_or_fq_map",
    "_is_activation_post_process_node",
    "_union",
    "prepare",
]

Callback = Callable[[GraphModule, ObserverBySite], None]
# In a loop body's metadata, from the call for the whole model until the body's own call.
PATTERNS_CHECKED = "torchao_pt2e_fix_patterns_checked"


def _group(index: GraphIndex, options: Options) -> tuple[Grouping, set[Node]]:
    """The groups, and the ops that `keep_float` takes out of them."""
    model = index.model
    written, names = checked_specs(model), OpIndex(model)
    if not foreign.makes_own_observers():
        check_classes(written)
    if not model.meta.pop(PATTERNS_CHECKED, False):
        for option in PATTERN_OPTIONS:
            names.require(option, getattr(options, option))
    resolution = resolve(written, options.fallback_spec)
    if kept_float := names.ops(options.keep_float):
        kept_float = floating.with_their_weights(kept_float, index.edges())
        resolution = resolve(floating.without_ops(resolution, kept_float), options.fallback_spec)
    return group_sites(resolution, Rule(names.ops(options.isolate), options.exact)), kept_float


def _add_observers(
    model: GraphModule, is_qat: bool, callback: Callback | None, options: Options
) -> None:
    index = GraphIndex(model)
    grouping, kept_float = _group(index, options)
    index.find_writes(options.writes, grouping.resolution.specs)
    checks.check_keywords(index.nodes, kept_float)
    observers = foreign.observers_for(grouping, is_qat)
    if callback:
        callback(model, observers)
    device, doubts = checks.device_of(model), checks.find_doubts(grouping, observers, index)
    if fatal := next((doubt for doubt in doubts if doubt.is_fatal), None):
        raise AnnotationError(str(fatal))
    if doubts:
        warn("doubtful-spec", "The model can run with this spec, but it is not sound.", doubts)
    for kind, sites in notices.find_notices(grouping, observers, index).items():
        warn(kind, notices.MESSAGES[kind], list(map(Site.of, sites)))

    if kept_float:
        write_annotations(index.nodes, grouping.resolution.written, kept_float)
    insert_observers(model, index, observers, device)


@collector_paused()
def prepare(
    model: GraphModule,
    node_name_to_scope: dict[str, tuple[str, type]],
    is_qat: bool,
    obs_or_fq_callback: Callback | None = None,
    *,
    options: Options | None = None,
) -> GraphModule:
    """Insert the observers that the annotations on `model` ask for.

    As in stock, the graph is changed in place and moves to the returned module. Every error
    and warning comes before the first change.
    """
    check_options(options)
    options = options or Options()
    # The tables of sites are freed before the code is generated, where memory peaks.
    _add_observers(model, is_qat, obs_or_fq_callback, options)
    prepared = GraphModule(model, model.graph)
    _compat.mark_prepared(prepared, node_name_to_scope, is_qat)
    record_options(prepared, options)
    if (options.isolate or options.keep_float) and not is_qat:
        for name in _compat.loop_bodies(prepared):
            getattr(prepared, name).meta[PATTERNS_CHECKED] = True
    return prepared


def _get_edge_or_node_to_qspec(model: GraphModule) -> SpecBySite:
    """Every annotated site with its spec as written."""
    return read_specs(model)


def _get_edge_or_node_to_group_id(edge_or_node_to_qspec: SpecBySite) -> dict[EdgeOrNode, int]:
    """Give one number to the sites that must share an observer."""
    check_sites(edge_or_node_to_qspec)
    resolution = resolve(edge_or_node_to_qspec)
    if resolution.donors:
        warn("ring", notices.MESSAGES["ring"], list(map(Site.of, resolution.donors)))
    return group_sites(resolution, Rule()).group_of


def _get_obs_or_fq_map(
    edge_or_node_to_group_id: dict[EdgeOrNode, int], edge_or_node_to_qspec: SpecBySite, is_qat: bool
) -> ObserverBySite:
    """Make one observer for each group, from the spec of its owner."""
    grouping = Grouping(resolve(edge_or_node_to_qspec), Rule(), edge_or_node_to_group_id)
    return foreign.observers_one_by_one(grouping, is_qat)


def _is_activation_post_process_node(node: Any, named_modules: dict[str, torch.nn.Module]) -> bool:
    """Whether `node` calls an observer or a fake quantize."""
    is_call = isinstance(node, Node) and node.op == "call_module"
    return is_call and _compat.is_observer(named_modules[str(node.target)])


_union = forest.union
