"""Measure what quantizing does to a model's outputs, and which groups do it.

1. Run the float model and a really converted copy through the batches.       simulating/
2. Compare their outputs. That gives the report's figures.                    judging/
3. Rank the groups by simulation, counting each erased part as an output.     ranking/
4. With `lower`, score the lowered model too, and find a layer that it harms. lowering/
"""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch.fx import GraphModule

from ..graph.ops import WEIGHTED, name_of
from ..hosting.copies import converted_copy
from ..judging.entries import Part
from ..judging.scoring import Score
from ..observing.copying import copy_model
from ..observing.statistics import bits_of
from .findings.losses import with_shares
from .lowering import Lower, LoweringCheck
from .ranking import NoiseRanking, noise_records, widest_site
from .records import Contents, Finding, Group, Noise, are_worth_fixing, show_decibels, show_range
from .simulating.probing import Ranges, record_ranges
from .simulating.replica import Replica
from .simulating.simulation import Simulation

_BY_ROW = (
    "XNNPACK's runtime gives each row or image of a dynamic input its own scale, with which the "
    "output has {}. In Python the converted model has one scale a tensor, and {}. The figures, "
    "the ranking and the advice here are {}."
)
_NARROWER = 4  # An erased part's range is so many times narrower than that of its output.
_MOST_OPS = 6  # to spell out in a message


def _is_erased(part: Part, score: Score) -> bool:
    """Whether this part of an output is so noisy that a constant would do as well.

    That happens to a detector's scores if a cat joins them with its boxes. Single channels are not
    judged, since a quiet one cannot be told from an idle one.
    """
    whole = Part(part.output)
    low, high = score.signal.ranges[part]
    least, greatest = score.signal.ranges[whole]
    is_narrow = (max(high, 0) - min(low, 0)) * _NARROWER < max(greatest, 0) - min(least, 0)
    # An output that is ruined as a whole says so by its own figure.
    return low < high and is_narrow and score.sqnr_of(part) <= 0 < score.sqnr_of(whole)


def find_erased(score: Score) -> list[Part]:
    return [part for part in score.noise if part.source and _is_erased(part, score)]


def _erased_finding(part: Part, ranking: NoiseRanking, groups: list[Group]) -> Finding:
    """Describe an erased part, and name the group that harms it most."""
    signal = ranking.simulation.signal
    output_ops = ranking.simulation.reference.output_ops
    setter = None
    ops = []
    if ranking.alone:
        group = groups[min(ranking.alone, key=lambda x: ranking.alone[x].sqnr_of(part))]
        setter = widest_site(ranking.simulation, group)
        ops = list(dict.fromkeys(site.consumer or site.tensor for site in group.sites))
    source = next(node for node, number in output_ops.sources.items() if number == part.source)
    message = (
        f"{part.output}{signal.places[part]}, which comes from {source.name}, varies over "
        f"{show_range(signal.ranges[part])} in float, but is constant or all noise once converted."
    )
    if setter:
        message += f" {setter.tensor} sets its scale."
    remedy = f"keep_float={ops}" if 0 < len(ops) <= _MOST_OPS else "tune"
    message += f" Return it as an output of its own, scale the rest down, or use {remedy}."
    return Finding("erased", message, (setter,) if setter else ())


@contextlib.contextmanager
def obstacle_noted(replica: Replica) -> Iterator[None]:
    """Turn an error in the block into the replica's `obstacle`, which the user will read."""
    try:
        with torch.inference_mode(False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "must run observer")  # That is the finding no-data.
            yield
    except Exception as error:  # An observer of any class may refuse to convert.
        replica.obstacle = f"converting or running a copy of the model failed with {error!r}"


def _simulation(replica: Replica, ranges: Ranges) -> Simulation | None:
    simulation = None if replica.obstacle else Simulation(replica, ranges)
    if simulation and not simulation.signal.finite_entries:
        replica.obstacle = "the float model's outputs on these batches hold no finite number"
    return None if replica.obstacle else simulation


