"""Tell masked entries from ordinary ones. No size makes a value a mask: it must lie far *apart*.

    entries       -1e4   -1e4                -3.1   0.4   2.0
                  masked        [.. gap ..]  [..... kept .....]    with zero, as in every range

The gap is wider than what is kept, and deeper than a softmax can see. The low end of ordinary data
is not apart, and on other inputs it may matter.
"""

import math

import torch

from ..observing.statistics import Range

TOLERANCE = 2**-16  # of the weight in a row: one step of a probability in 16 bits
_FAR = 4  # With no softmax to try it on, a mask must lie so many times as far apart.
_ONE_MASK = 1.5  # Entries up to this factor deeper are of the same mask. Two masks give twice.


def masking_depth(entries: int) -> float:
    """Return how far below a score so many entries must lie for a softmax to ignore them.

    Together they must weigh under `TOLERANCE` of it, and each too little for a float32 to add.
    """
    return math.log(max(entries / TOLERANCE, 2 / torch.finfo(torch.float32).eps))


def lowest_not_apart(value: torch.Tensor, kept: Range, depth: float, times: float = 1) -> float:
    """Return the lowest entry that is within reach of `kept`, or the low end of `kept` if none is.

    The reach is `depth`, or so many `times` the width of `kept` if that is more.
    """
    low, high = kept
    reach = max(low - max(times * (high - low), depth), torch.finfo(value.dtype).min)
    return float(value.where(value >= reach, low).min())


def lowest_unmasked(value: torch.Tensor) -> float:
    """Return the value below which all entries are a mask, or -inf if there is no mask.

    It goes by the values alone. Masked entries must lie far below the rest, and close together.
    """
    least, greatest = map(float, value.aminmax())
    low, high = min(greatest, 0), max(greatest, 0)
    # Grow the kept range downwards for as long as another entry is within reach. At a gap, what
    # lies below is a mask if it is tight compared with the gap.
    while least < low:
        if (near := lowest_not_apart(value, (low, high), masking_depth(1), _FAR)) == low:
            top = float(value.where(value < low, least).max())
            near = float(value.where(value >= top * _ONE_MASK, top).min())
            if low - top > _FAR * (top - near):
                return low
        low = near
    return -math.inf


def is_drowned_by_a_mask(value: torch.Tensor, levels: int) -> bool:
    """Whether a mask widens the range so much that all other entries are quantized to zero."""
    least = value.min()
    kept = value[value >= lowest_unmasked(value.float())]
    is_repeated = (value == least).sum() > 1
    return bool(is_repeated and kept.min() < kept.max() and kept.abs().max() * levels < -least)
