"""Findings about calibrated ranges: a mask in one, a floor on a scale, a bias that overflows."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping

import torch
from torch.fx import Node

from ...calibrating.floors import Floors, masking_depth
from ...calibrating.regions import find_regions
from ...compat.names import DerivedObserverOrFakeQuantize
from ...compat.observers import cache_qparams
from ...graph.constants import Constants
from ...observing.statistics import (
    Range,
    calibrated_range,
    inner,
    is_waiting_for_calibration,
    levels_of,
    limits_of,
    qparams_of,
)
from ...problems import Problem
from ...sites import EdgeOrNode, op_of, tensor_of
from ..grid import Grid
from ..prepared_graph import PreparedGraph
from ..records import THRESHOLD, Noise, are_worth_a_cure
from ..running.probing import Ranges

_SMALL_EPS = 2**-24
_MASK = (
    "A mask has set this group's range, so its ordinary values are rounded coarsely or to zero. "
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
    return Grid(observer).lost((floor, max(span[1], 0)), span) > THRESHOLD or span[0] == -math.inf


def _masked_calls(prepared: PreparedGraph, floors: Floors | None) -> Iterator[tuple[Node, str]]:
    """By `calibrate`'s rule. With no inputs to apply it to, a range's two ends must tell."""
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
        if is_at_the_limit or any(recorder.has_huge_value for recorder in recorders):
            messages.setdefault(group, _FILL)
        if group in messages:
            yield Problem.at("mask-range", messages[group], owner)


def find_floored_scales(prepared: PreparedGraph, noise: list[Noise] | None) -> list[Problem]:
    """None, if they are known to cost the output next to nothing."""
    floored = dict(_floored_scales(prepared))
    shares = {entry.group.index: entry.share for entry in noise or ()}
    return list(floored.values()) if are_worth_a_cure(map(shares.get, floored)) else []


def _floored_scales(prepared: PreparedGraph) -> Iterator[tuple[int, Problem]]:
    constants = Constants(prepared.model, prepared.index.storages)
    for group, owner in prepared.grouping.owners.items():
        observer = prepared.observers[owner]
        eps, grid = float(getattr(inner(observer), "eps", None) or 0), Grid(observer)
        if not grid.calibrated or grid.bits > 16:  # A bias has bits to spare.
            continue
        span = calibrated_range(observer)
        if span and span[0] == span[1] and tensor_of(owner) in constants:
            continue  # One number, such as a norm's own eps, has no bits to lose.
        width = grid.width(span)
        cured = max(width / 2**grid.bits, _SMALL_EPS)  # the scale that the remedy would give
        if width > _SMALL_EPS and eps > cured * 2**THRESHOLD:
            message = (
                f"An observer's eps of 2**{math.log2(eps):.3g} is a floor on its scale, "
                f"which costs this group over {THRESHOLD:g} of its {grid.bits:.0f} bits. Give it "
                "a smaller eps, such as 2**-24. Arm's 16-bit config calls that epsilon."
            )
            yield group, Problem.at("scale-floor", message, owner)


def overflowing_channels(bias: torch.Tensor, observer: torch.nn.Module) -> list[int]:
    """The entries of `bias` that do not fit the derived `observer`'s integers."""
    scale, zero = (x.detach().double().flatten().to(bias.device) for x in qparams_of(observer))
    if bias.ndim != 1 or len(scale) not in (1, len(bias)):
        return []
    steps = (bias.detach().double() / scale).round() + zero
    low, high = limits_of(observer)
    return ((steps < low) | (steps > high)).nonzero().flatten().tolist()


def _biases(prepared: PreparedGraph, constants: Constants) -> Mapping[EdgeOrNode, torch.nn.Module]:
    """Each constant's derived observer, as a copy whose sources give their scales quickly."""
    found = {}
    for site in prepared.grouping.owners.values():
        observer = prepared.observers[site]
        if isinstance(observer, DerivedObserverOrFakeQuantize) and tensor_of(site) in constants:
            sources = observer.obs_or_fqs
            if all(x is not None and not is_waiting_for_calibration(x) for x in sources):
                found[site] = copy.copy(observer)
                found[site].obs_or_fqs = [cache_qparams(copy.copy(x)) for x in sources]
    return found


def find_overflows(prepared: PreparedGraph) -> Iterator[Problem]:
    constants = Constants(prepared.model, prepared.index.storages)
    for site, observer in _biases(prepared, constants).items():
        bias = constants.value(tensor_of(site))
        if not bias.is_meta and (channels := overflowing_channels(bias, observer)):
            shown = ", ".join(map(str, channels[:8])) + (", ..." if len(channels) > 8 else "")
            message = (
                f"The bias of {op_of(site).name} does not fit "
                f"{str(observer.dtype).removeprefix('torch.')} in the channels {shown}, since its "
                "scale is the input's times the weight's. Give this op 8-bit activations, a "
                f"per-tensor weight scale, or keep_float=[{op_of(site).name!r}]."
            )
            yield Problem.at("bias-overflow", message, site)
