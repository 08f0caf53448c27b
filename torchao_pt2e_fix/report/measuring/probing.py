"""Record the float range of each observed tensor, and calibrate the observers that need it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from ...calibrating import Calibration
from ...calibrating.masks import MASK
from ...calibrating.origins import is_finite
from ...observing.statistics import Range, calibrated_range, is_waiting_for_calibration
from .replica import Gate, Replica, seeded


class Probe:
    """Keeps two numbers about the values that it is shown."""

    def __init__(self) -> None:
        self.range: Range | None = None
        self.non_finite = False

    def see(self, value: object) -> None:
        if isinstance(value, torch.Tensor) and value.numel():
            finite = value.detach() if value.element_size() > 1 else value.float()
            if not is_finite(finite):
                self.non_finite, finite = True, finite[finite.isfinite()]
            if finite.numel():
                low, high = map(float, finite.aminmax())
                old = self.range or (low, high)
                self.range = min(low, old[0]), max(high, old[1])


def _calibrate(replica: Replica) -> None:
    """Give a scale to those of the replica's observers, which are copies, that have none yet."""
    observers = replica.observers()
    if any(map(calibrated_range, observers)):
        observers = set(filter(is_waiting_for_calibration, observers))
    for observer in observers:
        if enable := getattr(observer, "enable_observer", None):
            enable()
    if observers:
        with seeded(0):
            try:
                Calibration(replica.survey.model, observers).run(replica.batches)
            except Exception as error:  # The ranges are still worth having.
                replica.obstacle = f"the observers cannot be calibrated: {error!r}"


def probe(replica: Replica, calibrate: bool) -> dict[int, dict[str, Probe]]:
    """Run the batches in float. Returns the probes by group and by tensor."""
    probes: dict[int, dict[str, Probe]] = defaultdict(lambda: defaultdict(Probe))
    if calibrate:
        _calibrate(replica)

    def record(gate: Gate, value: Any) -> Any:
        if gate.is_first:
            span = calibrated_range(gate.observer) if gate.tensor in replica.masked else None
            is_floored = (
                span is not None
                and value.numel()
                and value.min() < 2 * span[0]
                and value.min() <= MASK
            )
            seen = value.clamp(min=span[0]) if span and is_floored else value
            probes[gate.group][gate.tensor.name].see(seen)
        return value

    for batch in replica.each_batch("Recording ranges", passes=1):
        replica.run(batch, record)
    return probes
