"""Order the cures by the noise that each removes, for what it costs. This decides nothing.

To stop rounding a group's tensors, all ops that make or read them must have the cure, each with its
fused kernel. A cure's *price* is the share by which it grows the plain model's weights, plus the
share of the model's work that it takes out of the narrow kernels.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Node

from ..report.measuring import noise_shares
from ..report.prepared_graph import PreparedGraph
from ..report.running.replica import Replica
from ..sites import op_of
from .costs import Layer, entries_of, layers_of
from .records import Recipe

# Moving one entry of a tensor takes a CPU or an NPU about as long as so many int8 multiply-adds.
_WORK_OF_AN_ENTRY = 32
_FLOAT_BITS = torch.finfo(torch.float32).bits


class Cure(NamedTuple):
    """What it takes to remove the noise of one group."""

    kernels: frozenset[Recipe]  # each is a fused kernel, or an op that is in none
    noise: float


@dataclass(frozen=True)
class CureOrder:
    prices: dict[Recipe, float]  # of each kernel, in graph order
    cures: list[Cure]
    layers: set[Recipe] = field(default_factory=set)  # the kernels with a narrow conv or linear
    obstacle: str | None = None  # why the noise is not known

    def kernels_in(self, recipe: Iterable[str]) -> list[Recipe]:
        names = set(recipe)
        return [kernel for kernel in self.prices if kernel[0] in names]

    def price(self, recipe: Iterable[str]) -> float:
        return sum(self.prices[kernel] for kernel in self.kernels_in(recipe))

    def noise_left(self, recipe: Iterable[str]) -> float:
        cured = set(self.kernels_in(recipe))
        return sum(cure.noise for cure in self.cures if not cure.kernels <= cured)

    def steps(self, without: Iterable[Recipe] = ()) -> list[Recipe]:
        """The ops to add in turn, but for these kernels. Curing everything is no success, so the
        layer whose turn comes last is left out too."""
        without = set(without)
        cures = [cure for cure in self.cures if without.isdisjoint(cure.kernels)]
        order = _greedy_order(cures, self.prices)
        kernels = [kernel for step in order for kernel in step]
        if kernels and self.layers <= set(kernels):
            spared = [x for x in kernels if x in self.layers or not self.layers][-1]
            order = [[x for x in step if x != spared] for step in order]
        return [tuple(name for kernel in step for name in kernel) for step in order if step]


def _greedy_order(cures: list[Cure], prices: Mapping[Recipe, float]) -> list[list[Recipe]]:
    """Take the cure with the most gain for what it adds to the price, again and again.

    Its gain includes each other cure that it completes, such as that of a layer's weight.
    """
    position = {kernel: at for at, kernel in enumerate(prices)}
    lacking = {at: set(cure.kernels) for at, cure in enumerate(cures)}
    needed_by = defaultdict(set)
    for at, cure in enumerate(cures):
        for kernel in cure.kernels:
            needed_by[kernel].add(at)

    def neighbours(at: int) -> set[int]:
        return set().union(*(needed_by[kernel] for kernel in lacking[at]))

    def gain_for_price(at: int) -> float:
        gain = math.fsum(cures[x].noise for x in neighbours(at) if lacking[x] <= lacking[at])
        return gain / math.fsum(prices[kernel] for kernel in lacking[at])

    order, merits = [], {at: gain_for_price(at) for at in lacking}
    while merits:
        best = max(merits, key=merits.__getitem__)
        step, touched = set(lacking[best]), neighbours(best)
        order.append(sorted(step, key=position.__getitem__))
        for at in touched:
            lacking[at] -= step
            if not lacking[at]:
                del merits[at]
        for at in set[int]().union(*map(neighbours, touched)):
            merits[at] = gain_for_price(at)
    return order


def _prices(
    ops: Iterable[Node], layers: dict[Node, Layer], wide: Mapping[str, Layer] | None, size: int
) -> dict[Node, float]:
    """`wide` has the layers with all ops wide, or is None if the cure is float."""
    work, added_bytes = {}, defaultdict[Node, float](float)
    for op in ops:
        work[op] = _WORK_OF_AN_ENTRY * entries_of(op)
        if (layer := layers.get(op)) and layer.is_narrow:
            bits = _FLOAT_BITS if wide is None else wide.get(op.name, layer).bits
            added_bytes[op] = layer.weights * max(bits - layer.bits, 0) / 8
            work[op] += layer.multiply_adds
    total_work = sum(work.values())
    return {op: added_bytes[op] / max(size, 1) + work[op] / total_work for op in work}


def _ops_of_groups(prepared: PreparedGraph) -> dict[int, set[Node]]:
    """A weight takes the cure of its readers by itself, so a recipe need not name it."""
    groups = defaultdict(set)
    for site, group in prepared.grouping.group_of.items():
        groups[group].add(op_of(site))
    return {k: {op for op in ops if op.op != "get_attr"} or ops for k, ops in groups.items()}


def rank(replica: Replica, wide: Mapping[str, Layer] | None, size: int) -> CureOrder:
    """`replica` is of the plain model, whose weights take `size` bytes."""
    prepared, layers = replica.prepared, layers_of(replica.prepared.model)
    shares, ops_of = noise_shares(replica), _ops_of_groups(prepared)
    whole = {op: sorted(prepared.kernels.whole([op])) for ops in ops_of.values() for op in ops}
    price_of = _prices({x for members in whole.values() for x in members}, layers, wide, size)
    address = prepared.names.portable
    kernel_of = {op: tuple(address(x.name) for x in members) for op, members in whole.items()}
    return CureOrder(
        prices={kernel_of[op]: sum(price_of[x] for x in whole[op]) for op in sorted(whole)},
        cures=[
            Cure(frozenset(kernel_of[op] for op in ops), shares.get(group, 0) if shares else 1)
            for group, ops in ops_of.items()
        ],
        layers={kernel_of[op] for op in whole if op in layers and layers[op].is_narrow},
        obstacle=replica.obstacle,
    )
