"""What surrounds the grouping in one call of `prepare`: the options, the checks and the edits."""

from dataclasses import replace
from typing import NamedTuple

from torch.fx import GraphModule, Node

from ..compat.backends import Backend, backend_by_marks
from ..graph.devices import device_of, move_scalars
from ..graph.index import GraphIndex
from ..graph.storages import StorageCache
from ..options import PATTERN_OPTIONS, Options
from ..problems import warn_of
from ..sharing import floating
from ..sharing.annotations import SpecBySite, check_classes, checked_specs
from ..sharing.clips import find_lost_clips, sides_of_clips
from ..sharing.fusion import fused_kernels
from ..sharing.groups import Grouping
from ..sharing.implicit import Rule
from ..sharing.older import older_kernels, older_sides
from ..sharing.patterns import OpIndex
from ..sharing.resolution import Resolution, resolve
from . import checks
from .insertion import Inserter
from .keep_float import put_observers_first, write_annotations
from .notices import find_notices
from .observers import ObserverBySite, makes_own_observers
from .write_edges import find_write_edges


class SharingPlan(NamedTuple):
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
) -> SharingPlan:
    """Apply the user's options and the backend's needs to the resolved specs, before any union."""
    if kept_float := _ops_in_float(index, resolution, options):
        resolution = resolve(floating.without_ops(resolution, kept_float), options.fallback_spec)
    rule = Rule(OpIndex(index.model).ops(options.isolate), options.exact)
    if options.layout != "0.4":
        find_sides = older_sides if options.layout else sides_of_clips
        rule = replace(rule, sides=find_sides(index, resolution, rule, backend))
    return SharingPlan(resolution, rule, kept_float)


class Planner:
    """Its methods run in their order here. Only the last changes the graph."""

    def __init__(
        self,
        model: GraphModule,
        options: Options,
        backend: Backend | None = None,
        storages: StorageCache | None = None,
    ) -> None:
        self.model, self.index, self.options = model, GraphIndex(model, storages), options
        self.backend = backend or backend_by_marks(model)
        self.kept_float: set[Node] = set()

    def checked_specs(self) -> SpecBySite:
        specs, names = checked_specs(self.model), OpIndex(self.model)
        if not makes_own_observers():
            check_classes(specs)
        for option in PATTERN_OPTIONS:
            names.require(option, getattr(self.options, option))
        return specs

    def apply_options(self, resolution: Resolution) -> tuple[Resolution, Rule]:
        """The specs that are left once some ops are in float, and the rule for their links."""
        resolution, rule, self.kept_float = make_plan(
            self.index, resolution, self.options, self.backend
        )
        self.index.writes = find_write_edges(self.index, self.options.writes, resolution.specs)
        checks.check_keywords(self.index.nodes, self.kept_float)
        return resolution, rule

    def check(self, grouping: Grouping, observers: ObserverBySite) -> None:
        self.device = device_of(self.model)
        warn_of(checks.find_doubtful_specs(grouping, observers, self.index))
        warn_of(find_notices(grouping, observers, self.index))
        warn_of(find_lost_clips(grouping.resolution, self.backend))

    def insert(self, grouping: Grouping, observers: ObserverBySite) -> None:
        if self.kept_float:
            write_annotations(self.index.nodes, grouping.resolution.written, self.kept_float)
        if self.device:
            move_scalars(self.model, self.device)
        Inserter(self.index, observers, self.device).run()
        put_observers_first(self.index)
