"""Run the replica with some of its sites quantized, and measure the noise at the output."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from ...hosting.compat.names import FixedQParamsQuantizationSpec, MinMaxObserver, QuantizationSpec
from ...observing.observers import PER_CHANNEL, create_observer
from ...observing.statistics import Range
from ...sharing import floating
from ...sharing.groups import group_sites
from ...sharing.resolution import resolve
from ...sites import EdgeOrNode, op_of, tensor_of
from ..grid import Grid, hull
from .probing import Probe
from .replica import Gate, Mode, Replica, in_float
from .rounding import Rounder
from .survey import UNKNOWN_SPEC

Plan: TypeAlias = dict[EdgeOrNode, Rounder]  # the sites that are quantized, and how


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal and noise < math.inf else -math.inf


def scored(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The outputs that count: those in floating point, or all if there are none."""
    return [x for x in outputs if x.is_floating_point()] or outputs


def _noise(expected: list[torch.Tensor], given: list[torch.Tensor]) -> float:
    """The squared error, wherever the float result is finite."""
    total = 0.0
    for x, y in zip(expected, given, strict=True):
        if x.shape != y.shape:  # Its size depends on the data.
            return math.inf
        total += float((x.double() - y.double())[x.isfinite()].square().sum())
    return math.inf if math.isnan(total) else total


def is_roundable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


class Simulation:
    def __init__(self, replica: Replica, probes: dict[int, dict[str, Probe]]) -> None:
        self.replica, self.survey, self.probes = replica, replica.survey, probes
        self.signal = 0.0  # the float outputs' squared sum, known after a measurement
        self.sites: dict[int, list[EdgeOrNode]] = defaultdict(list)
        for site, group in self.survey.grouping.group_of.items():
            self.sites[group].append(site)
        self.everything: Plan = {}
        for group, sites in self.sites.items():
            tensors = [x for x in map(tensor_of, sites) if x.name in probes[group]]
            if tensors:
                rounder = Rounder(self.survey.observers[sites[0]], tensors[0], group)
                self.everything |= dict.fromkeys(sites, rounder)
        self._weights: dict[tuple[Rounder, Node], torch.Tensor] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Simulation:
        return self  # Each pass starts afresh, so copies of a report can share it.

    def only(self, groups: Iterable[int]) -> Plan:
        return {site: self.everything[site] for group in groups for site in self.sites[group]}

    def rounded(self, gate: Gate, rounder: Rounder, value: torch.Tensor) -> torch.Tensor:
        if not gate.is_constant or self.everything[gate.sites[0]] is not rounder:
            return rounder(value)
        if (rounder, gate.tensor) not in self._weights:
            self._weights[rounder, gate.tensor] = rounder(value)
        return self._weights[rounder, gate.tensor]

    def forget_weights(self) -> None:
        """Free the rounded weights, which passes share."""
        self._weights.clear()

    def _mode(self, plan: Plan) -> Mode:
        def quantize(gate: Gate, value: Any) -> Any:
            if is_roundable(value):
                for rounder in dict.fromkeys(filter(None, map(plan.get, gate.sites))):
                    value = self.rounded(gate, rounder, value)
            return value

        return quantize

    def noise(self, plans: Sequence[Plan], title: str = "Measuring noise") -> list[float]:
        """The output's squared error under each plan, summed over the batches."""
        totals, signal, replica = [0.0] * len(plans), 0.0, self.replica
        for batch in replica.each_batch(title, passes=len(plans) + 1):
            expected = scored(replica.run(batch, in_float))
            signal += _noise(expected, list(map(torch.zeros_like, expected)))
            for at, plan in enumerate(plans):
                totals[at] += _noise(expected, scored(replica.run(batch, self._mode(plan))))
            if replica.state:
                replica.run(
                    batch, in_float
                )  # The next batch starts from the float model's buffers.
        self.signal = signal
        return totals

    def sqnr(self, plan: Plan) -> float:
        (noise,) = self.noise([plan], "Checking the advice")
        return decibels(self.signal, noise)

    def range_of(self, group: int, sites: Iterable[EdgeOrNode]) -> Range | None:
        probes = self.probes[group]
        return hull(probes[x.name].range for x in map(tensor_of, sites) if x.name in probes)

    def plan_with(self, isolate: Collection[str] = (), keep_float: Collection[str] = ()) -> Plan:
        """What would be quantized with these options on top of the model's own.

        Where they split a group, a narrower part gets the range that it has on the inputs.
        """
        survey, resolution = self.survey, self.survey.resolution
        kept = floating.with_their_weights(survey.names.ops(keep_float), survey.edges)
        if kept:
            resolution = resolve(floating.without_ops(resolution, kept), UNKNOWN_SPEC)
        grouping = group_sites(resolution, survey.rule(isolate))
        parts = defaultdict(list)
        for site, rounder in self.everything.items():
            is_gone = site in survey.resolution.specs and site not in resolution.specs
            if not is_gone and op_of(site) not in kept:
                parts[rounder, grouping.group_of.get(site)].append(site)
        plan: Plan = {}
        for (rounder, group), sites in parts.items():
            if group is not None and len(sites) < len(self.sites[rounder.group]):
                rounder = self._refitted(rounder, sites, grouping.spec(group))
            plan |= dict.fromkeys(sites, rounder)
        return plan

    def _refitted(self, old: Rounder, sites: list[EdgeOrNode], spec: Any) -> Rounder:
        grid, span = Grid(old.observer), self.range_of(old.group, sites)
        whole = self.range_of(old.group, self.sites[old.group])
        if isinstance(spec, FixedQParamsQuantizationSpec):
            observer: Any = create_observer(spec, {}, is_qat=False)
        elif (
            isinstance(spec, QuantizationSpec)
            and (grid.fixed or (grid.calibrated and grid.width(span) < grid.width(whole)))
            and spec.qscheme not in (*PER_CHANNEL, None)
            and span is not None
        ):
            fields = ("dtype", "qscheme", "quant_min", "quant_max")
            observer = MinMaxObserver(**{name: getattr(spec, name) for name in fields})
            observer(torch.tensor(span))
        else:
            return old
        tensor = next(
            x for x in map(tensor_of, self.sites[old.group]) if x.name in self.probes[old.group]
        )
        return Rounder(observer, tensor, old.group)
