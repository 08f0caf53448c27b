"""Apply the user's options and the backend's needs to the resolved specs, before any union."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from ..compat.backends import Backend
from ..graph.index import GraphIndex
from ..options import Options
from . import floating
from .clips import sides_of_clips
from .fusion import fused_kernels
from .implicit import Rule
from .older import older_kernels, older_sides
from .patterns import OpIndex
from .resolution import Resolution, resolve


class Plan(NamedTuple):
    resolution: Resolution  # without the ops in float
    rule: Rule  # for the links
    kept_float: set[Node]


def _ops_in_float(index: GraphIndex, resolution: Resolution, options: Options) -> set[Node]:
    ops = OpIndex(index.model).ops(options.keep_float)
    if ops and options.layout is None:
        ops = fused_kernels(index, resolution.specs).whole(ops)
    elif ops and options.layout == "0.5":
        ops = older_kernels(index.float_edges(), resolution.specs).whole(ops)
    return floating.with_their_weights(ops, index.edges()) if ops else ops


def make_plan(
    index: GraphIndex, resolution: Resolution, options: Options, backend: Backend
) -> Plan:
    if kept_float := _ops_in_float(index, resolution, options):
        resolution = resolve(floating.without_ops(resolution, kept_float), options.fallback_spec)
    rule = Rule(OpIndex(index.model).ops(options.isolate), options.exact)
    if options.layout != "0.4":
        find_sides = older_sides if options.layout else sides_of_clips
        rule = replace(rule, sides=find_sides(index, resolution, rule, backend))
    return Plan(resolution, rule, kept_float)
