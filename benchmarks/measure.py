"""How the speed benchmark takes a time or a peak of memory."""

from __future__ import annotations

import gc
import math
import resource
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch.fx import GraphModule

from harness.judges.fingerprint import describe, differing_parts
from harness.judges.sides import PREPARE, our_prepare
from torchao_pt2e_fix.graph.collector import collector_paused
from torchao_pt2e_fix.observing.observers import create_observer
from torchao_pt2e_fix.sharing.annotations import read_specs
from torchao_pt2e_fix.sharing.groups import group_sites
from torchao_pt2e_fix.sharing.implicit import Rule
from torchao_pt2e_fix.sharing.resolution import resolve

from .workloads import SHAPES

Build = Callable[[], GraphModule]
Key = TypeVar("Key")


class Schedule(NamedTuple):
    """How often each thing is timed."""

    turns: int
    seconds_a_turn: float = 3  # of CPU time, with the untimed work of building each graph

    def in_short_turns(self) -> Schedule:
        """Ten times the turns, of one run each, if the runs are repeated at all."""
        return Schedule(self.turns * 10, 0) if self.seconds_a_turn else self

    def mean_seconds(self, runs: Mapping[Key, Callable[[], float]]) -> dict[Key, float]:
        """The mean of the times that each run gives. They take turns, and a short one repeats.

        A shared machine's speed can double from one second to the next. The best time would then
        flatter the shorter run, which alone can fit into a fast spell.
        """
        times: dict[Key, list[float]] = {key: [] for key in runs}
        for _ in range(self.turns):
            for key, run in runs.items():
                end, turn = time.process_time() + self.seconds_a_turn, [run()]
                while time.process_time() < end:
                    turn.append(run())
                times[key].append(statistics.fmean(turn))
        return {key: statistics.fmean(seconds) for key, seconds in times.items()}


ONCE = Schedule(1, 0)


def cpu_seconds(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """The collector runs as usual, but leaves out the objects that were there before."""
    gc.collect()
    gc.freeze()
    try:
        start = time.process_time()
        result = function(*args)
        return time.process_time() - start, result
    finally:
        gc.unfreeze()


def exponent(points: dict[int, float]) -> float:
    """The slope of a log-log fit."""
    logs = [[math.log(max(value, 1e-9)) for value in axis] for axis in (points, points.values())]
    return statistics.linear_regression(*logs).slope


def _floor(build: Build) -> float:
    """The time to construct each observer and one `GraphModule` of the prepared graph."""
    model, observers = build(), dict[Any, Any]()
    grouping = group_sites(resolve(read_specs(model)), Rule())
    prepared = our_prepare(model, {}, False, lambda _, made: observers.update(made))
    specs = list(map(grouping.spec, grouping.owners))

    @collector_paused()  # as in ours
    def work() -> Any:
        made = [create_observer(spec, observers, False) for spec in specs]
        return made, GraphModule(prepared, prepared.graph)

    return cpu_seconds(work)[0]


class Contest:
    """Times the sides on new graphs of one kind, and holds our graph to stock's."""

    def __init__(self, build: Build, sides: list[str]) -> None:
        self.build = build
        self.runs = {side: partial(self._seconds, side) for side in sides}
        self.results: dict[str, Any] = {}

    def _seconds(self, side: str) -> float:
        if side == "floor":
            return _floor(self.build)
        seconds, prepared = cpu_seconds(PREPARE[side], self.build(), {}, False)
        if "stock" in self.runs and side not in self.results:
            self.results[side] = describe(prepared)
            if len(self.results) == 2 and (parts := differing_parts(*self.results.values())):
                raise AssertionError(f"stock and ours give different graphs, in {parts}")
        return seconds


def peak_megabytes(side: str, model: GraphModule) -> float:
    """The most that Python has allocated at once inside `prepare`."""
    gc.collect()
    tracemalloc.start()
    try:
        PREPARE[side](model, {}, False)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def huge(shape: str, ops: int) -> dict[str, float]:
    """To be run in a new process: the time, and the resident peak of the whole process."""
    seconds, _ = cpu_seconds(our_prepare, SHAPES[shape](ops), {}, False)
    unit = 1 if sys.platform == "darwin" else 1024
    return {
        "ours": seconds,
        "gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9,
    }
