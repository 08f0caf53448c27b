"""Record the float range of each observed tensor, and calibrate the observers that need it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from ..grid import Range, calibrated_range, is_waiting_for_calibration
from .replica import Gate, Replica


class Probe:
    """Keeps two numbers about the values that it is shown."""

    def __init__(self) -> None:
        self.range: Range | None = None
        self.non_finite = False

    def see(self, value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.numel():
            finite = value.detach() if value.element_size() > 1 else value.float()
            if not (mask := finite.isfinite()).all():
                self.non_finite, finite = True, finite[mask]
            if finite.numel():
                low, high = map(float, finite.aminmax())
                old = self.range or (low, high)
                self.range = min(low, old[0]), max(high, old[1])


def probe(replica: Replica, calibrate: bool) -> dict[int, dict[str, Probe]]:
    """Run the batches in float. Returns the probes by group and by tensor.

    The replica's observers are copies. With `calibrate`, those that have no scale yet get one.
    """
    probes: dict[int, dict[str, Probe]] = defaultdict(lambda: defaultdict(Probe))
    observers = set(replica.survey.observers.values()) if calibrate else set()
    if any(map(calibrated_range, observers)):
        observers = set(filter(is_waiting_for_calibration, observers))
    for observer in observers:
        if hasattr(observer, "enable_observer"):
            observer.enable_observer()

    def record(gate: Gate, value: Any) -> Any:
        if gate.is_first:
            probes[gate.group][gate.tensor.name].see(value)
            if gate.observer in observers:
                try:
                    gate.observer(value)
                except Exception as error:  # The ranges are still worth having.
                    replica.obstacle = f"{gate.tensor.name} cannot be calibrated: {error!r}"
        return value

    for batch in replica.each_batch("Recording ranges", passes=1):
        replica.run(batch, record)
    return probes
