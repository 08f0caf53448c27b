"""What an observer has seen so far."""

from __future__ import annotations

from typing import Any

import torch

Range = tuple[float, float]


def inner(observer: torch.nn.Module) -> Any:
    """The observer itself, or the one inside a fake quantize."""
    return getattr(observer, "activation_post_process", observer)


def calibrated_range(observer: torch.nn.Module) -> Range | None:
    """The least and the greatest value that it has seen, if it keeps them and has seen any."""
    low, high = (getattr(inner(observer), name, None) for name in ("min_val", "max_val"))
    if not isinstance(low, torch.Tensor) or not isinstance(high, torch.Tensor):
        return None
    if not low.numel() or low.is_meta or low.min() > high.max():
        return None
    return float(low.min()), float(high.max())


def is_waiting_for_calibration(observer: torch.nn.Module) -> bool:
    keeps_a_range = any(hasattr(inner(observer), name) for name in ("min_val", "target_dtype"))
    return keeps_a_range and calibrated_range(observer) is None
