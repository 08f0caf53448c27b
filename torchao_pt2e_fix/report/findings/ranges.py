"""Findings about calibrated ranges: a mask in one, and an `eps` that holds a scale up."""

import math
from collections.abc import Iterator

import torch
from torch.fx import Node

from ...calibrating.floors import Floors
from ...calibrating.masks import masking_depth
from ...calibrating.regions import find_regions
from ...graph.constants import Constants
from ...observing.statistics import Range, calibrated_range, inner, levels_of
from ...problems import Problem
from ...sites import tensor_of
from ..grid import Grid
from ..prepared_graph import PreparedGraph
from ..records import Noise, are_worth_fixing
from ..simulating.probing import Ranges

_SMALL_EPS = 2**-24
_MASK_BITS = _EPS_BITS = 2.0  # A mask, or an eps, that costs more bits than this is a finding.
_MASK = (
    "A mask has set this group's range, so its ordinary values get few steps, or become zero. "
    "Calibrate with torchao_pt2e_fix.calibrate."
)
_MASK_LOST = (
    "This group's range has nothing below zero, so its mask is clipped away. A histogram leaves "
    "out -inf. Calibrate with torchao_pt2e_fix.calibrate, on batches that have masked entries."
)
_MAYBE_MASK = (
    "This group reaches far below zero on its way to a softmax, so one step changes a weight over "
    "twofold. If a mask did that, calibrate with torchao_pt2e_fix.calibrate. With inputs, explain "
    "can tell."
)
_FILL = (
    "A tensor of this group holds one huge value, such as a mask's, beside which all its others "
    "round to zero. Use a smaller value, or keep these ops in float."
)


def _loses_to(observer: torch.nn.Module, span: Range, floor: float) -> bool:
    return Grid(observer).lost((floor, max(span[1], 0)), span) > _MASK_BITS or span[0] == -math.inf


def _masked_calls(prepared: PreparedGraph, floors: Floors | None) -> Iterator[tuple[Node, str]]:
    """Yield the observer calls whose range a mask has spoiled, by `calibrate`'s rule.

    With no inputs to apply that rule to, the two ends of the range must tell.
    """
    for call in (x for region in find_regions(prepared.index) for x in region.gains):
        observer = prepared.original(prepared.index.observer_at[call])
        if not (span := calibrated_range(observer)):
            continue
        if floors is None:
            is_coarse = (span[1] - span[0]) / levels_of(observer) > math.log(2)
            if is_coarse and _loses_to(observer, span, min(span[1], 0) - masking_depth(1)):
                yield call, _MAYBE_MASK
        elif call in floors and _loses_to(observer, span, floors[call]):
            yield call, _MASK
        elif call in floors and span[0] >= 0:
            yield call, _MASK_LOST


def find_masks(prepared: PreparedGraph, ranges: Ranges, floors: Floors | None) -> Iterator[Problem]:
    group_of = {id(x): prepared.grouping.group_of[site] for site, x in prepared.observers.items()}
    messages = {
        group_of[id(prepared.index.observer_at[call])]: message
        for call, message in _masked_calls(prepared, floors)
    }
    for group, owner in prepared.grouping.owners.items():
        ends = calibrated_range(prepared.original(prepared.observers[owner])) or ()
        is_at_the_limit = any(torch.finfo().max <= abs(end) < math.inf for end in ends)
        recorders = ranges.get(group, {}).values()
        if is_at_the_limit or any(recorder.is_drowned for recorder in recorders):
            messages.setdefault(group, _FILL)
        if group in messages:
            yield Problem.at("mask-range", messages[group], owner)


def find_scales_at_eps(prepared: PreparedGraph, noise: list[Noise] | None) -> list[Problem]:
    """Find the scales that an observer's eps holds up, if they cost the output something."""
    held_up = dict(_scales_at_eps(prepared))
    shares = {entry.group.index: entry.share for entry in noise or ()}
    return list(held_up.values()) if are_worth_fixing(map(shares.get, held_up)) else []


def _scales_at_eps(prepared: PreparedGraph) -> Iterator[tuple[int, Problem]]:
    constants = Constants(prepared.model, prepared.index.storages)
    for group, owner in prepared.grouping.owners.items():
        observer = prepared.observers[owner]
        eps = float(getattr(inner(observer), "eps", None) or 0)
        grid = Grid(observer)
        if not grid.calibrated or grid.bits > 16:  # A bias has bits to spare.
            continue
        span = calibrated_range(observer)
        if span and span[0] == span[1] and tensor_of(owner) in constants:
            continue  # One number, such as a norm's own eps, has no bits to lose.
        width = grid.width(span)
        finer = max(width / 2**grid.bits, _SMALL_EPS)  # the scale that the remedy would give
        if width > _SMALL_EPS and eps > finer * 2**_EPS_BITS:
            message = (
                f"An observer's eps of 2**{math.log2(eps):.3g} is its least scale, "
                f"which costs this group over {_EPS_BITS:g} of its {grid.bits:.0f} bits. Give it "
                "a smaller eps, such as 2**-24. Arm's 16-bit config calls that epsilon."
            )
            yield group, Problem.at("scale-floor", message, owner)
