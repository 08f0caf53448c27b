"""The parts of `prepare` around the grouping: it applies the options, checks, and inserts."""

from dataclasses import replace

from torch.fx import GraphModule, Node

from ..compat.backends import Backend, backend_by_marks
from ..graph.devices import device_of, move_scalars
from ..graph.index import GraphIndex
from ..graph.storages import StorageCache
from ..options import PATTERN_OPTIONS, Options
from ..problems import warn_of
from ..sharing import floating
from ..sharing.annotations import SpecBySite, check_classes, checked_specs, read_specs
from ..sharing.groups import Grouping
from ..sharing.implicit import Rule
from ..sharing.layout import Layout
from ..sharing.patterns import OpIndex
from ..sharing.resolution import Resolution, resolve
from . import checks
from .insertion import Inserter
from .keep_float import put_observers_first, write_annotations
from .lost_clips import find_lost_clips
from .notices import find_notices, find_unannotated_references
from .observers import ObserverBySite, makes_own_observers
from .write_edges import find_write_edges


class Planner:
    """Serves one call of `prepare`. Its methods run in order, and only the last edits the graph."""

    def __init__(
        self,
        model: GraphModule,
        options: Options,
        layout: Layout,
        backend: Backend | None = None,
        storages: StorageCache | None = None,
    ) -> None:
        self.model = model
        self.index = GraphIndex(model, storages)
        self.options = options
        self.layout = layout
        self.backend = backend or backend_by_marks(model)
        self.kept_float: set[Node] = set()

    def checked_specs(self) -> SpecBySite:
        """Read the specs, and raise if they or the options' patterns are broken."""
        specs = checked_specs(self.model)
        names = OpIndex(self.model)
        if not makes_own_observers():
            check_classes(specs)
        for option in PATTERN_OPTIONS:
            names.require(option, getattr(self.options, option))
        return specs

    def _without_float_ops(self, resolution: Resolution) -> Resolution:
        """Remove the specs of the ops that `keep_float` matches, with their kernels and weights."""
        matching = OpIndex(self.model).ops(self.options.keep_float)
        if not (in_float := self.layout.ops_in_float(self.index, matching, resolution.specs)):
            return resolution
        self.kept_float = floating.with_their_weights(in_float, self.index.edges())
        specs = floating.without_ops(resolution, self.kept_float)
        return resolve(specs, self.options.fallback_spec, self.layout.adopts_dynamic)

    def apply_options(self, resolution: Resolution) -> tuple[Resolution, Rule]:
        """Return the specs that are left once some ops are in float, and the rule for links."""
        index = self.index
        options = self.options
        resolution = self._without_float_ops(resolution)
        rule = Rule(OpIndex(self.model).ops(options.isolate), options.exact)
        rule = replace(rule, sides=self.layout.sides(index, resolution, rule, self.backend))
        index.writes = find_write_edges(index, options.writes, resolution.specs)
        checks.check_keywords(index.nodes, self.kept_float)
        return resolution, rule

    def check(self, grouping: Grouping, observers: ObserverBySite) -> None:
        """Raise or warn of all that is doubtful, while the graph is still unchanged."""
        self.device = device_of(self.model)
        warn_of(checks.find_doubtful_specs(grouping, observers, self.index))
        warn_of(find_notices(grouping, observers, self.index))
        warn_of(find_unannotated_references(read_specs(self.model)))
        warn_of(find_lost_clips(grouping.resolution, observers, self.backend))

    def insert(self, grouping: Grouping, observers: ObserverBySite) -> None:
        """Write the changed annotations back, and put the observers into the graph."""
        if self.kept_float:
            write_annotations(self.index.nodes, grouping.resolution.written, self.kept_float)
        if self.device:
            move_scalars(self.model, self.device)
        Inserter(self.index, observers, self.device).run()
        put_observers_first(self.index)
