"""How many bits each tensor loses to the range of its group."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ...observing.statistics import Range
from ..advising.isolation import suggest
from ..grid import Grid, hull
from ..links import Links
from ..records import LOSSY_BITS, Finding, Group, Loss, Noise, are_worth_fixing
from ..simulating.probing import RangeRecorder, Ranges


def _against_fixed(grid: Grid, own: Range, fixed: Range) -> tuple[float, bool]:
    """Return the bits that a tensor loses to a fixed range, and whether that range clips it."""
    kept = max(own[0], fixed[0]), min(own[1], fixed[1])
    step = grid.width(fixed) / 2**grid.bits
    if own[0] >= fixed[0] - 2 * step and own[1] <= fixed[1] + 2 * step:
        return grid.lost(own, fixed), False
    cut = grid.lost(kept, own) if kept[0] < kept[1] else grid.bits
    return max(cut, grid.lost(own, fixed)), True


def _losses_in(group: Group, ranges: dict[str, RangeRecorder], links: Links) -> Iterator[Loss]:
    grid = group.grid
    sites = defaultdict(list)
    for site in group.sites:
        sites[site.tensor].append(site)
    shared = None
    setter = None
    if grid.fixed:
        shared = grid.fixed
        setter = group.owner.tensor
    elif grid.calibrated:
        shared = hull(recorder.range for recorder in ranges.values())
        setter = max(ranges, key=lambda tensor: grid.width(ranges[tensor].range))
    for tensor, recorder in ranges.items():
        bits = grid.lost(recorder.range, shared)
        clipped = False
        if grid.fixed and recorder.range and tensor == setter:
            bits = 0  # The owner asked for the fixed range, so sharing costs it nothing.
        elif grid.fixed and recorder.range:
            bits, clipped = _against_fixed(grid, recorder.range, grid.fixed)
        chain = partial(links.chain, sites[tensor], sites[setter] if setter else ())
        odd = " and ".join(sorted(recorder.non_finite))
        found = recorder.range, shared, bits, setter, clipped, bool(odd), chain
        yield Loss(tensor, group, *found, non_finite_values=odd)


def find_losses(links: Links, ranges: Ranges) -> list[Loss]:
    """A `Loss` for each tensor of each group of two or more tensors, worst first."""
    shared = [group for group in links.groups if len(ranges[group.index]) > 1]
    losses = [loss for group in shared for loss in _losses_in(group, ranges[group.index], links)]
    return sorted(losses, key=lambda loss: -loss.bits)


def with_shares(
    losses: list[Loss], noise: list[Noise], parts: dict[tuple[int, str], float]
) -> list[Loss]:
    """Give each loss its share of the output's noise.

    A tensor whose part in its group's noise is not known gets the whole group's share.
    """
    of_group = {entry.group: entry.share for entry in noise}
    return [
        replace(x, share=of_group.get(x.group, 0) * parts.get((x.group.index, x.tensor), 1))
        for x in losses
    ]


def range_findings(losses: list[Loss], links: Links, ranges: Ranges) -> Iterator[Finding]:
    """Yield the findings `precision-loss` and `non-finite`."""
    first = {(group.index, s.tensor): s for group in links.groups for s in group.sites[::-1]}
    lossy = [loss for loss in losses if loss.bits > LOSSY_BITS]
    if are_worth_fixing(loss.share for loss in lossy):
        remedy = "report.suggest_isolation() tells which links to cut."
        if not suggest(losses, links, LOSSY_BITS):
            remedy = (
                "The quantizer requires that link, so isolate cannot cut it. Bring the tensors to "
                "a like size in the model, or use keep_float or widen on the op that joins them."
            )
        message = f"This tensor loses more than {LOSSY_BITS:g} bits to its group's range. {remedy}"
        sites = tuple(first[loss.group.index, loss.tensor] for loss in lossy)
        yield Finding("precision-loss", message, sites)
    non_finite = defaultdict(list)
    for group, recorders in ranges.items():
        for tensor, recorder in recorders.items():
            if recorder.non_finite:
                non_finite[" and ".join(sorted(recorder.non_finite))].append(first[group, tensor])
    for values, holders in non_finite.items():
        message = (
            f"This tensor holds {values}. The ranges here leave that out, but its observer does "
            "not, which spoils the scale of the whole group. For an attention mask, "
            "calibrate with torchao_pt2e_fix.calibrate."
        )
        yield Finding("non-finite", message, tuple(holders))
