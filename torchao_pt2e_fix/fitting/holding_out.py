"""Choose the data that a fit does not see, so that it can be judged on them.

The judge must be like the data, whatever their order: it needs its share of each class, and of the
loud samples. But if it holds copies of what the fit has seen, it rewards overfitting. That happens
if a batch is given twice, or if the samples are similar frames of one recording.

So each sample gets a *sketch*, a few random projections of its values. Near-copies, whose sketches
nearly coincide, go to the same side. Such sets are ordered by loudness, and every fourth is held
out.
"""

import torch
from torch import Tensor

_PROJECTIONS = 16
_NEAR = 0.05  # Near-copies differ by less than this part of what most pairs of samples do.


def sketch(rows: Tensor) -> Tensor:
    """Project the last axis of `rows` on a few directions, which are the same in every call."""
    directions = torch.randn(
        rows.shape[-1], _PROJECTIONS, generator=torch.Generator().manual_seed(0)
    )
    return (rows.float().nan_to_num(0, 0, 0) @ directions.to(rows.device)).cpu()


def _reach_of_a_copy(sketches: Tensor) -> float:
    """Return how far a near-copy may lie from a sample."""
    distinct = sketches.unique(dim=0)
    shuffled = distinct[torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0))]
    # A quantile, unlike a mean, is not moved by a few loud samples.
    usual = (shuffled - shuffled.roll(1, 0)).norm(dim=1).quantile(0.75)
    float_noise = sketches.norm(dim=1).median() * torch.finfo(sketches.dtype).eps ** 0.5
    return float(max(_NEAR * usual, float_noise))


def sets_of_copies(sketches: Tensor) -> Tensor:
    """Number the sets of near-copies from the loudest on, and return each sample's number."""
    reach = _reach_of_a_copy(sketches)
    numbers = torch.full((len(sketches),), -1)
    count = 0
    for at in sketches.norm(dim=1).argsort(descending=True, stable=True).tolist():
        if numbers[at] < 0:
            is_near = (sketches - sketches[at]).norm(dim=1) <= reach
            numbers[is_near & (numbers < 0)] = count
            count += 1
    return numbers


def hold_out(sketches: Tensor) -> Tensor:
    """Return a mask of about a quarter of the samples, none of which is a copy of the others.

    `sketches` has one row for each sample. The fit sees the loudest. If a quarter would be
    fewer than two, half are held out. If all samples are the same,
    the mask is all false.
    """
    numbers = sets_of_copies(sketches)
    every_fourth = numbers % 4 == 1
    has_enough = len(numbers[every_fourth].unique()) >= 2
    return every_fourth if has_enough else numbers % 2 == 1


def hold_out_pieces(sketches: Tensor) -> Tensor:
    """Do the same for long samples, whose sketches come as (samples, pieces, projections).

    Whole samples are the better judge. But if they differ far less from each other than the pieces
    of one do, they are one sample or copies of one, and the last piece of each is held out.
    """
    # These are medians, since one piece may hold a huge value, as a decoder's first token does.
    between = (sketches - sketches.median(0).values).norm(dim=2).median(1).values.quantile(0.75)
    within = sketches.diff(dim=1).norm(dim=2).median()
    unseen = torch.zeros(sketches.shape[:2], dtype=torch.bool)
    if between * sketches.shape[1] < within:
        unseen[:, -1] = True
    else:
        unseen[hold_out(sketches.flatten(1))] = True
    return unseen
