"""Run the replica with some of its sites quantized, and measure the noise at the output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import torch
from torch.fx import Node

from ...calibrating.batches import Arguments
from ...compat.observers import settle_scale
from ...observing.statistics import Range, is_finite
from ...sites import EdgeOrNode, tensor_of
from ..grid import hull
from .origins import Tail, Tracing
from .prefixes import Prefix, Starts
from .probing import Probes
from .replica import Gate, Mode, Replica, in_float
from .rounding import Rounder
from .scoring import Expected, Part, Score, Squares

_MOST_BYTES = 2**27  # of float results to keep
Plan: TypeAlias = dict[EdgeOrNode, Rounder]  # the sites that are quantized, and how
Witness: TypeAlias = Callable[[dict[str, Expected], dict[str, torch.Tensor]], None]


def is_roundable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


class Simulation:
    def __init__(self, replica: Replica, probes: Probes) -> None:
        self.replica, self.survey, self.probes = replica, replica.survey, probes
        self.tail = Tail(self.survey.index, replica.constants)
        self.output_nodes, self.starts = replica.output_nodes(), Starts(replica)
        self.erased: list[Part] = []  # Each counts as an output of its own.
        for observer in replica.observers():
            settle_scale(observer)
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
        self._float_runs: dict[int, dict[str, Expected]] = {}  # by batch

    def __deepcopy__(self, memo: dict[int, object]) -> Simulation:
        return self  # Each pass starts afresh, so copies of a report can share it.

    @property
    def has_several_parts(self) -> bool:
        return len(self.output_nodes) + len(self.erased) > 1

    def only(self, groups: Iterable[int]) -> Plan:
        return {site: self.everything[site] for group in groups for site in self.sites[group]}

    def rounded(self, gate: Gate, rounder: Rounder, value: torch.Tensor) -> torch.Tensor:
        is_steady = gate.is_constant and gate.call not in self.replica.floors
        if not is_steady or self.everything.get(gate.sites[0]) is not rounder:
            return rounder(value)
        if (rounder, gate.tensor) not in self._weights:
            self._weights[rounder, gate.tensor] = rounder(value)
        return self._weights[rounder, gate.tensor]

    def forget_weights(self) -> None:
        """Free the rounded weights and the float outputs, which passes share."""
        self._weights.clear()
        self._float_runs.clear()

    def _mode(self, plan: Plan) -> Mode:
        def quantize(gate: Gate, value: torch.Tensor) -> torch.Tensor:
            if is_roundable(value):
                for rounder in dict.fromkeys(filter(None, map(plan.get, gate.sites))):
                    value = self.rounded(gate, rounder, value)
            return value

        return quantize

    def expected(self, batch: Arguments) -> dict[str, Expected]:
        """The float outputs that count: those in floating point, or all if there are none.

        A search asks for them again and again, so small ones are kept.
        """
        replica = self.replica
        if replica.number in self._float_runs:
            replica.tick()
            return self._float_runs[replica.number]
        tracing = Tracing(self.tail)
        outputs = replica.run(batch, in_float, runner=tracing.run if self.tail.is_mixed else None)
        outputs = {path: x for path, x in outputs.items() if x.is_floating_point()} or outputs
        expected = {
            path: Expected(
                value=x,
                finite=None if is_finite(x) else x.isfinite(),
                origins=tracing.origins.get(self.output_nodes[path])
                if path in self.output_nodes
                else None,
            )
            for path, x in outputs.items()
        }
        size = sum(x.nbytes for x in outputs.values())
        if not replica.state and size * replica.batches.count <= _MOST_BYTES:
            self._float_runs[replica.number] = expected
        return expected

    def scores(
        self,
        plans: Sequence[Plan],
        title: str = "Measuring noise",
        bodies: bool = False,
        witness: Witness | None = None,
    ) -> list[Score]:
        """The outputs' errors under each plan, summed over the batches."""
        signal, noises, replica = Squares(), [Squares() for _ in plans], self.replica
        starts = map(self.starts.of, plans) if plans[1:] else [0] * len(plans)
        passes = sorted(zip(starts, plans, noises, strict=True), key=lambda x: x[0])
        for batch in replica.each_batch(title, passes=len(plans) + 1):
            expected = self.expected(batch)
            parts = [*map(Part, expected), *self.erased]
            signal.add(parts, expected, {})
            prefix = Prefix(self.starts)
            for start, plan, noise in passes:
                runner = prefix.runner_from(start) if start else None
                given = replica.run(batch, self._mode(plan), bodies=bodies, runner=runner)
                noise.add(parts, expected, given)
                if witness:
                    witness(expected, given)
                del given  # before the next pass makes another
            if replica.state:  # The next batch starts from the float model's buffers.
                replica.run(batch, in_float)
        return [Score(signal, noise) for noise in noises]

    def score(self, plan: Plan, witness: Witness | None = None) -> Score:
        """Under the plan, with the loop bodies quantized as well."""
        return self.scores([plan], "Measuring the output", bodies=True, witness=witness)[0]

    def range_of(self, group: int, sites: Iterable[EdgeOrNode]) -> Range | None:
        probes = self.probes[group]
        return hull(probes[x.name].range for x in map(tensor_of, sites) if x.name in probes)
