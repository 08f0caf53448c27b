"""Score, weigh and time some .pte files of one model."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from examples.tune import Pte
from harness.models.encoders import Batch

from .pretrained import Subject


class Row(NamedTuple):
    score: float
    size: float  # in bytes
    time: float  # over float's, or in millions of cycles

    def cells(self) -> list[str]:
        return [f"{abs(self.score):.4g}", f"{self.size / 1e6:.1f}", f"{self.time:.2f}"]

    def beats(self, other: Row) -> bool:
        """The same file is no better, however the clock falls."""
        return self.score > other.score and self.size < other.size and self.time < other.time


def _least_seconds(files: Mapping[str, Pte], batch: Batch, turns: int) -> dict[str, float]:
    """The files take turns, so that a slow moment hits all alike."""
    seconds = dict.fromkeys(files, math.inf)
    for name, file in [*files.items()] * turns:
        start = time.process_time()
        file(*batch)
        seconds[name] = min(seconds[name], time.process_time() - start)
    return seconds


def rows_of(subject: Subject, files: Mapping[str, Pte], turns: int = 7) -> dict[str, Row]:
    times = _least_seconds(files, subject.unseen[0], turns)
    score = subject.score_on(subject.unseen)
    return {k: Row(score(x), len(x.buffer), times[k] / times["float"]) for k, x in files.items()}
