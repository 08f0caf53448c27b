"""Run the replica with some of its sites quantized, and measure the noise at the output."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import torch

from ...compat.observers import cache_qparams
from ...converting import adjust_scales
from ...graph.ops import name_of
from ...judging.entries import Expected, Part
from ...judging.reference import Reference, outputs_by_path
from ...judging.scoring import Score, with_a_figure
from ...judging.signal import Signal
from ...observing.records import recorded_backend
from ...observing.rounding import Rounder, RowRounder, is_roundable
from ...observing.statistics import Range, inner
from ...running.batches import Arguments
from ...sites import EdgeOrNode, op_of, tensor_of
from ..grid import hull
from .probing import Ranges
from .replica import Gate, Mode, Replica, in_float

_MOST_BYTES = 2**27  # of float results to keep
_AXES_OF_A_ROW = {"linear": 1, "conv1d": 2, "conv2d": 3, "conv_transpose2d": 3}
Plan: TypeAlias = dict[EdgeOrNode, Rounder]  # the sites that are quantized, and how


class Simulation:
    """Scores plans against the float model. A plan says which sites are quantized, and how.

    `everything` is the plan of the model as it is prepared.
    """

    def __init__(self, replica: Replica, ranges: Ranges) -> None:
        self.replica = replica
        self.prepared = replica.prepared
        self.ranges = ranges
        self.reference = Reference(self.prepared.index)
        self.erased: list[Part] = []  # Each counts as an output of its own.
        for observer in replica.observers():
            cache_qparams(observer)
        adjust_scales(self.prepared.model)
        self.sites: dict[int, list[EdgeOrNode]] = defaultdict(list)
        for site, group in self.prepared.grouping.group_of.items():
            self.sites[group].append(site)
        self.everything: Plan = {}
        for group, sites in self.sites.items():
            tensors = [x for x in map(tensor_of, sites) if x.name in ranges[group]]
            if tensors:
                rounder = Rounder(self.prepared.observers[sites[0]], tensors[0], group)
                self.everything |= dict.fromkeys(sites, rounder)
        self.backend = recorded_backend(self.prepared.model)
        self.is_by_row = self.backend.quantizes_by_row and bool(self.rows())
        if self.is_by_row:
            self.everything |= self.rows()
        self._float_runs: dict[int, dict[str, Expected]] = {}  # by batch

    def __deepcopy__(self, memo: dict[int, object]) -> Simulation:
        return self  # Each pass starts afresh, so copies of a report can share it.

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # A pickled report has the results, but no model and no batches.

    def rows(self) -> Plan:
        """Return the plan for dynamic inputs, with one scale for each row or image."""
        by_row = functools.cache(lambda x, axes: RowRounder(x.observer, x.tensor, x.group, axes))
        plan: Plan = {}
        for site, rounder in self.everything.items():
            axes = _AXES_OF_A_ROW.get(name_of(op_of(site)))
            if axes and getattr(inner(rounder.observer), "is_dynamic", False):
                plan[site] = by_row(rounder, axes)
        return plan

    def only(self, groups: Iterable[int]) -> Plan:
        """Return the plan that quantizes these groups, and no others."""
        return {site: self.everything[site] for group in groups for site in self.sites[group]}

    def rounded(self, gate: Gate, rounder: Rounder, value: torch.Tensor) -> torch.Tensor:
        """Quantize a value. The result for a weight is kept for later passes."""
        is_steady = gate.is_constant and gate.call not in self.replica.floors
        if not is_steady or self.everything.get(gate.sites[0]) is not rounder:
            return rounder(value)
        return self.replica.quantizing.weight(gate.call, rounder, value)

    def forget_weights(self) -> None:
        """Free the quantized weights and the float outputs that are cached for later passes."""
        self.replica.quantizing.forget_weights()
        self._float_runs.clear()

    def _mode(self, plan: Plan) -> Mode:
        def quantize(gate: Gate, value: torch.Tensor) -> torch.Tensor:
            if is_roundable(value):
                for rounder in dict.fromkeys(filter(None, map(plan.get, gate.sites))):
                    value = self.rounded(gate, rounder, value)
            return value

        return quantize

    def expected(self, batch: Arguments) -> dict[str, Expected]:
        """Return the float outputs. A search asks again and again, so small ones are cached."""
        replica = self.replica
        if replica.number in self._float_runs:
            replica.tick()
            return self._float_runs[replica.number]
        expected = self.reference.expected(lambda x: replica.run(batch, in_float, runner=x))
        if sum(x.value.nbytes for x in expected.values()) * replica.batches.count <= _MOST_BYTES:
            self._float_runs[replica.number] = expected
        return expected

    @functools.cached_property
    def signal(self) -> Signal:
        signal = Signal(self.reference.sample_axes(self.replica.batches))
        for batch in self.replica.each_batch("Measuring the signal", passes=1):
            signal.add(with_a_figure(self.expected(batch)))
        return signal.finish()

    @property
    def parts(self) -> list[Part]:
        """The outputs, and the erased parts of them, that the ranking and the advice count."""
        return [part for part in self.signal.by_part if part.source is None] + self.erased

    def score_model(self, model: Callable[..., object]) -> Score:
        """Score a converted or a lowered model, which goes through the batches with its own state.

        It may return its outputs as a flat list, as a .pte does.
        """
        score = Score(self.signal, self.signal.by_part)
        for batch in self.replica.each_batch("Running the quantized model", passes=2):
            expected = self.expected(batch)
            with torch.no_grad():
                given = outputs_by_path(self.replica.call(model, batch, own_random=True))
            if len(given) < len(expected):
                raise ValueError(f"The model has {len(expected)} outputs, and {len(given)} came.")
            if given.keys() != expected.keys():  # A .pte returns the inputs that it changes first.
                given = dict(zip(expected, [*given.values()][-len(expected) :], strict=True))
            score.add(expected, given)
        return score

    def scores(
        self, plans: Sequence[Plan], parts: Iterable[Part] = (), as_converted: bool = False
    ) -> list[Score]:
        """Score each plan. Each goes through the batches with its own copy of the buffers."""
        replica = self.replica
        scores = [Score(self.signal, parts or self.parts) for _ in plans]
        states = [replica.restorer.save() for _ in plans]
        for batch in replica.each_batch("Measuring noise", passes=len(plans) + 1):
            expected = self.expected(batch)
            for plan, score, state in zip(plans, scores, states, strict=True):
                mode = self._mode(plan)
                score.add(
                    expected, replica.run(batch, mode, state=state, as_converted=as_converted)
                )
        return scores

    def score(self, plan: Plan) -> Score:
        """Return the score that a model would have if it were converted with this plan."""
        return self.scores([plan], as_converted=True)[0]

    def range_of(self, group: int, sites: Iterable[EdgeOrNode]) -> Range | None:
        ranges = self.ranges[group]
        return hull(ranges[x.name].range for x in map(tensor_of, sites) if x.name in ranges)
