"""While `calibrate` runs, a gate stands in the place of each call of an observer."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Node

from ..compat.names import DerivedObserverOrFakeQuantize, pt2e
from ..compat.observers import behaves_as_torchaos, restorer
from ..observing.statistics import inner, is_waiting_for_calibration
from .floors import Floors
from .origins import is_finite

_TAKES_EXTREMES = (pt2e.MinMaxObserver, pt2e.PerChannelMinMaxObserver)
_AVERAGES = (pt2e.MovingAverageMinMaxObserver, pt2e.MovingAveragePerChannelMinMaxObserver)
_HAS_NO_STATE = (pt2e.PlaceholderObserver, pt2e.FixedQParamsObserver, DerivedObserverOrFakeQuantize)


class NotFinite(Exception):
    def __init__(self, tensor: Node) -> None:
        self.tensor = tensor


class Turn:
    """One batch: its masks, the looks that wait for its end, and how to undo it."""

    def __init__(self, floors: Floors, observes: bool = True) -> None:
        self.floors, self.observes = floors, observes
        self.waiting: list[Callable[[], object]] = []
        self.undo: dict[torch.nn.Module, Callable[[], None]] = {}


def one_look_is_enough(observer: torch.nn.Module, is_alone: bool) -> bool:
    """Whether a second look at a constant would change neither the observer nor its result.

    The observer `is_alone` if it sees no other tensor. A histogram counts every look.
    """
    keeper = inner(observer)
    if keeper is not observer and not (is_alone and behaves_as_torchaos(observer)):
        return False
    if type(keeper) in _AVERAGES:
        return is_alone and is_waiting_for_calibration(observer)
    return type(keeper) in (*_TAKES_EXTREMES, *_HAS_NO_STATE)


class ObserverGate(torch.nn.Module):
    """With no `observer`, it only passes the tensor on."""

    turn: Turn

    def __init__(
        self, tensor: Node, observer: torch.nn.Module | None, is_constant: bool, once: bool
    ) -> None:
        super().__init__()
        self.tensor, self.observer, self.is_constant, self.once = (
            tensor,
            observer,
            is_constant,
            once,
        )
        self.result: torch.Tensor | None = None  # of the one look
        self.is_checked = False

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        if self.result is not None:
            return self.result
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return self._look(value)
        floors = self.turn.floors
        if (masked := floors.masked(self.tensor, value)) is None:
            result = self._look(value)
            self.result = result if self.once else None
            return result
        if floors.must_wait(self.tensor, masked):
            kept = value.clone()  # The model may yet write to it.
            self.turn.waiting.append(lambda: self._look(floors.raised(self.tensor, kept, masked)))
            return value
        return self._look(floors.raised(self.tensor, value, masked))

    def _look(self, value: torch.Tensor) -> torch.Tensor:
        if self.observer is None or not self.turn.observes:
            return value
        if not self.is_checked and not is_finite(value):
            raise NotFinite(self.tensor)
        self.is_checked = self.is_constant
        if self.observer not in self.turn.undo:
            self.turn.undo[self.observer] = restorer(self.observer)
        if isinstance(inner(self.observer), pt2e.HistogramObserver) and value.element_size() == 2:
            # In half precision, a bin stops counting after a few hundred.
            result = self.observer(value.float())
            return value if inner(self.observer) is self.observer else result.to(value.dtype)
        return self.observer(value)
