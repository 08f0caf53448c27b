"""Compare a pass's outputs with the float model's: all together, and each on its own scale."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .origins import FILLED

_CHUNK = 2**17  # entries. So many doubles stay in the cache, and no large tensor is ever copied.


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal and noise < math.inf else -math.inf


class Expected(NamedTuple):
    """One output of the float model on one batch."""

    value: torch.Tensor
    finite: torch.Tensor | None  # which entries are; None if all are
    origins: torch.Tensor | None  # see `origins.py`; None if all entries have one source


def both(first: torch.Tensor | None, second: torch.Tensor | None) -> torch.Tensor | None:
    """Of two masks, where None stands for all entries."""
    return second if first is None else first if second is None else first & second


@dataclass(frozen=True)
class Part:
    """What gets a figure of its own: an output but for its filled entries, or a piece of one."""

    output: str  # its path
    source: int | None = None  # only the entries from this one
    axis: int = 0
    channels: tuple[int, ...] = ()  # only these, along `axis`

    def mask(self, expected: Expected) -> torch.Tensor | None:
        mask, origins, value = expected.finite, expected.origins, expected.value
        if origins is not None:
            mask = both(mask, origins != FILLED if self.source is None else origins == self.source)
        if self.channels:
            chosen = torch.tensor(self.channels, device=value.device)
            along = torch.isin(torch.arange(value.shape[self.axis], device=value.device), chosen)
            mask = both(mask, along.view(-1, *[1] * (value.ndim - 1 - self.axis)).expand_as(value))
        return mask


def squared_error(
    expected: torch.Tensor, given: torch.Tensor | None, mask: torch.Tensor | None
) -> float:
    """Over the entries in `mask`. With nothing `given`, that is the signal."""
    if given is not None and given.shape != expected.shape:  # Its size depends on the data.
        return math.inf
    total = torch.zeros((), dtype=torch.float64, device=expected.device)
    x, y, counts = (t if t is None else t.reshape(-1) for t in (expected, given, mask))
    assert x is not None
    for start in range(0, len(x), _CHUNK):
        at = slice(start, start + _CHUNK)
        error = x[at].double() if y is None else x[at].double() - y[at].double()
        error = error if counts is None else error.where(counts[at], 0)
        total += error @ error
    return math.inf if total.isnan() else float(total)


@dataclass
class Squares:
    """Squared errors, or signals, summed over the batches."""

    together: float = 0  # of all finite entries of all outputs
    by_part: dict[Part, float] = field(default_factory=dict)

    def add(
        self,
        parts: Iterable[Part],
        expected: Mapping[str, Expected],
        given: Mapping[str, torch.Tensor],
    ) -> None:
        whole = {k: squared_error(x.value, given.get(k), x.finite) for k, x in expected.items()}
        self.together += sum(whole.values())
        for part in parts:
            output, error = expected[part.output], whole[part.output]
            if (mask := part.mask(output)) is not output.finite:
                error = squared_error(output.value, given.get(part.output), mask)
            self.by_part[part] = self.by_part.get(part, 0) + error


@dataclass(frozen=True)
class Score:
    signal: Squares
    noise: Squares

    @property
    def sqnr(self) -> float:
        """The dB of all outputs together."""
        return decibels(self.signal.together, self.noise.together)

    @property
    def parts(self) -> list[Part]:
        """Those that have a signal, or all if none has."""
        return [x for x, signal in self.signal.by_part.items() if signal] or [*self.signal.by_part]

    def sqnr_of(self, part: Part) -> float:
        return decibels(self.signal.by_part[part], self.noise.by_part[part])

    @property
    def worst(self) -> float:
        return min(map(self.sqnr_of, self.parts), default=math.inf)

    def weight_of(self, part: Part) -> float:
        """What a squared error in it counts for, so that each part counts on its own scale."""
        return 1 / (self.signal.by_part[part] or 1) / len(self.parts)

    @property
    def relative_noise(self) -> float:
        """The mean over the parts of noise over signal."""
        return sum(self.noise.by_part[part] * self.weight_of(part) for part in self.parts)
