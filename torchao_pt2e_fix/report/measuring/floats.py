"""Choose a short list of ops to keep in float, so that the output reaches a target.

The groups go to float from the noisiest on, and bisection finds how many it takes. Then ops that
gain almost nothing go back. Each list that is tried is measured.
"""

from __future__ import annotations

import bisect
import functools

from ...graph.ops import name_of
from ...sites import op_of
from ..records import Noise, show_count, show_decibels
from .findings import WEIGHTED_OPS
from .simulation import Plan, Simulation

_MOST_TRIALS = 48  # in pruning
_SLACK, _MARGIN = 0.5, 3.0  # Pruning may cost so many dB, or whatever is this far over the target.


class FloatSuggestion(list[str]):
    """The entries for `Options.keep_float`, with what was measured for them."""

    sqnr: float  # of the output, in dB, with these ops in float
    reached: bool  # whether that meets the target
    note: str

    def __str__(self) -> str:
        return f"keep_float={list(self)}\n{self.note}" if self else self.note


def _weighted(plan: Plan) -> set[object]:
    """The convs and linears whose weights the plan quantizes."""
    edges = [site for site in plan if isinstance(site, tuple) and name_of(site[1]) in WEIGHTED_OPS]
    return {op for tensor, op in edges if op.all_input_nodes[1].args[:1] == (tensor,)}


class _Search:
    def __init__(self, simulation: Simulation, noise: list[Noise]) -> None:
        self.simulation = simulation
        self.plan = functools.cache(lambda ops: simulation.plan_with(keep_float=ops))
        self.sqnr = functools.cache(lambda ops: simulation.sqnr(self.plan(ops)))
        self.steps: list[list[str]] = []  # the ops that each group adds to those before it
        seen = set[str]()
        for entry in noise:
            names = dict.fromkeys(op_of(site).name for site in simulation.sites[entry.group.index])
            if new := [name for name in names if name not in seen]:
                self.steps.append(new)
                seen.update(new)

    def first(self, count: int) -> tuple[str, ...]:
        return tuple(name for step in self.steps[:count] for name in step)

    def most_steps(self) -> int:
        """With one step more, no conv or linear would be quantized, or nothing at all."""
        has_layers = bool(_weighted(self.simulation.everything))

        def is_all_float(count: int) -> bool:
            plan = self.plan(self.first(count))
            return not (_weighted(plan) if has_layers else plan)

        return bisect.bisect_left(range(1, len(self.steps) + 1), True, key=is_all_float)

    def pruned(self, count: int, target: float) -> tuple[str, ...]:
        ops = self.first(count)
        floor = max(target, min(self.sqnr(ops) - _SLACK, target + _MARGIN))
        units = [[name] for name in ops] if len(ops) <= _MOST_TRIALS else self.steps[:count]
        for unit in reversed(units[-_MOST_TRIALS:]):
            if self.sqnr(fewer := tuple(name for name in ops if name not in unit)) >= floor:
                ops = fewer
        return ops


def suggest_float(simulation: Simulation, noise: list[Noise], target: float) -> FloatSuggestion:
    search = _Search(simulation, noise)
    most, ops = search.most_steps(), tuple[str, ...]()
    if search.sqnr(ops) >= target:
        note = f"The output has {show_decibels(search.sqnr(ops))} already."
    elif (best := search.sqnr(search.first(most))) < target:
        note = (
            f"{target:g} dB is out of reach. The output has {show_decibels(search.sqnr(ops))}, and "
            f"{show_decibels(best)} with all but the quietest groups in float. Try a wider dtype, "
            "per-channel weights or QAT."
        )
    else:
        count = bisect.bisect_left(
            range(most), True, key=lambda n: search.sqnr(search.first(n)) >= target
        )
        ops = search.pruned(count, target)
        before, after = (len(_weighted(search.plan(x))) for x in ((), ops))
        old, new = (show_decibels(search.sqnr(x)) for x in ((), ops))
        note = f"The output goes from {old} to {new}"
        note += f", with {after} of {before} convs and linears still quantized." if before else "."
    batches = simulation.replica.batches
    suggestion = FloatSuggestion([*simulation.survey.options.keep_float, *ops])
    suggestion.sqnr = search.sqnr(ops)
    suggestion.reached = suggestion.sqnr >= target
    suggestion.note = (
        f"{note}\nThis is for {show_count(batches.samples, batches.count)}. Expect less on others, "
        "above all if calibration has seen these."
    )
    return suggestion
