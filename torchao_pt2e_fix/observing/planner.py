"""What surrounds the grouping in one call of `prepare`: the options, the checks and the edits."""

from __future__ import annotations

from torch.fx import GraphModule, Node

from ..compat.backends import Backend, backend_by_marks
from ..graph.devices import device_of, move_scalars
from ..graph.index import GraphIndex
from ..graph.storages import StorageCache
from ..options import PATTERN_OPTIONS, Options
from ..problems import warn_of
from ..sharing.annotations import SpecBySite, check_classes, checked_specs
from ..sharing.clips import find_lost_clips
from ..sharing.groups import Grouping
from ..sharing.implicit import Rule
from ..sharing.patterns import OpIndex
from ..sharing.planning import make_plan
from ..sharing.resolution import Resolution
from . import checks, foreign
from .insertion import insert_observers
from .keep_float import put_observers_first, write_annotations
from .notices import find_notices
from .observers import ObserverBySite
from .write_edges import find_write_edges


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
        if not foreign.makes_own_observers():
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
        insert_observers(self.model, self.index, observers, self.device)
        put_observers_first(self.index)
