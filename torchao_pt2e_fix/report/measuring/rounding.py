"""Round a tensor as the converted model will."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from ...compat.observers import as_converted
from ...observing.statistics import inner
from ..grid import Grid


def _round(value: torch.Tensor, scale: Any, zero: Any, low: Any, high: Any) -> torch.Tensor:
    return (value * (1 / scale)).round_().clamp_(low - zero, high - zero).mul_(scale)


class Rounder:
    """The ops that `convert_pt2e` makes of one observer. `group` is the one that it counts for."""

    def __init__(self, observer: torch.nn.Module, tensor: Node, group: int) -> None:
        self.observer, self.tensor, self.group = observer, tensor, group
        self.ops = as_converted(observer, tensor.meta.get("val"))
        # With one plain scale, a few steps in place give the same, several times faster.
        first = next(iter(self.ops.graph.find_nodes(op="placeholder")[0].users))
        is_plain = first.target is torch.ops.quantized_decomposed.quantize_per_tensor.default
        self.qparams = first.args[1:5] if is_plain and Grid(observer).bits <= 16 else None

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
        shape, scheme = list(value.shape), str(getattr(observer, "qscheme", ""))
        if not hasattr(self.observer, "convert"):  # Then one value a channel shows the limits.
            axis = observer.ch_axis % value.ndim if "per_channel" in scheme else None
            shape = [size if at == axis else 1 for at, size in enumerate(shape)]
        huge = value.new_full(shape, torch.finfo(value.dtype).max)
        low, high = self(-huge), self(huge)
        excess = value.detach().clamp(low, high) - value.detach()
        half_step = (high - low) / (math.pow(2, Grid(self.observer).bits) - 1) * 0.51
        is_clipped = excess.abs() > half_step
        return excess * is_clipped if is_clipped.any() else None


class RowRounder(Rounder):
    """Dynamic quantization as XNNPACK runs it, with a scale for each row of a linear's input."""

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        low, high = value.detach().aminmax(dim=-1, keepdim=True)
        low, steps = low.clamp(max=0), 2 ** Grid(self.observer).bits - 1
        scale = ((high.clamp(min=0) - low) / steps).clamp(min=torch.finfo(value.dtype).tiny)
        zero = (-low / scale).round()
        return _round(value.detach(), scale, zero, 0, steps)
