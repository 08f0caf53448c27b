"""What an observer's settings and state say about its quantization steps."""

import math
from collections.abc import Iterable

import torch

from ..compat.names import pt2e
from ..observing.statistics import Range, dtype_of, inner, limits_of


def hull(ranges: Iterable[Range | None]) -> Range | None:
    known = [span for span in ranges if span is not None]
    return (min(low for low, _ in known), max(high for _, high in known)) if known else None


class Grid:
    """How an observer turns a range into quantization steps."""

    def __init__(self, module: torch.nn.Module) -> None:
        observer = inner(module)
        dtype = dtype_of(module) or torch.float32
        low, high = limits_of(module)
        self.bits = math.log2(high - low + 1)
        self.unsigned = low >= 0
        # How much wider the group may be, in bits, before a tensor loses any.
        self.headroom = 0.0
        is_float = getattr(dtype, "is_floating_point", False)
        if is_float:  # Its steps shrink with the values, down to the least normal number.
            limits = torch.finfo(dtype)
            self.bits = 1 - math.log2(limits.eps)
            self.headroom = math.log2(limits.max / limits.tiny)
        scheme = getattr(observer, "mapping_type", getattr(observer, "qscheme", ""))
        self.symmetric = is_float or any(x in str(scheme) for x in ("symmetric", ".SYMMETRIC"))
        self.fixed: Range | None = None
        if isinstance(observer, pt2e.FixedQParamsObserver):
            scale, zero = float(observer.scale), int(observer.zero_point)
            self.fixed = (low - zero) * scale, (high - zero) * scale
        self.calibrated = not (
            isinstance(observer, pt2e.DerivedObserverOrFakeQuantize | pt2e.FixedQParamsObserver)
            or getattr(observer, "is_dynamic", False)
            or (is_float and dtype.itemsize > 1)
        )

    def width(self, span: Range | None) -> float:
        """Return the width that the steps must cover. Observers always include zero."""
        low, high = (min(span[0], 0), max(span[1], 0)) if span else (0, 0)
        return 2 * max(-low, high) if self.symmetric else high - low

    def lost(self, own: Range | None, shared: Range | None) -> float:
        """Return the bits that a tensor with the range `own` loses if it gets the range `shared`.

        A tensor of zeros is always exact, and loses none.
        """
        if not self.width(own) or not self.width(shared):
            return 0.0
        wider = math.log2(self.width(shared) / self.width(own))
        return min(max(wider - self.headroom, 0.0), self.bits)
