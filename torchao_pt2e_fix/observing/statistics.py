"""Read an observer: what it has seen, and how it will quantize."""

import math
from typing import Any

import torch

from ..compat.observers import integer_limits, nncf_bits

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
    """Whether the observer finds its scale from data, and has seen none."""
    keeps_a_range = any(hasattr(inner(observer), name) for name in ("min_val", "target_dtype"))
    return keeps_a_range and calibrated_range(observer) is None


def dtype_of(observer: torch.nn.Module) -> torch.dtype | None:
    """Return the dtype that the observer quantizes to. Affine ones call it `target_dtype`."""
    return getattr(inner(observer), "target_dtype", getattr(observer, "dtype", None))


def limits_of(observer: torch.nn.Module) -> tuple[int, int]:
    """The least and the greatest integer that it quantizes to."""
    if bits := nncf_bits(observer):
        return 0, 2**bits - 1
    low, high = (getattr(inner(observer), name, None) for name in ("quant_min", "quant_max"))
    if low is None or high is None:
        return integer_limits(dtype_of(observer)) or (0, 255)
    return low, high


def qparams_of(observer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and the zero point that convert will get."""
    return observer.calculate_qparams()


def range_of_grid(observer: torch.nn.Module) -> Range:
    """Return the least and the greatest value that the observer's integers can stand for."""
    (scale, zero) = qparams_of(observer)
    (low, high) = limits_of(observer)
    return float(((low - zero.double()) * scale).min()), float(
        ((high - zero.double()) * scale).max()
    )


def rounded(value: torch.Tensor, scale: Any, zero: Any, limits: tuple[int, int]) -> torch.Tensor:
    """Return `value` after a quantize and a dequantize op, bit for bit. It makes one new tensor."""
    return (value * (1 / scale)).round_().clamp_(limits[0] - zero, limits[1] - zero).mul_(scale)


def levels_of(observer: torch.nn.Module) -> int:
    """Return how many different integers the observer quantizes to."""
    low, high = limits_of(observer)
    return high - low + 1


def bits_of(observer: torch.nn.Module) -> int:
    """Return the bits that one quantized entry takes if it is packed."""
    dtype = dtype_of(observer) or torch.float32
    return 8 * dtype.itemsize if dtype.is_floating_point else (levels_of(observer) - 1).bit_length()


def is_finite(value: object) -> bool:
    """Whether `value` holds no inf and no NaN. Only a floating-point tensor can."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return True
    if value.is_meta or not value.numel():
        return True
    ends = (value if value.element_size() > 1 else value.float()).aminmax()  # NaN spreads to both.
    return all(map(math.isfinite, ends))


def non_finite_in(value: torch.Tensor) -> set[str]:
    tests = {"-inf": value.isneginf, "inf": value.isposinf, "NaN": value.isnan}
    return {name for name, test in tests.items() if test().any()}


def are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two results agree in half of their digits. A sum's order changes the others."""
    if first.shape != second.shape or not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    tolerance = torch.finfo(first.dtype).eps ** 0.5 * float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)
