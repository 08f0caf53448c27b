"""Rank the groups by the noise that each adds to the output.

Gradients rank them all. The top is then measured directly, and the rest is measured together, to
catch a group that the first order misses.
"""

from __future__ import annotations

import math

from ..records import Group, Noise
from .first_order import estimate
from .simulation import Simulation, decibels

_CONFIRMED, _TOP = 12, 10  # so many are measured at first, and so many must be in the end
_SEARCH_PASSES = 48


class _Ranking:
    def __init__(self, simulation: Simulation) -> None:
        self.simulation, self.estimates = simulation, estimate(simulation)
        output, local = self.estimates.output, self.estimates.local[:, 2].tolist()
        guesses = [math.nan] * len(local) if output is None else output[:, 2].tolist()
        groups = sorted({rounder.group for rounder in simulation.everything.values()})
        self.noise = {group: guesses[group] if local[group] else 0.0 for group in groups}
        self.measured = {group for group in groups if not local[group]}

    def order(self) -> list[int]:
        """Worst first. A group with no estimate comes before all."""
        return sorted(
            self.noise, key=lambda g: -math.inf if math.isnan(self.noise[g]) else -self.noise[g]
        )

    def measure(self, sets: list[list[int]]) -> list[float]:
        results = self.simulation.noise(list(map(self.simulation.only, sets)))
        for groups, noise in zip(sets, results, strict=True):
            if len(groups) == 1:
                self.noise[groups[0]] = noise
                self.measured.add(groups[0])
        return results

    def _is_unexplained(self, groups: list[int], noise: float) -> bool:
        loudest = max((x for g in self.measured if (x := self.noise[g]) < math.inf), default=0)
        expected = sum(self.noise[group] for group in groups)
        return len(groups) > 1 and noise > max(4 * expected, loudest / 10)

    def run(self) -> float:
        """Returns the noise with all groups quantized."""
        order = [group for group in self.order() if group not in self.measured]
        count = max(_CONFIRMED, sum(not math.isfinite(self.noise[group]) for group in order))
        top, rest = order[:count], order[count:]
        *_, of_rest, total = self.measure([*([group] for group in top), rest, list(self.noise)])
        suspects, budget = [rest] if self._is_unexplained(rest, of_rest) else [], _SEARCH_PASSES
        while suspects and budget > 0:  # Halve the loudest set that is louder than its estimates.
            groups, budget = suspects.pop(), budget - 2
            halves = [groups[: len(groups) // 2], groups[len(groups) // 2 :]]
            for noise, half in sorted(zip(self.measure(halves), halves, strict=True)):
                if self._is_unexplained(half, noise):
                    suspects.append(half)
        while due := [[group] for group in self.order()[:_TOP] if group not in self.measured]:
            self.measure(due)
        return total


def measure_noise(simulation: Simulation, groups: list[Group]) -> tuple[float, list[Noise]]:
    """The output's signal to noise in dB, and each group's part in it, worst first."""
    if not simulation.everything:
        return math.inf, []
    ranking = _Ranking(simulation)
    total = ranking.run()
    # A group that gives inf or NaN counts as much as the signal, or as the loudest other one.
    most = max([simulation.signal, *filter(math.isfinite, ranking.noise.values())])
    weights = {group: min(noise, most) for group, noise in ranking.noise.items()}
    whole, entries = sum(weights.values()) or 1, []
    for index in ranking.order():
        group, probes = groups[index], simulation.probes[index]
        widest = max(probes, key=lambda tensor: group.grid.width(probes[tensor].range))
        entry = Noise(
            group=group,
            share=weights[index] / whole,
            cause=ranking.estimates.cause(index),
            sqnr=decibels(simulation.signal, ranking.noise[index]),
            measured=index in ranking.measured,
            site=next(site for site in group.sites if site.tensor == widest),
            range=simulation.range_of(index, simulation.sites[index]),
        )
        entries.append(entry)
    return decibels(simulation.signal, total), entries
