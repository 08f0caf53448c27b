"""Which entries of a float output matter.

    -1e4   -1e4   -3.1   0.4   2.0
    masked        [.... matter ....]

A mask that is added to an output dwarfs all the rest, and says nothing about it. Its entries count
neither as signal nor as error, unless quantizing brings them up among the others.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..calibrating.masks import lowest_unmasked
from ..observing.statistics import is_finite
from .origins import FILLED


class Expected(NamedTuple):
    """One output of the float model on one batch. As a selection of entries, None is all."""

    value: torch.Tensor
    finite: torch.Tensor | None
    matters: torch.Tensor | None
    masked: torch.Tensor | None  # Here None is none.
    origins: torch.Tensor | None  # see `origins.py`; None if all entries have one source


def both(first: torch.Tensor | None, second: torch.Tensor | None) -> torch.Tensor | None:
    """Intersect two selections of entries, where None selects all."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


@dataclass(frozen=True)
class Part:
    """What gets a figure of its own: an output, or the entries that one tensor brought to it."""

    output: str  # its path
    source: int | None = None

    def entries(self, expected: Expected) -> torch.Tensor | None:
        if self.source is None or expected.origins is None:
            return expected.matters
        return both(expected.matters, expected.origins == self.source)


def _masked(value: torch.Tensor, sources: list[torch.Tensor | None]) -> torch.Tensor | None:
    """Return which entries are masked, or None if none is.

    Each source is judged alone, since two tensors may simply have different offsets.
    """
    masked = None
    for entries in sources:
        own = value if entries is None else value[entries]
        if own.numel() and (lowest := lowest_unmasked(own)) > -math.inf:
            below = both(value < lowest, entries)
            masked = below if masked is None or below is None else masked | below
    return masked


def sources_in(origins: torch.Tensor | None) -> list[int]:
    return [] if origins is None else [x for x in origins.unique().tolist() if x != FILLED]


def expected_of(value: torch.Tensor, origins: torch.Tensor | None) -> Expected:
    """Work out which entries of a float output count."""
    if not value.is_floating_point():
        return Expected(value, None, None, None, None)
    finite = None if is_finite(value) else value.isfinite()
    matters = finite
    sources = [finite]
    if origins is not None:
        matters = both(finite, origins != FILLED)
        sources = [both(finite, origins == number) for number in sources_in(origins)]
    if (masked := _masked(value, sources)) is not None:
        matters = both(matters, ~masked)
    return Expected(value, finite, matters, masked, origins)
