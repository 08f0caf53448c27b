"""Rank the groups by the noise that each adds to the output.

Gradients rank them all. The top is then measured directly, and the rest is measured together, to
catch a group that the first order misses. All noise here is relative to the signal, with each
output counted on its own scale, so that a large output hides no small one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ...sites import Site
from ..records import Finding, Group, Noise
from .erased import Erased, Watch
from .first_order import estimate
from .scoring import Expected, Part, Score, decibels
from .simulation import Simulation

_CONFIRMED, _TOP = 12, 10  # so many are measured at first, and so many must be in the end
_SEARCH_PASSES, _ROUNDS = 48, 4  # for the halving; of measuring whatever has come to the top
_RUINOUS = 4  # A group may be so many times louder alone than all are together, by chance.
_ONE_BY_ONE = 64  # So many groups with no estimate are measured singly. More are halved.


class NothingToCompare(Exception):
    """The float model's outputs hold no finite number."""


class _Ranking:
    def __init__(self, simulation: Simulation, score: Score) -> None:
        self.simulation, self.estimates = simulation, estimate(simulation, score)
        self.alone: dict[int, Score] = {}  # of the groups that were run so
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
        scores = self.simulation.scores(list(map(self.simulation.only, sets)))
        for groups, score in zip(sets, scores, strict=True):
            if len(groups) == 1:
                self.noise[groups[0]], self.alone[groups[0]] = score.relative_noise, score
                self.measured.add(groups[0])
        return [score.relative_noise for score in scores]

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

    def run(self, total: float) -> None:
        """`total` is the noise with all groups quantized."""
        order = [group for group in self.order() if group not in self.measured]
        unknown = sum(not math.isfinite(self.noise[group]) for group in order)
        count = max(_CONFIRMED, unknown) if unknown <= _ONE_BY_ONE else 0
        top, rest = order[:count], order[count:]
        measured = self.measure([*([group] for group in top), *filter(None, [rest])])
        if rest:
            self._search(rest, measured[-1], total)
        for _ in range(_ROUNDS):
            if due := [[group] for group in self.order()[:_TOP] if group not in self.measured]:
                self.measure(due)


class Measurement(NamedTuple):
    sqnr: float  # of all outputs together
    outputs: dict[str, float]  # each one's dB, but for its filled entries
    noise: list[Noise]  # worst first
    findings: list[Finding]
    parts: dict[tuple[int, str], float]  # of each tensor in its group's noise, if known


def _widest(simulation: Simulation, group: Group) -> Site:
    """The first site of its widest tensor."""
    probes = simulation.probes[group.index]
    return max(
        (site for site in group.sites if site.tensor in probes),
        key=lambda site: group.grid.width(probes[site.tensor].range),
    )


def _score_and_watch(simulation: Simulation) -> tuple[Score, list[Erased]]:
    tail, nodes, finite = simulation.tail, simulation.output_nodes, list[object]()
    watch = Watch(tail, {path for path, x in nodes.items() if tail.is_squashed(tail.source_of(x))})

    def witness(expected: dict[str, Expected], given: dict[str, torch.Tensor]) -> None:
        finite.extend(
            x.value.numel() if x.finite is None else x.finite.sum() for x in expected.values()
        )
        watch.see(expected, given)

    score = simulation.score(simulation.everything, witness)
    if not any(finite):
        raise NothingToCompare
    # An output that is ruined as a whole says so by its own figure.
    return score, [x for x in watch.erased() if score.sqnr_of(Part(x.part.output)) > 0]


def _finding(erased: Erased, ranking: _Ranking, groups: list[Group]) -> Finding:
    if not ranking.alone:
        return erased.finding(None, [])
    group = groups[min(ranking.alone, key=lambda x: ranking.alone[x].sqnr_of(erased.part))]
    ops = dict.fromkeys(site.consumer or site.tensor for site in group.sites)
    return erased.finding(_widest(ranking.simulation, group), list(ops))


def measure_noise(simulation: Simulation, groups: list[Group]) -> Measurement:
    score, erased = _score_and_watch(simulation)
    outputs = {part.output: score.sqnr_of(part) for part in score.parts}
    if not simulation.everything:
        return Measurement(score.sqnr, outputs, [], [], {})
    if erased:
        simulation.erased = [x.part for x in erased]
        score = simulation.score(simulation.everything)
    ranking = _Ranking(simulation, score)
    ranking.run(score.relative_noise)
    findings = [_finding(x, ranking, groups) for x in erased]
    noise, parts = _entries(ranking, score, groups), ranking.estimates.parts_of_groups()
    return Measurement(score.sqnr, outputs, noise, findings, parts)


def _entries(ranking: _Ranking, score: Score, groups: list[Group]) -> list[Noise]:
    simulation, total = ranking.simulation, score.relative_noise
    # A group that gives inf or NaN counts as much as the signal, or as the loudest other one. One
    # that is far louder alone than all are together counts as much as they do.
    finite = [x for x in ranking.noise.values() if math.isfinite(x) and x <= _RUINOUS * total]
    most = max([total if total < math.inf else 1, *finite])
    weights = {group: min(noise, most) for group, noise in ranking.noise.items()}
    whole, entries = sum(weights.values()) or 1, []
    for index in ranking.order():
        entry = Noise(
            group=groups[index],
            share=weights[index] / whole,
            cause=ranking.estimates.cause(index),
            sqnr=decibels(1, ranking.noise[index]),
            measured=index in ranking.measured,
            site=_widest(simulation, groups[index]),
            range=simulation.range_of(index, simulation.sites[index]),
        )
        entries.append(entry)
    return entries
