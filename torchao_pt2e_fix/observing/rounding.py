"""Quantize and dequantize a tensor as the converted model will, without converting the model."""

import functools

import torch
from torch.fx import GraphModule, Node

from ..compat.names import pt2e
from ..compat.observers import as_converted, behaves_as_torchaos, nncf_bits
from .grids import weight_grid
from .statistics import bits_of, inner, levels_of, limits_of, qparams_of, rounded

_PER_TENSOR = (pt2e.MinMaxObserver, pt2e.MovingAverageMinMaxObserver, pt2e.HistogramObserver)
_EXACT_BITS = 24  # A float32 holds every integer of so many bits.


def has_one_static_range(observer: torch.nn.Module) -> bool:
    """Whether it is one of torchao's own observers that find one scale from a calibrated range."""
    keeper = inner(observer)
    if type(keeper) not in _PER_TENSOR or not behaves_as_torchaos(observer):
        return False
    is_integer = not keeper.dtype.is_floating_point
    return is_integer and not keeper.is_dynamic and bits_of(observer) <= _EXACT_BITS


def is_roundable(value: object) -> bool:
    """Whether `value` is a floating-point tensor with at least one entry."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


class Rounder:
    """Applies the quantize and dequantize ops that `convert_pt2e` makes of one observer.

    `tensor` is a node that the observer sees, and `group` the number of its group in a report.
    """

    def __init__(self, observer: torch.nn.Module, tensor: Node, group: int = 0) -> None:
        self.observer = observer
        self.tensor = tensor
        self.group = group
        # For the usual observers, plain arithmetic gives the same bits several times faster.
        self.qparams = qparams_of(observer) if has_one_static_range(observer) else None

    @functools.cached_property
    def ops(self) -> GraphModule:
        return as_converted(self.observer, self.tensor.meta.get("val"))

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        """Return a new tensor with the quantized values. It has no gradient."""
        value = value.detach()
        if nncf_bits(self.observer):
            grid = weight_grid(self.observer, value)
            return grid.dequantized(grid.nearest(value)).to(value.dtype)
        if self.qparams and value.dtype == torch.float32:
            scale, zero = self.qparams
            return rounded(value, float(scale), int(zero), limits_of(self.observer))
        result = self.ops(value).to(value.dtype)
        return result.clone() if result.data_ptr() == value.data_ptr() else result

    def clipping(self, value: torch.Tensor) -> torch.Tensor | None:
        """Return the part of the error that comes from values beyond the range, if any do."""
        keeper = inner(self.observer)
        value = value.detach()
        has_no_range = getattr(keeper, "is_dynamic", False) or nncf_bits(keeper)
        if has_no_range or bits_of(self.observer) > _EXACT_BITS or not value.numel():
            return None
        # Quantizing the largest floats shows the ends of the range, in each channel or block.
        shape = [1] * value.ndim if self.qparams else value.shape
        huge = value.new_full(shape, torch.finfo(value.dtype).max)
        low, high = self(-huge), self(huge)
        half_step = (high - low) / (levels_of(self.observer) - 1) * 0.51
        least, greatest = value.aminmax()
        if (low - half_step).max() <= least and greatest <= (high + half_step).min():
            return None
        # Within half a step of the range, the error is still that of rounding.
        excess = value.clamp(low, high).sub_(value)
        is_clipped = excess.abs() > half_step
        return excess.mul_(is_clipped) if is_clipped.any() else None


class RowRounder(Rounder):
    """Quantizes a dynamic input as XNNPACK's runtime does, with one scale for each row.

    A row spans the last `axes` axes: a linear's features, or the whole image of a conv.
    """

    def __init__(self, observer: torch.nn.Module, tensor: Node, group: int, axes: int) -> None:
        super().__init__(observer, tensor, group)
        self.axes = tuple(range(-axes, 0))

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        low = value.detach().amin(self.axes, keepdim=True)
        high = value.detach().amax(self.axes, keepdim=True)
        low = low.clamp(max=0)
        steps = levels_of(self.observer) - 1
        scale = ((high.clamp(min=0) - low) / steps).clamp(min=torch.finfo(value.dtype).tiny)
        zero = (-low / scale).round()
        return rounded(value.detach(), scale, zero, (0, steps))
