"""What would be quantized, and how, if the model were prepared again with a remedy."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import torch
from torch.fx import Node

from ...compat.names import FixedQParamsQuantizationSpec, QuantizationSpec, pt2e
from ...mixing import WIDENED, with_their_tensors
from ...observing.observers import PER_CHANNEL, create_observer
from ...observing.rounding import Rounder
from ...observing.statistics import Range, calibrated_range, is_waiting_for_calibration
from ...sharing import floating
from ...sharing.annotations import Spec, fields_key, sources
from ...sharing.groups import group_sites
from ...sharing.resolution import resolve
from ...sites import EdgeOrNode, op_of, tensor_of
from ..grid import Grid
from ..prepared_graph import UNKNOWN_SPEC
from ..simulating.simulation import Plan, Simulation

# Backends widen int8 to a symmetric int16, as Arm does, and uint8 to an affine uint16, as Qualcomm
# does. That matters on new inputs, since the symmetric range has room to spare on one side.
_SIGNED = pt2e.MinMaxObserver.with_args(
    dtype=torch.int16, qscheme=torch.per_tensor_symmetric, quant_min=1 - 2**15, quant_max=2**15 - 1
)
_UNSIGNED = pt2e.MinMaxObserver.with_args(dtype=torch.int32, quant_min=0, quant_max=2**16 - 1)


def _parts(
    simulation: Simulation, without: set[Node], isolate: Collection[str] = ()
) -> Iterator[tuple[list[EdgeOrNode], Spec]]:
    """Yield what is left of the groups once these ops are out of them, each part with its spec."""
    prepared = simulation.prepared
    resolution = simulation.prepared.resolution
    if without:
        resolution = resolve(floating.without_ops(resolution, without), UNKNOWN_SPEC)
    grouping = group_sites(resolution, prepared.rule(isolate))
    parts = defaultdict(list)
    for site, rounder in simulation.everything.items():
        is_gone = site in prepared.resolution.specs and site not in resolution.specs
        if not is_gone and op_of(site) not in without:
            parts[rounder, grouping.group_of.get(site)].append(site)
    for (_, group), sites in parts.items():
        yield sites, None if group is None else grouping.spec(group)


def _refitted(simulation: Simulation, sites: list[EdgeOrNode], spec: Spec) -> Rounder:
    """Return the rounder for a part of a group. A part with a smaller range gets that range."""
    old = simulation.everything[sites[0]]
    group = simulation.sites[old.group]
    if len(sites) == len(group) or is_waiting_for_calibration(old.observer):
        return old
    grid = Grid(old.observer)
    span = simulation.range_of(old.group, sites)
    is_narrower = grid.width(span) < grid.width(simulation.range_of(old.group, group))
    if isinstance(spec, FixedQParamsQuantizationSpec):
        observer = create_observer(spec, {}, is_qat=False)
    elif (
        isinstance(spec, QuantizationSpec)
        and (grid.fixed or (grid.calibrated and is_narrower))
        and spec.qscheme not in (*PER_CHANNEL, None)
        and span is not None
    ):
        fields = ("dtype", "qscheme", "quant_min", "quant_max")
        observer = pt2e.MinMaxObserver(**{name: getattr(spec, name) for name in fields})
        observer(torch.tensor(span))
    else:
        return old
    assert observer is not None
    return Rounder(observer, old.tensor, old.group)


def _plan_without(simulation: Simulation, ops: set[Node], isolate: Collection[str] = ()) -> Plan:
    plan: Plan = {}
    for sites, spec in _parts(simulation, ops, isolate):
        plan |= dict.fromkeys(sites, _refitted(simulation, sites, spec))
    return plan


def plan_with(
    simulation: Simulation, isolate: Collection[str] = (), keep_float: Collection[str] = ()
) -> Plan:
    """Return the plan with these options on top of the model's own."""
    prepared = simulation.prepared
    ops = prepared.kernels.whole(prepared.names.ops(keep_float))
    kept = floating.with_their_weights(ops, prepared.edges)
    return _plan_without(simulation, kept, isolate)


class Widening:
    """Plans for a `MixedQuantizer` whose wide side has 16-bit activations and the same weights."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.prepared = simulation.prepared
        self.already = [node.name for node in self.prepared.index.nodes if WIDENED in node.meta]
        grouping = self.prepared.grouping
        constants = simulation.replica.constants
        key_of = {group: fields_key(grouping.spec(group)) for group in simulation.sites}
        varying = {g for site, g in grouping.group_of.items() if tensor_of(site) not in constants}
        # A constant that has an activation's spec, such as a scalar, counts as an activation.
        keys = set(map(key_of.get, varying))
        self.activations = {group for group, key in key_of.items() if key in keys}
        self._wide: dict[tuple[int, Range | None], Rounder] = {}

    def plan(self, names: Collection[str]) -> Plan:
        prepared = self.prepared
        everything = self.simulation.everything
        kernels = prepared.kernels.whole(prepared.names.ops(names))
        wide = with_their_tensors(kernels, prepared.edges)
        plan = _plan_without(self.simulation, wide)
        if not wide:
            return plan
        for sites, spec in _parts(self.simulation, without=set(prepared.index.nodes) - wide):
            old = everything[sites[0]]
            if old.group in self.activations:
                plan |= dict.fromkeys(sites, self._widened(old, sites))
            elif not sources(spec):  # A bias gets a finer scale with its input, and adds no noise.
                plan |= dict.fromkeys(sites, old)
        return plan

    def _widened(self, old: Rounder, sites: list[EdgeOrNode]) -> Rounder:
        grid = Grid(old.observer)
        simulation = self.simulation
        own = simulation.range_of(old.group, sites)
        whole = simulation.range_of(old.group, simulation.sites[old.group])
        span = grid.fixed or calibrated_range(old.observer)
        if not span or grid.bits >= 16:
            return old
        span = own if own and grid.width(own) < grid.width(whole) else span
        if (old.group, span) not in self._wide:
            observer = _UNSIGNED() if grid.unsigned and not grid.symmetric else _SIGNED()
            observer(torch.tensor(span))
            self._wide[old.group, span] = Rounder(observer, old.tensor, old.group)
        return self._wide[old.group, span]

    def share(self, plan: Plan) -> float:
        """The part of the activations that are in 16 bits at one of their sites or more."""
        constants = self.simulation.replica.constants
        sites = [(tensor_of(x), plan[x]) for x in plan if tensor_of(x) not in constants]
        wide = {tensor for tensor, rounder in sites if Grid(rounder.observer).bits > 15}
        return len(wide) / max(len(dict(sites)), 1)
