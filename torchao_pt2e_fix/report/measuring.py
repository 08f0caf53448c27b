"""Measure what quantizing does to a model's outputs, and which groups do it.

1. Run the float model and a really converted copy through the batches.       running/
2. Compare their outputs. That gives the report's figures.                    judging/
3. Rank the groups by simulation, counting each erased part as an output.     ranking/
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .judging.entries import Part
from .judging.erased import describe_erased, find_erased
from .ranking import NoiseRanking, noise_records, widest_site
from .records import Finding, Group, Noise
from .running.probing import record_ranges
from .running.replica import Replica
from .running.simulation import Simulation


class _NothingToCompare(Exception):
    """The float model's outputs hold no finite number."""


class Measurement(NamedTuple):
    sqnr: float  # of all outputs together
    outputs: dict[str, float]  # the dB of each floating-point output
    agreement: dict[str, float]  # of each other output
    noise: list[Noise]  # worst first
    findings: list[Finding]
    parts: dict[tuple[int, str], float]  # of each tensor in its group's noise, if known


@contextlib.contextmanager
def obstacle_noted(replica: Replica) -> Iterator[None]:
    """A failure to measure becomes the replica's `obstacle`, for the user to read."""
    try:
        with torch.inference_mode(False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "must run observer")  # That is the finding no-data.
            yield
    except _NothingToCompare:
        replica.obstacle = "the float model's outputs on these batches hold no finite number"
    except Exception as error:  # An observer of any class may refuse to convert.
        replica.obstacle = f"converting or running a copy of the model failed with {error!r}"


def _with_a_signal(simulation: Simulation) -> Simulation:
    if not simulation.signal.finite_entries:
        raise _NothingToCompare
    return simulation


def _erased_finding(part: Part, ranking: NoiseRanking, groups: list[Group]) -> Finding:
    simulation, setter, ops = ranking.simulation, None, []
    if ranking.alone:
        group = groups[min(ranking.alone, key=lambda x: ranking.alone[x].sqnr_of(part))]
        setter = widest_site(simulation, group)
        ops = list(dict.fromkeys(site.consumer or site.tensor for site in group.sites))
    return describe_erased(part, simulation.signal, simulation.output_ops, setter, ops)


def noise_shares(replica: Replica) -> dict[int, float]:
    """Each group's part in the noise, as far as it takes to order them for `tune`.

    It is empty if `replica` has an obstacle.
    """
    with obstacle_noted(replica):
        ranges = record_ranges(replica, calibrate=False)
        if not replica.obstacle:
            simulation = _with_a_signal(Simulation(replica, ranges))
            score = simulation.scores([simulation.everything], parts=simulation.signal.by_part)[0]
            simulation.erased = find_erased(score)
            ranking = NoiseRanking(simulation, score.only(simulation.parts))
            if not ranking.estimates_add_up():
                ranking.confirm()
            return ranking.shares()
    return {}


def measure(simulation: Simulation, groups: list[Group]) -> Measurement:
    score = _with_a_signal(simulation).score_model(simulation.replica.converted())
    wholes = [x for x in score.parts if x.source is None and x.output not in score.agreement]
    figures = score.sqnr, {x.output: score.sqnr_of(x) for x in wholes}, score.agreement
    if not simulation.everything:
        return Measurement(*figures, noise=[], findings=[], parts={})
    simulation.erased = find_erased(score)
    ranking = NoiseRanking(simulation, simulation.scores([simulation.everything])[0])
    ranking.confirm()
    findings = [_erased_finding(part, ranking, groups) for part in simulation.erased]
    if score.non_finite:
        message = f"The converted model's output holds {' and '.join(sorted(score.non_finite))}."
        findings.append(Finding("non-finite", message))
    parts = ranking.estimates.parts_of_groups()
    return Measurement(*figures, noise_records(ranking, groups), findings, parts)
