"""How the speed benchmark takes a time or a peak of memory."""

from __future__ import annotations

import gc
import math
import resource
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from harness.fingerprint import describe, differing_parts
from harness.sides import PREPARE, our_prepare
from torchao_pt2e_fix.collector import collector_paused
from torchao_pt2e_fix.observing.observers import create_observer
from torchao_pt2e_fix.sharing.annotations import read_specs
from torchao_pt2e_fix.sharing.groups import group_sites
from torchao_pt2e_fix.sharing.implicit import Rule
from torchao_pt2e_fix.sharing.resolution import resolve

from .workloads import SHAPES

Build = Callable[[], GraphModule]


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
    """The time to make the observers and to build one `GraphModule` of the prepared graph."""
    model, observers = build(), dict[Any, Any]()
    grouping = group_sites(resolve(read_specs(model)), Rule())
    prepared = our_prepare(model, {}, False, lambda _, made: observers.update(made))
    specs = list(map(grouping.spec, grouping.owners))

    @collector_paused()  # as in ours
    def work() -> Any:
        made = [create_observer(spec, observers, False) for spec in specs]
        return made, GraphModule(prepared, prepared.graph)

    return cpu_seconds(work)[0]


def compare(build: Build, sides: list[str], repeats: int) -> dict[str, float]:
    """Each side's best time, taking turns. Raises if stock and ours give different graphs."""
    times: dict[str, list[float]] = {side: [] for side in sides}
    results = {}
    for _ in range(repeats):
        for side in sides:
            if side == "floor":
                times[side].append(_floor(build))
                continue
            seconds, prepared = cpu_seconds(PREPARE[side], build(), {}, False)
            times[side].append(seconds)
            if "stock" in sides and side not in results:
                results[side] = describe(prepared)
    if results and (parts := differing_parts(results["stock"], results["ours"])):
        raise AssertionError(f"stock and ours give different graphs; they differ in {parts}")
    return {side: min(seconds) for side, seconds in times.items()}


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
