"""A pass over a prepared model in which the activations' ranges have gradients.

Each end of a range is its calibrated value times a learned factor. Quantizing clamps a tensor to
the range and rounds it. The clamp has a true derivative. For the rounding, the error in steps is
taken as a constant, so that a coarser scale means a larger error (Esser et al., 2020, LSQ).
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..calibrating.regions import find_regions
from ..compat.names import pt2e
from ..compat.observers import behaves_as_torchaos
from ..converting.clip_ranges import widest_ranges
from ..graph.bounds import ANY, Bounds
from ..graph.constants import independent_of_inputs
from ..graph.index import GraphIndex
from ..graph.ops import attribute
from ..observing.rounding import has_one_static_range, is_roundable
from ..observing.statistics import (
    Range,
    calibrated_range,
    inner,
    levels_of,
    limits_of,
    range_of_grid,
)
from ..running.derivatives import DifferentiableRun
from ..running.quantizing import Quantizing


class _Quantize(torch.autograd.Function):
    """Quantizes and dequantizes a tensor. `low` must be a whole number of steps."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, low: Tensor, high: Tensor, scale: Tensor) -> Tensor:
        steps = value.clamp(low, high).div_(scale)
        result = steps.round()
        ctx.save_for_backward(value < low, value > high, steps.neg_().add_(result))
        return result.mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        below, above, error = ctx.saved_tensors
        gradient = gradient.nan_to_num(0, 0, 0)  # One NaN, as of rsqrt(0), would reach all ranges.
        # A clipped entry moves with its end of the range. A rounded one moves with the scale, by
        # its error in steps.
        sums = [(gradient * x).sum(dtype=torch.float32) for x in (below, above, error)]
        return gradient.masked_fill(below | above, 0), *sums


class LearnedRange:
    """The range of one observer, which must stay within `widest`.

    If it `holds_a_mask`, its lower end may only fall, so that a masked score stays masked.
    """

    def __init__(self, observer: torch.nn.Module, widest: Bounds, holds_a_mask: bool) -> None:
        self.steps = levels_of(observer) - 1
        self.least_scale = float(inner(observer).eps)
        self.is_symmetric = "symmetric" in str(inner(observer).qscheme)
        self.widest = widest
        self.start = torch.tensor(range_of_grid(observer))
        self.log_factors = torch.zeros(2, requires_grad=True)
        self.least = torch.tensor([0 if holds_a_mask else -math.inf, -math.inf])
        self.most = (torch.tensor(widest) / self.start).clamp(min=1).log().nan_to_num(0, math.inf)

    def ends(self) -> Tensor:
        if self.is_symmetric:  # One factor serves both ends.
            return self.start * self.log_factors[0].exp()
        return self.start * self.log_factors.exp()

    @torch.no_grad()
    def constrain(self) -> None:
        """Bring the factors back within their limits, after a step of the optimizer."""
        self.log_factors.clamp_(self.least, self.most.min() if self.is_symmetric else self.most)

    def final(self) -> Range:
        low, high = self.ends().tolist()
        if self.is_symmetric:
            return -(high - low) / 2, (high - low) / 2
        # The calibrated grid may pass a bound by half a step, which is more than half a finer one.
        return max(low, min(self.widest[0], 0)), min(high, max(self.widest[1], 0))

    def __call__(self, value: Tensor) -> Tensor:
        low, high = self.ends().to(value.device)
        scale = ((high - low) / self.steps).clamp(min=self.least_scale)
        if self.is_symmetric:  # Its zero point is fixed, also if `eps` holds the scale up.
            low = scale * (self.steps * self.start[0] / (self.start[1] - self.start[0])).round()
        else:  # The zero point is an integer.
            low = low + ((low / scale).round() * scale - low).detach()
        return _Quantize.apply(value, low, low + self.steps * scale, scale).to(value.dtype)


def find_ranges(index: GraphIndex) -> dict[torch.nn.Module, LearnedRange]:
    """Return a range to learn for each observer that finds one scale for an activation.

    Observers that have seen the same values get the same range, as they do in calibration. Backends
    rely on that: Arm merges two ops that compute the same tensor, and keeps one of their scales.
    """
    constants = independent_of_inputs(index)
    observer_at = index.observer_at
    activations = dict.fromkeys(x for call, x in observer_at.items() if call not in constants)
    for call, observer in observer_at.items():
        if not behaves_as_torchaos(observer):  # Qualcomm's for cat sets its inputs' ranges too.
            for operand in index.tensor(call).all_input_nodes:
                activations.pop(observer_at.get(operand, observer), None)
    masked = {observer_at[call] for region in find_regions(index) for call in region.gains}
    alike = defaultdict(list)
    for observer in activations:
        if has_one_static_range(observer) and (seen := calibrated_range(observer)):
            alike[seen, range_of_grid(observer), limits_of(observer)].append(observer)
    widest = widest_ranges(index)
    ranges = dict[torch.nn.Module, LearnedRange]()
    for observers in alike.values():
        lows, highs = zip(*(widest.get(x, ANY) for x in observers), strict=True)
        holds_a_mask = not masked.isdisjoint(observers)
        learned = LearnedRange(observers[0], (max(lows), min(highs)), holds_a_mask)
        ranges |= dict.fromkeys(observers, learned)
    return ranges


class QuantizedRun(DifferentiableRun):
    """Runs the model with every tensor quantized, and with a gradient for each range."""

    def __init__(self, index: GraphIndex, ranges: Mapping[torch.nn.Module, LearnedRange]) -> None:
        super().__init__(index.model, self._quantize)
        self.ranges = ranges
        self.constants = independent_of_inputs(index)
        self.quantizing = Quantizing()

    def _quantize(self, call: Node, value: Tensor) -> Tensor:
        observer = attribute(call)
        has_bits_to_spare = isinstance(observer, pt2e.DerivedObserverOrFakeQuantize)
        if has_bits_to_spare or not is_roundable(value):
            return value
        if observer in self.ranges:
            return self.ranges[observer](value)
        if call in self.constants and not value.requires_grad:
            return self.quantizing.weight(call, self.quantizing.rounder_at(call), value)
        finite = value.nan_to_num(0, 0, 0)
        straight_through = finite - finite.detach()
        return self.quantizing.activation(call, value) + straight_through
