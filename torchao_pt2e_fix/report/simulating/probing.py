"""Record the float range of each observed tensor."""

import math
from collections import defaultdict
from typing import TypeAlias

import torch

from ...calibrating import Calibration
from ...calibrating.feeder import clamp_to_finite
from ...calibrating.floors import FloorFinder
from ...calibrating.masks import is_drowned_by_a_mask
from ...graph.constants import independent_of_inputs
from ...observing.statistics import (
    Range,
    calibrated_range,
    is_finite,
    is_waiting_for_calibration,
    levels_of,
    non_finite_in,
)
from ...running.state import random_state_restored
from .replica import Gate, Replica


class RangeRecorder:
    """Keeps the range of the values that it is shown."""

    def __init__(self) -> None:
        self.range: Range | None = None
        self.non_finite: set[str] = set()  # of "-inf", "inf" and "NaN"
        self.is_drowned = False  # by a mask

    def see(self, value: object, levels: int) -> None:
        if not isinstance(value, torch.Tensor) or not value.numel():
            return
        value = value.detach() if value.element_size() > 1 else value.float()
        low, high = map(float, value.aminmax())
        if not math.isfinite(high - low):
            self.non_finite |= non_finite_in(value)
            value = value[value.isfinite()]
            if not value.numel():
                return
            low, high = map(float, value.aminmax())
        old = self.range or (low, high)
        self.range = min(low, old[0]), max(high, old[1])
        if min(abs(low), abs(high)) * levels < max(-low, high):  # A fill may have either sign.
            self.is_drowned |= is_drowned_by_a_mask(value if -low > high else -value, levels)


Ranges: TypeAlias = dict[int, dict[str, RangeRecorder]]  # by group and by tensor


def _calibrate_if_new(replica: Replica) -> None:
    """Calibrate the replica on the batches, if the model has seen no data at all."""
    observers = replica.observers()
    if any(map(calibrated_range, observers)) or not any(map(is_waiting_for_calibration, observers)):
        return
    for observer in observers:
        if enable := getattr(observer, "enable_observer", None):
            enable()
    replica.was_uncalibrated = True
    with random_state_restored(seed=0):
        try:
            Calibration(replica.prepared.model, replica.batches).run()
        except Exception as error:  # An observer of any class may fail. A finding tells.
            replica.obstacle = f"the observers cannot be calibrated: {error!r}"


def record_ranges(replica: Replica, calibrate: bool) -> Ranges:
    """Run the batches in float, and return each observed tensor's range."""
    ranges: Ranges = defaultdict(lambda: defaultdict(RangeRecorder))
    if calibrate:
        _calibrate_if_new(replica)
    index = replica.prepared.index
    floors = replica.floors
    finder = FloorFinder(index, replica.restorer)
    constants = independent_of_inputs(index)

    def find_floors(*arguments: object) -> object:
        for call, floor in finder.floors_for(arguments).items():
            floors[call] = min(floor, floors.get(call, 0))
        return replica.model(*arguments)

    def record(gate: Gate, value: torch.Tensor) -> torch.Tensor:
        seen = value
        if gate.call in floors and (span := calibrated_range(gate.observer)):
            value = seen = value.clamp(min=min(span[0], floors[gate.call]))  # as its range would
        elif gate.tensor in constants and not is_finite(value):
            span = calibrated_range(gate.observer)
            if span and all(map(math.isfinite, span)):
                seen = clamp_to_finite(value)  # Calibration has met the same, and left it out.
        if gate.is_first:
            ranges[gate.group][gate.tensor.name].see(seen, levels_of(gate.observer))
        return value

    for batch in replica.each_batch("Recording ranges", passes=1):
        replica.run(batch, record, runner=find_floors)
    return ranges
