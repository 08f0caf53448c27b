"""How much information each part of the float outputs holds.

An output of 290 ± 0.2 is told apart from others by the 0.2 alone. So the signal is how much each
entry varies from one input to the next. In an output with no axis for the samples, each batch
counts as one input. With a single input, the signal is how much the rows differ from each other, or
else the entries. If those do not differ either, it is their size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from .entries import Expected, Part, sources_in

_CHUNK = 2**17  # entries. So many doubles stay in the cache, and no large tensor is ever copied.


def squared_error(
    expected: torch.Tensor, given: torch.Tensor | None, entries: torch.Tensor | None
) -> float:
    """Sum the squared errors over these `entries`. With nothing `given`, sum the squares."""
    if given is not None and given.shape != expected.shape:  # Its size depends on the data.
        return math.inf
    total = torch.zeros((), dtype=torch.float64, device=expected.device)
    x, y, counts = (t if t is None else t.reshape(-1) for t in (expected, given, entries))
    assert x is not None
    for start in range(0, len(x), _CHUNK):
        at = slice(start, start + _CHUNK)
        error = x[at].double() if y is None else x[at].double() - y[at].double()
        error = error if counts is None else error.where(counts[at], 0)
        total += error @ error
    return math.inf if total.isnan() else float(total)


class _Spread:
    """The squared distances of rows from their mean, merged batch by batch as Chan et al. do."""

    def __init__(self) -> None:
        self.squares = 0.0
        self.count = 0
        self.means: dict[torch.Size, tuple[torch.Tensor, torch.Tensor]] = {}  # with their counts

    def add(self, rows: torch.Tensor, entries: torch.Tensor | None) -> None:
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        if entries is None:
            count = rows.new_tensor(len(rows))
            mean = rows.mean(0)
        else:
            count = entries.sum(0).to(rows)
            mean = rows.where(entries, 0).sum(0) / count.clamp(min=1)
        self.squares += squared_error(rows, mean.expand_as(rows), entries)
        self.count += rows.numel() if entries is None else int(entries.sum())
        # Merge with the earlier batches. The distance between the two means adds to the squares.
        if mean.shape in self.means:
            old_mean, old_count = self.means[mean.shape]
            step = mean - old_mean
            weight = count / (old_count + count).clamp(min=1)
            self.squares += squared_error(step * (old_count * weight).sqrt(), None, None)
            mean = step.mul_(weight).add_(old_mean)
            count = old_count + count
        self.means[mean.shape] = mean, count

    def variation(self) -> float:
        """Return the summed squared distances from the true mean, as estimated from these rows.

        A few rows lie closer to their own mean than to the true one, which this allows for.
        """
        means = sum(int((count > 0).expand_as(mean).sum()) for mean, count in self.means.values())
        return self.squares * self.count / (self.count - means) if self.count > means else 0.0


class _Accumulator:
    """Collects the signal of one part. `axis` is the one that holds its samples, if any does."""

    def __init__(self, axis: int | None) -> None:
        self.axis = axis
        self.across_inputs = _Spread()
        self.across_rows = _Spread()
        self.across_entries = _Spread()
        self.squares = 0.0
        self.low = math.inf
        self.high = -math.inf

    def _by_input(self, x: torch.Tensor) -> torch.Tensor:
        return x[None] if self.axis is None else x.movedim(self.axis, 0)

    def add(self, value: torch.Tensor, entries: torch.Tensor | None) -> None:
        own = value.reshape(-1) if entries is None else value[entries]
        if not own.numel():
            return
        mask = None if entries is None else self._by_input(entries)
        self.across_inputs.add(self._by_input(value), mask)
        if self.axis is None and value.ndim:
            self.across_rows.add(value, entries)
        self.across_entries.add(own, None)
        self.squares += squared_error(own, None, None)
        self.low = min(self.low, float(own.min()))
        self.high = max(self.high, float(own.max()))

    def signal(self) -> float:
        float_noise = self.squares * (4 * torch.finfo(torch.float32).eps) ** 2
        spreads = self.across_inputs, self.across_rows, self.across_entries
        return next((x for x in map(_Spread.variation, spreads) if x > float_noise), self.squares)


class Signal:
    """The signal of all batches. Call `add` with each batch's outputs, and then `finish`."""

    def __init__(self, sample_axes: Mapping[str, int]) -> None:
        self.sample_axes = sample_axes
        self.together = 0.0  # the sum of the squares of all finite entries of all outputs
        self.finite_entries = 0
        self.by_part: dict[Part, float] = {}
        self.counts: dict[Part, int] = {}  # of the entries that matter
        self.ranges: dict[Part, tuple[float, float]] = {}
        self.places: dict[Part, str] = {}  # where each source is in its output, such as "[:, 4:6]"
        self._accumulators: dict[Part, _Accumulator] = {}

    def add(self, outputs: Mapping[str, Expected]) -> None:
        for path, output in outputs.items():
            value = output.value
            finite = output.finite
            self.together += squared_error(value, None, finite)
            self.finite_entries += value.numel() if finite is None else int(finite.sum())
            for part in (Part(path), *(Part(path, x) for x in sources_in(output.origins))):
                new = _Accumulator(self.sample_axes.get(path))
                self._accumulators.setdefault(part, new).add(value, part.entries(output))
                if output.origins is not None and part.source and part not in self.places:
                    self.places[part] = _slice_around(output.origins == part.source)

    def finish(self) -> Signal:
        self.by_part = {part: x.signal() for part, x in self._accumulators.items()}
        self.ranges = {part: (x.low, x.high) for part, x in self._accumulators.items()}
        self.counts = {part: x.across_entries.count for part, x in self._accumulators.items()}
        self._accumulators.clear()
        return self


def _slice_around(entries: torch.Tensor) -> str:
    """Return the smallest slice that holds these entries, as text such as "[:, 4:6]"."""
    slices = []
    for axis, size in enumerate(entries.shape):
        used = entries.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        slices.append(":" if used[-1] + 1 - used[0] == size else f"{used[0]}:{used[-1] + 1}")
    while slices[1:] and slices[-1] == ":":
        slices.pop()
    return f"[{', '.join(slices)}]"
