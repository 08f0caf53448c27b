"""How many bits each tensor loses to the range of its group."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from .._compat import DerivedObserverOrFakeQuantize, FixedQParamsObserver
from .links import Links
from .probing import Probe, run_probes
from .records import Finding, Group, Loss, Range, Site
from .survey import Survey

THRESHOLD = 2.0


def hull(ranges: Iterable[Range | None]) -> Range | None:
    known = [span for span in ranges if span is not None]
    return (min(low for low, _ in known), max(high for _, high in known)) if known else None


class Grid:
    """How a group's observer turns a range into quantization steps."""

    def __init__(self, group: Group) -> None:
        observer: Any = getattr(group.observer, "activation_post_process", group.observer)
        dtype = getattr(observer, "dtype", torch.float32)
        low, high = getattr(observer, "quant_min", None), getattr(observer, "quant_max", None)
        self.bits = 8.0 if low is None or high is None else math.log2(high - low + 1)
        self.symmetric = "symmetric" in str(getattr(observer, "qscheme", ""))
        self.fixed: Range | None = None
        if isinstance(observer, FixedQParamsObserver) and low is not None and high is not None:
            scale, zero = float(observer.scale), int(observer.zero_point)
            self.fixed = (low - zero) * scale, (high - zero) * scale
        self.calibrated = not (
            isinstance(observer, DerivedObserverOrFakeQuantize | FixedQParamsObserver)
            or getattr(observer, "is_dynamic", False)
            or (getattr(dtype, "is_floating_point", False) and dtype.itemsize > 1)
        )

    def width(self, span: Range | None) -> float:
        """What the steps must cover. Observers always include zero."""
        low, high = min((span or (0, 0))[0], 0), max((span or (0, 0))[1], 0)
        return 2 * max(-low, high) if self.symmetric else high - low

    def lost(self, own: Range | None, shared: Range | None) -> float:
        """Bits lost by a tensor whose range is `own`. A tensor of zeros is always exact."""
        if not self.width(own) or not self.width(shared):
            return 0.0
        return min(max(math.log2(self.width(shared) / self.width(own)), 0.0), self.bits)


def _against_fixed(grid: Grid, own: Range, fixed: Range) -> tuple[float, bool]:
    kept = max(own[0], fixed[0]), min(own[1], fixed[1])
    step = grid.width(fixed) / 2**grid.bits
    if own[0] >= fixed[0] - 2 * step and own[1] <= fixed[1] + 2 * step:
        return grid.lost(own, fixed), False
    cut = grid.lost(kept, own) if kept[0] < kept[1] else grid.bits
    return max(cut, grid.lost(own, fixed)), True


def _losses_in(group: Group, probes: dict[str, Probe], links: Links) -> Iterator[Loss]:
    grid, sites = Grid(group), defaultdict(list)
    for site in group.sites:
        sites[site.tensor].append(site)
    shared, setter = None, None
    if grid.fixed:
        shared, setter = grid.fixed, group.owner.tensor
    elif grid.calibrated:
        shared = hull(probe.range for probe in probes.values())
        setter = max(probes, key=lambda tensor: grid.width(probes[tensor].range))
    for tensor, probe in probes.items():
        bits, clipped = grid.lost(probe.range, shared), False
        if grid.fixed and probe.range:
            # The owner asked for the fixed range, so sharing costs it nothing.
            bits, clipped = (
                (0, False) if tensor == setter else _against_fixed(grid, probe.range, grid.fixed)
            )
        chain = partial(links.chain, sites[tensor], sites[setter] if setter else ())
        yield Loss(
            tensor, group, probe.range, shared, bits, setter, clipped, probe.non_finite, chain
        )


def measure_losses(survey: Survey, links: Links, batches: Iterable[Any]) -> list[Loss]:
    """A `Loss` for each tensor of each group of two or more tensors, worst first."""
    probes: dict[int, dict[str, Probe]] = defaultdict(lambda: defaultdict(Probe))
    at_node = {
        node: (id(observer), probes[id(observer)][survey.wiring.tensor(node).name])
        for node, observer in survey.wiring.observer_at.items()
    }
    used = {node: probe for node, (key, probe) in at_node.items() if len(probes[key]) > 1}
    run_probes(survey.model, used, batches)
    shared = [group for group in links.groups if len(probes[id(group.observer)]) > 1]
    losses = [loss for g in shared for loss in _losses_in(g, probes[id(g.observer)], links)]
    return sorted(losses, key=lambda loss: -loss.bits)


def loss_findings(losses: list[Loss], links: Links) -> Iterator[Finding]:
    first: dict[tuple[int, str], Site] = {
        (group.index, site.tensor): site for group in links.groups for site in group.sites[::-1]
    }
    for kind, message, chosen in [
        (
            "precision-loss",
            f"This tensor loses more than {THRESHOLD:g} bits to its group's range. "
            "report.suggest_isolation() tells what can be cut.",
            [loss for loss in losses if loss.bits > THRESHOLD],
        ),
        (
            "non-finite",
            "This tensor holds inf or NaN. The ranges here leave those out, but its observer does "
            "not, which spoils the scale of the whole group. Use a finite mask value.",
            [loss for loss in losses if loss.non_finite],
        ),
    ]:
        if chosen:
            yield Finding(kind, message, tuple(first[x.group.index, x.tensor] for x in chosen))
