"""Round one weight so that the layer's result stays close, after GPTQ (Frantar et al., 2022).

With inputs X, we want the Q on the grid that has the least `|X (W - Q)'|² + damping |W - Q|²`.
That needs only the moments `X'X`. The columns are rounded in turn, and each first takes up what it
can of the errors of those before it.

Every tensor here has a first axis for the groups of a conv.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

_DAMPINGS = (10, 1, 0.1, 0.01, 0.001)  # as shares of the inputs' mean energy
_BATCH = 128  # So many columns pass their errors on at once, in one product.
_JUDGED = 128  # So many output channels are enough to choose the damping.


class Matrix(NamedTuple):
    """A weight as (groups, channels, columns), with the grid of each entry."""

    weight: Tensor
    scale: Tensor
    zero: Tensor
    nearest: Tensor

    def part(self, channels: slice = slice(None), columns: slice = slice(None)) -> Matrix:
        return Matrix(*(x[:, channels, columns] for x in self))

    def losses(self, integers: Tensor, moments: Tensor) -> Tensor:
        """Each channel's squared error, on the inputs that have these moments."""
        error = self.weight - (integers - self.zero) * self.scale
        return (error @ moments * error).sum(-1, dtype=torch.float64).flatten()


def _round_in_turn(
    matrix: Matrix, moments: Tensor, damping: float, limits: tuple[int, int]
) -> Tensor:
    """Quantize the columns one by one, and pass each one's error on to those that are left."""
    energy = moments.diagonal(dim1=1, dim2=2)
    # A Cholesky factor tells each column about the later ones. So they go from the last to the
    # first, and the strongest are put last, where most columns are left to make up for them.
    order = energy.sum(0).argsort(stable=True)
    damped = moments.index_select(1, order).index_select(2, order)
    added = damping * energy.mean(1, keepdim=True).clamp(min=torch.finfo().tiny ** 0.5)
    damped.diagonal(dim1=1, dim2=2).add_(added)
    factor, failed = torch.linalg.cholesky_ex(damped)
    if failed.any():  # The damping is too small for the precision of the moments.
        return matrix.nearest
    factor /= factor.diagonal(dim1=1, dim2=2)[:, None].clone()
    # From here on, a column of the weight is a row in memory.
    weight, scale, zero = (x.mT.index_select(1, order) for x in matrix[:3])
    integers = torch.empty_like(weight)
    errors = torch.zeros_like(weight)
    # Each batch of columns first takes up the errors of all finished columns, in one product.
    # Inside the batch, each column then passes its own error on to the rest.
    for end in range(len(order), 0, -_BATCH):
        start = max(end - _BATCH, 0)
        wanted = weight[:, start:end] + factor[:, end:, start:end].mT @ errors[:, end:]
        for at in reversed(range(start, end)):
            # A weight that is exactly zero stays so, since a pruned model is faster.
            steps = (wanted[:, at - start] / scale[:, at]).mul_(weight[:, at] != 0)
            integers[:, at] = steps.round_().add_(zero[:, at]).clamp_(*limits)
            errors[:, at] = weight[:, at] - (integers[:, at] - zero[:, at]) * scale[:, at]
            wanted[:, : at - start].addcmul_(factor[:, at, start:at, None], errors[:, at, None])
    return integers[:, order.argsort()].mT


def _is_no_chance(gains: Tensor) -> bool:
    """Whether the channels' mean gain is over two standard errors. Each rounds on its own."""
    return bool(gains.mean() > 2 * gains.std(correction=0) / math.sqrt(len(gains)))


def fit_matrix(matrix: Matrix, seen: Tensor, unseen: Tensor, limits: tuple[int, int]) -> Tensor:
    """Return the integers for one block of a weight.

    Each damping is tried by fitting to `seen` and judging on `unseen`. The best one is then used
    with both. If none clearly beats the nearest integers, those are returned.
    """
    sample = matrix.part(channels=slice(None, None, math.ceil(matrix.weight.shape[1] / _JUDGED)))
    of_nearest = sample.losses(sample.nearest, unseen)
    least = of_nearest.sum()
    chosen = None
    for damping in _DAMPINGS:
        losses = sample.losses(_round_in_turn(sample, seen, damping, limits), unseen)
        if losses.sum() < least and (chosen or _is_no_chance(of_nearest - losses)):
            least = losses.sum()
            chosen = damping
        elif chosen:
            break
    return _round_in_turn(matrix, seen + unseen, chosen, limits) if chosen else matrix.nearest
