"""Round a tensor as the converted model will."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from ...hosting.compat.observers import as_converted
from ...observing.statistics import inner
from ..grid import Grid


class Rounder:
    """The ops that `convert_pt2e` makes of one observer. `group` is the one that it counts for."""

    def __init__(self, observer: torch.nn.Module, tensor: Node, group: int) -> None:
        self.observer, self.group = observer, group
        self.ops: Any = as_converted(observer, tensor.meta.get("val"))

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        rounded = self.ops(value.detach()).to(value.dtype)
        return rounded.clone() if rounded.data_ptr() == value.data_ptr() else rounded

    def clipping(self, value: torch.Tensor) -> torch.Tensor | None:
        """The part of the error that comes from values beyond the range, or None if none is."""
        observer = inner(self.observer)
        if getattr(observer, "is_dynamic", False) or not value.numel():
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
