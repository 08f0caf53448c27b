"""The integers that an observer offers to each entry of a weight, whatever its granularity."""

from typing import Any, NamedTuple

import torch

from ..compat.observers import nncf_bits
from .statistics import inner, limits_of, qparams_of


class WeightGrid(NamedTuple):
    """The values that a quantized weight can take.

    `scale` and `zero` have the weight's rank, and one entry for each block of it.
    """

    scale: torch.Tensor
    zero: torch.Tensor
    low: int
    high: int

    def spread(self, shape: torch.Size) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the scale and the zero point of each entry of a weight with this shape."""
        scale, zero = self.scale, self.zero
        for axis, (blocks, size) in enumerate(zip(scale.shape, shape, strict=True)):
            if 1 < blocks < size:
                scale, zero = (x.repeat_interleave(size // blocks, axis) for x in (scale, zero))
        return scale.expand(shape), zero.expand(shape)

    def nearest(self, weight: torch.Tensor) -> torch.Tensor:
        """Return the nearest integer for each entry, as a float."""
        scale, zero = self.spread(weight.shape)
        return (
            (weight.detach().float() * (1 / scale)).round_().add_(zero).clamp_(self.low, self.high)
        )

    def dequantized(self, integers: torch.Tensor) -> torch.Tensor:
        scale, zero = self.spread(integers.shape)
        return (integers - zero).mul_(scale)


def weight_grid(observer: Any, weight: torch.Tensor) -> WeightGrid:
    """Return the grid that `observer` gives this weight: by tensor, by channel or by block."""
    blocks = [1] * weight.ndim
    keeper = inner(observer)
    if bits := nncf_bits(observer):
        integers, scale, zero = observer.calculate_qparams(weight.detach())
        limits = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if zero is None else (0, 2**bits - 1)
        # For groups it splits one axis in two, and the scale is 1 long on the second of those.
        split = next(
            (at for at, x in enumerate(weight.shape) if integers.shape[at] != x), weight.ndim - 1
        )
        blocks = [
            x for at, x in enumerate(scale.shape) if at != split + 1 or scale.ndim == weight.ndim
        ]
    else:
        (scale, zero) = qparams_of(observer)
        limits = limits_of(observer)
        if block := getattr(keeper, "block_size", None):
            blocks = [size // length for size, length in zip(weight.shape, block, strict=True)]
        elif scale.numel() > 1:
            blocks[keeper.ch_axis] = -1
    zero = torch.zeros_like(scale) if zero is None else zero.expand_as(scale)
    scale, zero = (
        x.detach().to(weight.device, torch.float32).reshape(blocks) for x in (scale, zero)
    )
    return WeightGrid(scale, zero, *limits)
