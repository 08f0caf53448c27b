"""Round a tensor as the converted model will."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...compat.names import pt2e
from ...compat.observers import as_converted, behaves_as_torchaos
from ...observing.statistics import inner, limits_of, qparams_of
from ..grid import Grid

_PER_TENSOR = (pt2e.MinMaxObserver, pt2e.MovingAverageMinMaxObserver, pt2e.HistogramObserver)
_SHORT = (torch.int8, torch.uint8, torch.int16)


def _round(value: torch.Tensor, scale: Any, zero: Any, low: float, high: float) -> torch.Tensor:
    return (value * (1 / scale)).round_().clamp_(low - zero, high - zero).mul_(scale)


class Rounder:
    """The ops that `convert_pt2e` makes of one observer. `group` is the one that it counts for."""

    def __init__(self, observer: torch.nn.Module, tensor: Node, group: int) -> None:
        self.observer, self.tensor, self.group = observer, tensor, group
        # With one plain scale, a few steps in place give the same, several times faster.
        self.qparams: tuple[float, int, int, int] | None = None
        keeper = inner(observer)
        is_plain = type(keeper) in _PER_TENSOR and keeper.dtype in _SHORT and not keeper.is_dynamic
        if is_plain and behaves_as_torchaos(observer):
            scale, zero = qparams_of(observer)
            self.qparams = float(scale), int(zero), *limits_of(observer)

    @functools.cached_property
    def ops(self) -> GraphModule:
        return as_converted(self.observer, self.tensor.meta.get("val"))

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        if self.qparams and value.dtype == torch.float32:
            return _round(value.detach(), *self.qparams)
        rounded = self.ops(value.detach()).to(value.dtype)
        return rounded.clone() if rounded.data_ptr() == value.data_ptr() else rounded

    def clipping(self, value: torch.Tensor) -> torch.Tensor | None:
        """The part of the error that comes from values beyond the range, or None if none is."""
        observer = inner(self.observer)
        if getattr(observer, "is_dynamic", False) or not value.numel():
            return None
        if Grid(self.observer).bits > 24:  # The limits of an int32 overflow on their way back.
            return None
        if self.qparams:
            scale, zero, *limits = self.qparams
            least, greatest = (float(end) / scale + zero for end in value.aminmax())
            if limits[0] - 0.5 <= least and greatest <= limits[1] + 0.5:
                return None
        shape, scheme = list(value.shape), str(getattr(observer, "qscheme", ""))
        if not hasattr(self.observer, "convert"):  # Then one value a channel shows the limits.
            axis = observer.ch_axis % value.ndim if "per_channel" in scheme else None
            shape = [size if at == axis else 1 for at, size in enumerate(shape)]
        huge = value.new_full(shape, torch.finfo(value.dtype).max)
        low, high = self(-huge), self(huge)
        excess = value.detach().clamp(low, high).sub_(value.detach())
        half_step = (high - low) / (math.pow(2, Grid(self.observer).bits) - 1) * 0.51
        is_clipped = (excess > half_step).logical_or_(excess < -half_step)
        return excess.mul_(is_clipped) if is_clipped.any() else None


class RowRounder(Rounder):
    """Dynamic quantization as XNNPACK runs it, with a scale for each row of a linear's input."""

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        low, high = value.detach().aminmax(dim=-1, keepdim=True)
        low, steps = low.clamp(max=0), 2 ** Grid(self.observer).bits - 1
        scale = ((high.clamp(min=0) - low) / steps).clamp(min=torch.finfo(value.dtype).tiny)
        zero = (-low / scale).round()
        return _round(value.detach(), scale, zero, 0, steps)
