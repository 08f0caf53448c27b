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
    for fewest, most in ((max(count // 5, min(2, count // 2)), max(count // 3, 2)), (1, count)):
        candidates = gaps[max(fewest - 1, 0) : most]
        if candidates.numel() and candidates.max() > float_noise:
            row, column = divmod(int(candidates.argmax()), sketches.shape[1])
            return sketches[:, column] >= ordered[max(fewest - 1, 0) + row, column]
    return torch.zeros(count, dtype=torch.bool)
