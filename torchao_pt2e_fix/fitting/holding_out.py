"""Choose the data that a fit does not see, so that it can be judged on them.

A judge that holds copies of what the fit has seen rewards overfitting. That happens if a batch is
given twice, or if the samples are similar frames of one recording. So the samples are not split by
their position. Each gets a *sketch*, a few random projections of its values. Similar samples have
similar sketches, and the split goes through the widest gap between them.
"""

import torch
from torch import Tensor

_PROJECTIONS = 16


def sketch(rows: Tensor) -> Tensor:
    """Project the last axis of `rows` on a few directions, which are the same in every call."""
    directions = torch.randn(
        rows.shape[-1], _PROJECTIONS, generator=torch.Generator().manual_seed(0)
    )
    return (rows.float().nan_to_num(0, 0, 0) @ directions.to(rows.device)).cpu()


def hold_out(sketches: Tensor) -> Tensor:
    """Return a mask of about a quarter of the samples, none of which is like one of the others.

    `sketches` has one row for each sample. If all samples are the same, the mask is all false.
    """
    count, ordered = len(sketches), sketches.sort(0, descending=True).values
    gaps = ordered[:-1] - ordered[1:]  # Row i has the gaps behind the i + 1 largest values.
    float_noise = sketches.abs().max() * torch.finfo(sketches.dtype).eps ** 0.5
    # The cut is sought where it holds out a quarter to a third, and only then anywhere else.
    quarter = max(count // 4, min(2, count // 2), 1)
    for fewest, most in ((quarter, max(count // 3, quarter)), (1, count)):
        candidates = gaps[fewest - 1 : most]
        if candidates.numel() and candidates.max() > float_noise:
            row, column = divmod(int(candidates.argmax()), sketches.shape[1])
            return sketches[:, column] >= ordered[fewest - 1 + row, column]
    return torch.zeros(count, dtype=torch.bool)
