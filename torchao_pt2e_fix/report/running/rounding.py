"""Round a tensor as the converted model will."""

from __future__ import annotations

import functools
import math

import torch
from torch.fx import GraphModule, Node

from ...compat.names import pt2e
from ...compat.observers import as_converted, behaves_as_torchaos, nncf_bits
from ...observing.grids import weight_grid
from ...observing.statistics import inner, levels_of, limits_of, qparams_of, rounded
from ..grid import Grid

_PER_TENSOR = (pt2e.MinMaxObserver, pt2e.MovingAverageMinMaxObserver, pt2e.HistogramObserver)
_PER_CHANNEL = (pt2e.PerChannelMinMaxObserver, pt2e.MovingAveragePerChannelMinMaxObserver)
_SHORT = (torch.int8, torch.uint8, torch.int16)


class _InPlaceRounding:
    """The rounding of a plain observer, with the bits of its ops but several times faster."""

    def __init__(self, observer: torch.nn.Module, axis: int | None) -> None:
        self.axis, self.limits = axis, limits_of(observer)
        self.scale, self.zero = (x.detach().float() for x in qparams_of(observer))

    @classmethod
    def of(cls, observer: torch.nn.Module) -> _InPlaceRounding | None:
        keeper = inner(observer)
        if type(keeper) not in (*_PER_TENSOR, *_PER_CHANNEL) or not behaves_as_torchaos(observer):
            return None
        has_float_zero = keeper.qscheme == torch.per_channel_affine_float_qparams
        if keeper.dtype not in _SHORT or keeper.is_dynamic or has_float_zero:
            return None
        return cls(observer, keeper.ch_axis if type(keeper) in _PER_CHANNEL else None)

    def round(self, value: torch.Tensor) -> torch.Tensor:
        if self.axis is None:
            return rounded(value, float(self.scale), int(self.zero), self.limits)
        shape = -1, *[1] * (value.ndim - 1 - self.axis % value.ndim)
        return rounded(value, self.scale.view(shape), self.zero.view(shape), self.limits)

    def covers(self, value: torch.Tensor) -> bool:
        """Whether no entry lies beyond the range."""
        rows = value[None] if self.axis is None else value.movedim(self.axis, 0)
        rows = rows.reshape(len(rows), -1)
        least, greatest = (x / self.scale + self.zero for x in (rows.amin(1), rows.amax(1)))
        return bool(least.min() >= self.limits[0] - 0.5 and greatest.max() <= self.limits[1] + 0.5)


class Rounder:
    """The ops that `convert_pt2e` makes of one observer. `group` is the one that it counts for."""

    def __init__(self, observer: torch.nn.Module, tensor: Node, group: int) -> None:
        self.observer, self.tensor, self.group = observer, tensor, group
        self.in_place = _InPlaceRounding.of(observer)

    @functools.cached_property
    def ops(self) -> GraphModule:
        return as_converted(self.observer, self.tensor.meta.get("val"))

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        if nncf_bits(self.observer):
            grid = weight_grid(self.observer, value)
            return grid.dequantized(grid.nearest(value)).to(value.dtype)
        if self.in_place and value.dtype == torch.float32:
            return self.in_place.round(value.detach())
        result = self.ops(value.detach()).to(value.dtype)
        return result.clone() if result.data_ptr() == value.data_ptr() else result

    def clipping(self, value: torch.Tensor) -> torch.Tensor | None:
        """The part of the error that comes from values beyond the range, or None if none is."""
        observer = inner(self.observer)
        if getattr(observer, "is_dynamic", False) or not value.numel() or nncf_bits(observer):
            return None
        if Grid(self.observer).bits > 24:  # The limits of an int32 overflow on their way back.
            return None
        if self.in_place and self.in_place.covers(value):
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
        low, steps = low.clamp(max=0), levels_of(self.observer) - 1
        scale = ((high.clamp(min=0) - low) / steps).clamp(min=torch.finfo(value.dtype).tiny)
        zero = (-low / scale).round()
        return rounded(value.detach(), scale, zero, (0, steps))
