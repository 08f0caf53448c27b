"""The parts of `prepare` around the grouping: it applies the options, checks, and inserts."""

from dataclasses import replace

from torch.fx import GraphModule, Node

from ..compat.backends import Backend, backend_by_marks
from ..graph.devices import device_of, move_scalars
from ..graph.index import GraphIndex
from ..graph.storages import StorageCache
from ..options import BASE_LAYOUTS, PATTERN_OPTIONS, Options
from ..problems import warn_of
from ..sharing import floating
from ..sharing.annotations import SpecBySite, check_classes, checked_specs, read_specs
from ..sharing.clips import cuts_a_link, find_lost_clips, present_sides
from ..sharing.fusion import fused_kernels
from ..sharing.groups import Grouping
from ..sharing.implicit import Rule
from ..sharing.older import older_kernels, older_sides
from ..sharing.patterns import OpIndex
from ..sharing.resolution import Resolution, resolve
from ..sites import op_of
from . import checks
from .insertion import Inserter
from .keep_float import put_observers_first, write_annotations
from .notices import find_notices, find_unannotated_references
from .observers import ObserverBySite, makes_own_observers
from .write_edges import find_write_edges


def _ops_in_float(
    index: GraphIndex, resolution: Resolution, matching: set[Node], layout: str | None
) -> set[Node]:
    """Extend the ops that `keep_float` matches to their fused kernels and their weights."""
    if layout is None:
        matching = fused_kernels(index, resolution.specs).whole(matching)
    elif layout == "0.5":
        matching = older_kernels(index.float_edges(), resolution.specs).whole(matching)
    return floating.with_their_weights(matching, index.edges())


class Planner:
    """Serves one call of `prepare`. Its methods run in order, and only the last edits the graph."""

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
        # The values of `Options.layout` and `Options.writes` known to give other observers.
        self.unlike: set[str | None] = set()

    def checked_specs(self) -> SpecBySite:
        """Read the specs, and raise if they or the options' patterns are broken."""
        specs, names = checked_specs(self.model), OpIndex(self.model)
        if not makes_own_observers():
            check_classes(specs)
        for option in PATTERN_OPTIONS:
            names.require(option, getattr(self.options, option))
        return specs

    def _without_float_ops(self, resolution: Resolution) -> Resolution:
        """Remove the specs of the ops that `keep_float` matches."""
        index, options = self.index, self.options
        if not (matching := OpIndex(self.model).ops(options.keep_float)):
            return resolution
        ops = {x: _ops_in_float(index, resolution, matching, x) for x in BASE_LAYOUTS}
        annotated = {op_of(site) for site, spec in resolution.specs.items() if spec}
        self.kept_float = ops[options.base_layout]
        self.unlike |= {x for x in ops if (ops[x] ^ self.kept_float) & annotated}
        return resolve(floating.without_ops(resolution, self.kept_float), options.fallback_spec)

    def apply_options(self, resolution: Resolution) -> tuple[Resolution, Rule]:
        """Return the specs that are left once some ops are in float, and the rule for links."""
        index, options = self.index, self.options
        resolution = self._without_float_ops(resolution)
        rule = Rule(OpIndex(self.model).ops(options.isolate), options.exact)
        if options.layout:
            sides = older_sides(index, resolution, rule, self.backend, options.layout)
        else:
            sides = present_sides(index, resolution, rule, self.backend)
        rule = replace(rule, sides=sides)
        if sides and cuts_a_link(resolution, rule):
            self.unlike.add("0.4")
        index.writes = find_write_edges(index, options.writes, resolution.specs)
        if index.storages and options.writes == "in-place":
            stocks = find_write_edges(index, "buffers", resolution.specs)
            if set(stocks.blocked) != set(index.writes.blocked):
                self.unlike.add("buffers")
        checks.check_keywords(index.nodes, self.kept_float)
        return resolution, rule

    def check(self, grouping: Grouping, observers: ObserverBySite) -> None:
        """Raise or warn of all that is doubtful, while the graph is still unchanged."""
        self.device = device_of(self.model)
        warn_of(checks.find_doubtful_specs(grouping, observers, self.index))
        warn_of(find_notices(grouping, observers, self.index))
        warn_of(find_unannotated_references(read_specs(self.model)))
        warn_of(find_lost_clips(grouping.resolution, self.backend))

    def insert(self, grouping: Grouping, observers: ObserverBySite) -> None:
        """Write the changed annotations back, and put the observers into the graph."""
        if self.kept_float:
            write_annotations(self.index.nodes, grouping.resolution.written, self.kept_float)
        if self.device:
            move_scalars(self.model, self.device)
        Inserter(self.index, observers, self.device).run()
        put_observers_first(self.index)
