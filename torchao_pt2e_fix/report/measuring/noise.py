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
_SEARCH_PASSES, _ROUNDS = 48, 4  # for the halving; of measuring whatever has come to the top
_RUINOUS = 4  # A group may be so many times louder alone than all are together, by chance.
_ONE_BY_ONE = 64  # So many groups with no estimate are measured singly. More are halved.


class NothingToCompare(Exception):
    """The float model's outputs hold no finite number."""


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

    def _is_unexplained(self, groups: list[int], noise: float, total: float) -> bool:
        audible = (
            x for g in self.measured if (x := self.noise[g]) < math.inf and x <= _RUINOUS * total
        )
        expected = sum(self.noise[group] for group in groups)  # NaN if one has no estimate
        return (
            len(groups) > 1 and noise > max(audible, default=0) / 10 and not noise <= 4 * expected
        )

    def _search(self, groups: list[int], noise: float, total: float) -> None:
        """Halve the loudest set that is louder than its estimates, until the budget is spent."""
        sets = [(noise, groups)]
        for _ in range(_SEARCH_PASSES // 2):
            if not (suspects := [x for x in sets if self._is_unexplained(x[1], x[0], total)]):
                break
            # Of two that are about as loud, the smaller is nearer to an answer.
            sets.remove(chosen := max(suspects, key=lambda x: x[0] / math.sqrt(len(x[1]))))
            halves = [chosen[1][: len(chosen[1]) // 2], chosen[1][len(chosen[1]) // 2 :]]
            sets += zip(self.measure(halves), halves, strict=True)
        for noise, groups in sets:
            for group in (group for group in groups if math.isnan(self.noise[group])):
                self.noise[group] = noise / len(groups)

    def run(self) -> float:
        """Returns the noise with all groups quantized."""
        order = [group for group in self.order() if group not in self.measured]
        unknown = sum(not math.isfinite(self.noise[group]) for group in order)
        count = max(_CONFIRMED, unknown) if unknown <= _ONE_BY_ONE else 0
        top, rest = order[:count], order[count:]
        *_, of_rest, total = self.measure([*([group] for group in top), rest, list(self.noise)])
        self._search(rest, of_rest, total)
        for _ in range(_ROUNDS):
            if due := [[group] for group in self.order()[:_TOP] if group not in self.measured]:
                self.measure(due)
        return total


def measure_noise(simulation: Simulation, groups: list[Group]) -> tuple[float, list[Noise]]:
    """The output's signal to noise in dB, and each group's part in it, worst first."""
    sqnr = simulation.sqnr(simulation.everything)
    if not simulation.compared:
        raise NothingToCompare
    if not simulation.everything:
        return sqnr, []
    ranking = _Ranking(simulation)
    total = ranking.run()
    # A group that gives inf or NaN counts as much as the signal, or as the loudest other one. One
    # that is far louder alone than all are together counts as much as they do.
    finite = [x for x in ranking.noise.values() if math.isfinite(x) and x <= _RUINOUS * total]
    most = max([total if total < math.inf else simulation.signal, *finite])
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
    return sqnr, entries