def noise_shares(replica: Replica) -> dict[int, float]:
    """Return each group's share of the noise, exactly enough for `tune` to order them.

    The result is empty if `replica` has an obstacle.
    """
    with obstacle_noted(replica):
        if simulation := _simulation(replica, record_ranges(replica, calibrate=False)):
            score = simulation.scores([simulation.everything], parts=simulation.signal.by_part)[0]
            simulation.erased = find_erased(score)
            ranking = NoiseRanking(simulation, score.only(simulation.parts))
            if not ranking.estimates_add_up():
                ranking.confirm()
            return ranking.shares()
    return {}


def _has_narrow_activations(noise: list[Noise]) -> bool:
    """Whether activations with at most 8 bits make noise that matters."""
    narrow = [x for x in noise if not x.is_weight and bits_of(x.group.observer) <= 8]
    return are_worth_fixing(entry.share for entry in narrow)


def _fill_in(report: Contents, simulation: Simulation, converted: GraphModule) -> Score:
    """Give the report its figures, and return the converted model's score in Python.

    Nothing is written before all passes have run, since any of them may fail.
    """
    shown = score = simulation.score_model(copy_model(converted, shares_weights=True))
    noise = []
    findings = []
    parts = {}
    if rows := simulation.rows():
        plan = simulation.everything | rows
        by_row = simulation.scores([plan], simulation.signal.by_part, as_converted=True)[0]
        shown = by_row if simulation.is_by_row else score
        whose = "simulated by row, but for report.sqnr" if simulation.is_by_row else "Python's"
        figures = [show_decibels(x.only(simulation.parts).worst) for x in (by_row, score)]
        findings.append(Finding("dynamic-per-tensor", _BY_ROW.format(*figures, whose)))
    if simulation.everything:
        simulation.erased = find_erased(shown)
        ranking = NoiseRanking(simulation, simulation.scores([simulation.everything])[0])
        ranking.confirm()
        noise = noise_records(ranking, report.groups)
        parts = ranking.estimates.parts_of_groups()
        findings += [_erased_finding(part, ranking, report.groups) for part in simulation.erased]
    if score.non_finite:
        message = f"The converted model's output holds {' and '.join(sorted(score.non_finite))}."
        findings.append(Finding("non-finite", message))
    report.outputs = shown.by_output
    report.agreement = shown.agreement
    report.sqnr = score.sqnr
    report.noise = noise
    layers = [name_of(x) for x in simulation.prepared.index.nodes if name_of(x) in WEIGHTED]
    mostly_linears = 2 * layers.count("linear") > len(layers)
    report.can_be_dynamic = simulation.backend.supports_dynamic and not rows and mostly_linears
    report.can_be_wide = simulation.backend.has_16_bits and _has_narrow_activations(noise)
    report.was_uncalibrated = simulation.replica.was_uncalibrated
    report.losses = with_shares(report.losses or [], noise, parts)
    report.findings += findings
    return score


def _add_lowering(report: Contents, check: LoweringCheck, python: Score) -> None:
    """Give the report the lowered model's figures. A finding about lowering goes first."""
    lowered, fault = check.run(python)
    if lowered:
        report.lowered = lowered.by_output
        report.lowered_agreement = lowered.agreement
    if fault:
        report.findings.insert(0, fault.finding)


def measure(
    report: Contents, replica: Replica, ranges: Ranges, lower: Lower | None
) -> Simulation | None:
    """Give the report its figures, or else a finding that says why it has none."""
    with obstacle_noted(replica):
        if simulation := _simulation(replica, ranges):
            converted = converted_copy(replica.prepared.model)
            python = _fill_in(report, simulation, converted)
            if lower:
                _add_lowering(report, LoweringCheck(simulation, converted, lower), python)
            simulation.forget_weights()
            return simulation
    message = f"The noise at the output was not measured, because {replica.obstacle}."
    report.findings.append(Finding("not-simulated", message))
    return None
