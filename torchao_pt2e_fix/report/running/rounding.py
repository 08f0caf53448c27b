"""Round a tensor as the converted model will."""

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


def _is_plain(observer: torch.nn.Module) -> bool:
    """Whether `rounded` gives the bits of its ops. That is several times faster."""
    keeper = inner(observer)
    if type(keeper) not in (*_PER_TENSOR, *_PER_CHANNEL) or not behaves_as_torchaos(observer):
        return False
    has_float_zero = keeper.qscheme == torch.per_channel_affine_float_qparams
    return keeper.dtype in _SHORT and not keeper.is_dynamic and not has_float_zero


class Rounder:
    """The ops that `convert_pt2e` makes of one observer. `group` is the one that it counts for."""

    def __init__(self, observer: torch.nn.Module, tensor: Node, group: int) -> None:
        self.observer, self.tensor, self.group = observer, tensor, group
        self.qparams = [x.detach() for x in qparams_of(observer)] if _is_plain(observer) else None

    @functools.cached_property
    def ops(self) -> GraphModule:
        return as_converted(self.observer, self.tensor.meta.get("val"))

    def _shape_of_scales(self, value: torch.Tensor) -> list[int]:
        observer = inner(self.observer)
        is_per_channel = "per_channel" in str(getattr(observer, "qscheme", ""))
        axis = observer.ch_axis % value.ndim if is_per_channel else None
        return [size if at == axis else 1 for at, size in enumerate(value.shape)]

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        if nncf_bits(self.observer):
            grid = weight_grid(self.observer, value)
            return grid.dequantized(grid.nearest(value)).to(value.dtype)
        if self.qparams and value.dtype == torch.float32:
            shape = self._shape_of_scales(value)
            scale, zero = (x.float().view(shape) for x in self.qparams)
            if scale.numel() == 1:
                return rounded(value.detach(), float(scale), int(zero), limits_of(self.observer))
            return rounded(value.detach(), scale, zero, limits_of(self.observer))
        result = self.ops(value.detach()).to(value.dtype)
        return result.clone() if result.data_ptr() == value.data_ptr() else result

    def clipping(self, value: torch.Tensor) -> torch.Tensor | None:
        """The part of the error that comes from values beyond the range, or None if none is."""
        observer = inner(self.observer)
        if getattr(observer, "is_dynamic", False) or not value.numel() or nncf_bits(observer):
            return None
        if Grid(self.observer).bits > 24:  # The limits of an int32 overflow on their way back.
            return None
        # Unless it converts by its own code, one value a channel shows the limits.
        shape = value.shape if hasattr(self.observer, "convert") else self._shape_of_scales(value)
        huge = value.new_full(shape, torch.finfo(value.dtype).max)
        low, high = self(-huge), self(huge)
        half_step = (high - low) / (math.pow(2, Grid(self.observer).bits) - 1) * 0.51
        least, greatest = value.detach().aminmax()
        if (low - half_step).max() <= least and greatest <= (high + half_step).min():
            return None
        excess = value.detach().clamp(low, high).sub_(value.detach())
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
