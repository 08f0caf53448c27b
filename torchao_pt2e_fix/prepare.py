"""The counterpart of `torchao.quantization.pt2e.prepare`, under stock's names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from .compat.flow import mark_prepared
from .compat.names import is_observer
from .graph.collector import collector_paused
from .graph.devices import device_of, move_scalars
from .graph.index import GraphIndex
from .graph.storages import StorageCache
from .observing import checks, foreign, notices
from .observing.insertion import insert_observers
from .observing.keep_float import put_observers_first, write_annotations
from .observing.observers import ObserverBySite
from .observing.records import record_new_layout, record_options
from .options import PATTERN_OPTIONS, EarlierOptions, Options, check_options
from .problems import Problem, warn_of
from .sharing import floating, forest
from .sharing.annotations import SpecBySite, check_classes, check_sites, checked_specs, read_specs
from .sharing.arm_relu import sites_to_keep_apart
from .sharing.fusion import FusedPatterns
from .sharing.groups import Grouping, group_sites
from .sharing.implicit import Rule
from .sharing.patterns import OpIndex
from .sharing.resolution import resolve
from .sites import EdgeOrNode
from .writes.edges import find_write_edges

__all__ = [
    "_get_edge_or_node_to_group_id",
    "_get_edge_or_node_to_qspec",
    "_get_obs_or_fq_map",
    "_is_activation_post_process_node",
    "_union",
    "prepare",
]

Callback = Callable[[GraphModule, ObserverBySite], None]


class _Plan(NamedTuple):
    grouping: Grouping
    kept_float: set[Node]  # the ops that `keep_float` takes out of the groups
    matches_earlier_layout: bool  # whether `EarlierOptions` give the same


def _plan(index: GraphIndex, options: Options, is_cortex_m: bool) -> _Plan:
    written, names = checked_specs(index.model), OpIndex(index.model)
    if not foreign.makes_own_observers():
        check_classes(written)
    for option in PATTERN_OPTIONS:
        names.require(option, getattr(options, option))
    resolution = resolve(written, options.fallback_spec)
    uses_current_rules = not isinstance(options, EarlierOptions)
    matches_earlier_layout = True
    if kept_float := names.ops(options.keep_float):
        if uses_current_rules:
            whole = FusedPatterns(index.float_edges(), resolution.specs).whole(kept_float)
            matches_earlier_layout = whole == kept_float
            kept_float = whole
        kept_float = floating.with_their_weights(kept_float, index.edges())
        resolution = resolve(floating.without_ops(resolution, kept_float), options.fallback_spec)
    rule = Rule(names.ops(options.isolate), options.exact)
    grouping = group_sites(resolution, rule)
    if uses_current_rules and not is_cortex_m and (apart := sites_to_keep_apart(resolution, rule)):
        as_in_stock = grouping
        grouping = group_sites(resolution, replace(rule, apart=apart))
        matches_earlier_layout &= grouping.group_of == as_in_stock.group_of
    return _Plan(grouping, kept_float, matches_earlier_layout)


def _add_observers(
    index: GraphIndex, plan: _Plan, is_qat: bool, callback: Callback | None, writes: str
) -> None:
    model, grouping, kept_float = index.model, plan.grouping, plan.kept_float
    index.writes = find_write_edges(index, writes, grouping.resolution.specs)
    checks.check_keywords(index.nodes, kept_float)
    observers = foreign.observers_for(grouping, is_qat)
    if callback:
        callback(model, observers)
    device = device_of(model)
    warn_of(checks.find_doubtful_specs(grouping, observers, index))
    warn_of(notices.find_notices(grouping, observers, index))

    if kept_float:
        write_annotations(index.nodes, grouping.resolution.written, kept_float)
    if device:
        move_scalars(model, device)
    insert_observers(model, index, observers, device)
    put_observers_first(index)


@collector_paused()
def prepare(
    model: GraphModule,
    node_name_to_scope: dict[str, tuple[str, type]],
    is_qat: bool,
    obs_or_fq_callback: Callback | None = None,
    *,
    options: Options | None = None,
    _storages: StorageCache | None = None,
    _is_cortex_m: bool = False,
) -> GraphModule:
    """Insert the observers that the annotations on `model` ask for.

    As in stock, the graph is changed in place and moves to the returned module. Every error
    and warning comes before the first change.
    """
    check_options(options)
    options, index = options or Options(), GraphIndex(model, _storages)
    plan = _plan(index, options, _is_cortex_m)
    _add_observers(index, plan, is_qat, obs_or_fq_callback, options.writes)
    matches_earlier_layout = plan.matches_earlier_layout
    del index, plan  # Memory peaks while the code is generated, so free the tables of sites first.
    prepared = GraphModule(model, model.graph)
    mark_prepared(prepared, node_name_to_scope, is_qat)
    record_options(prepared, options)
    if not matches_earlier_layout:
        record_new_layout(prepared)
    return prepared


def _get_edge_or_node_to_qspec(model: GraphModule) -> SpecBySite:
    """Every annotated site with its spec as written."""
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
    return foreign.observers_one_by_one(grouping, is_qat)


def _is_activation_post_process_node(
    node: object, named_modules: dict[str, torch.nn.Module]
) -> bool:
    """Whether `node` calls an observer or a fake quantize."""
    if not isinstance(node, Node) or node.op != "call_module":
        return False
    return is_observer(named_modules[str(node.target)])


_union = forest.union
