"""Run the replica with some of its sites quantized, and measure the noise at the output."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from ...calibrating.batches import Arguments
from ...compat.tensors import tree_leaves, tree_map_only
from ...observing.statistics import Range
from ...sites import EdgeOrNode, tensor_of
from ..grid import hull
from .probing import Probe
from .replica import Gate, Mode, Replica, in_float
from .rounding import Rounder

_MOST_BYTES = 2**27  # of float results to keep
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


def _is_same(a: object, b: object) -> bool:
    return (
        torch.equal(a, b) if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) else a == b
    )


def is_roundable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


class Simulation:
    def __init__(self, replica: Replica, probes: dict[int, dict[str, Probe]]) -> None:
        self.replica, self.survey, self.probes = replica, replica.survey, probes
        self.signal = 0.0  # the float outputs' squared sum, known after a measurement
        self.compared = False  # whether one of them was finite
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
        self._float_runs: dict[int, tuple[list[object], list[torch.Tensor]]] = {}  # by batch

    def __deepcopy__(self, memo: dict[int, object]) -> Simulation:
        return self  # Each pass starts afresh, so copies of a report can share it.

    def only(self, groups: Iterable[int]) -> Plan:
        return {site: self.everything[site] for group in groups for site in self.sites[group]}

    def rounded(self, gate: Gate, rounder: Rounder, value: torch.Tensor) -> torch.Tensor:
        if not gate.is_constant or self.everything.get(gate.sites[0]) is not rounder:
            return rounder(value)
        if (rounder, gate.tensor) not in self._weights:
            self._weights[rounder, gate.tensor] = rounder(value)
        return self._weights[rounder, gate.tensor]

    def forget_weights(self) -> None:
        """Free the rounded weights and the float outputs, which passes share."""
        self._weights.clear()
        self._float_runs.clear()

    def _mode(self, plan: Plan) -> Mode:
        def quantize(gate: Gate, value: Any) -> object:
            if is_roundable(value):
                for rounder in dict.fromkeys(filter(None, map(plan.get, gate.sites))):
                    value = self.rounded(gate, rounder, value)
            return value

        return quantize

    def _expected(self, batch: Arguments) -> list[torch.Tensor]:
        """The float outputs. A search asks for them again and again, so small ones are kept."""
        replica, inputs = self.replica, tree_leaves(batch)
        old_inputs, outputs = self._float_runs.get(replica.number, ([], []))
        if outputs and all(map(_is_same, inputs, old_inputs)):  # A loader may shuffle.
            replica.tick()
            return outputs
        outputs = scored(replica.run(batch, in_float))
        size = sum(x.nbytes for x in (*inputs, *outputs) if isinstance(x, torch.Tensor))
        if not replica.state and size * replica.batches.count <= _MOST_BYTES:
            self._float_runs[replica.number] = (
                tree_map_only(torch.Tensor, torch.clone, inputs),
                outputs,
            )
        return outputs

    def noise(
        self, plans: Sequence[Plan], title: str = "Measuring noise", bodies: bool = False
    ) -> list[float]:
        """The output's squared error under each plan, summed over the batches."""
        totals, signal, replica = [0.0] * len(plans), 0.0, self.replica
        for batch in replica.each_batch(title, passes=len(plans) + 1):
            expected = self._expected(batch)
            self.compared = self.compared or any(x.isfinite().any() for x in expected)
            signal += _noise(expected, list(map(torch.zeros_like, expected)))
            for at, plan in enumerate(plans):
                totals[at] += _noise(
                    expected, scored(replica.run(batch, self._mode(plan), bodies=bodies))
                )
            if replica.state:
                replica.run(
                    batch, in_float
                )  # The next batch starts from the float model's buffers.
        self.signal = signal
        return totals

    def sqnr(self, plan: Plan) -> float:
        """The output's dB under the plan, with the loop bodies quantized as well."""
        (noise,) = self.noise([plan], "Measuring the output", bodies=True)
        return decibels(self.signal, noise)

    def range_of(self, group: int, sites: Iterable[EdgeOrNode]) -> Range | None:
        probes = self.probes[group]
        return hull(probes[x.name].range for x in map(tensor_of, sites) if x.name in probes)
