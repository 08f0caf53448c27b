"""Order the remedies by the noise that each removes for its price. This decides nothing.

A remedy is to keep some ops in float, or to widen them. To remove one group's noise, all ops that
make or read its tensors must be treated, each with its fused kernel.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from torch.fx import Node

from ...sites import op_of
from ..prepared_graph import PreparedGraph

Recipe: TypeAlias = tuple[str, ...]  # the names of the ops to remedy


class Remedy(NamedTuple):
    """What it takes to remove the noise of one group."""

    kernels: frozenset[Recipe]  # each is a fused kernel, or an op that is in none
    noise: float


@dataclass(frozen=True)
class RemedyOrder:
    prices: dict[Recipe, float]  # of each kernel, in graph order
    remedies: list[Remedy]
    layers: set[Recipe] | None = None  # the kernels with a conv or linear, if one must stay narrow

    def kernels_in(self, recipe: Iterable[str]) -> list[Recipe]:
        names = set(recipe)
        return [kernel for kernel in self.prices if kernel[0] in names]

    def price(self, recipe: Iterable[str]) -> float:
        return sum(self.prices[kernel] for kernel in self.kernels_in(recipe))

    def noise_left(self, recipe: Iterable[str]) -> float:
        treated = set(self.kernels_in(recipe))
        return sum(remedy.noise for remedy in self.remedies if not remedy.kernels <= treated)

    def steps(self, without: Iterable[Recipe] = ()) -> list[Recipe]:
        """Return the sets of ops to add in turn, best first, leaving out the kernels in `without`.

        If one of `layers` must stay as it is, that is the one whose turn would come last.
        """
        without = set(without)
        remedies = [remedy for remedy in self.remedies if without.isdisjoint(remedy.kernels)]
        order = _greedy_order(remedies, self.prices)
        kernels = [kernel for step in order for kernel in step]
        if kernels and self.layers is not None and self.layers <= set(kernels):
            spared = [x for x in kernels if x in self.layers or not self.layers][-1]
            for step in order:
                if spared in step:
                    step.remove(spared)
        return [tuple(itertools.chain.from_iterable(step)) for step in order if step]


def _greedy_order(remedies: list[Remedy], prices: Mapping[Recipe, float]) -> list[list[Recipe]]:
    """Take the remedy with the most gain for what it adds to the price, again and again.

    Its gain includes each other remedy that it completes, such as that of a layer's weight.
    """
    position = {kernel: at for at, kernel in enumerate(prices)}
    lacking = {at: set(remedy.kernels) for at, remedy in enumerate(remedies)}
    needed_by = defaultdict(set)
    for at, remedy in enumerate(remedies):
        for kernel in remedy.kernels:
            needed_by[kernel].add(at)

    def neighbours(at: int) -> set[int]:
        return set().union(*(needed_by[kernel] for kernel in lacking[at]))

    def gain_for_price(at: int) -> float:
        gain = math.fsum(remedies[x].noise for x in neighbours(at) if lacking[x] <= lacking[at])
        return gain / math.fsum(prices[kernel] for kernel in lacking[at])

    order = []
    merits = {at: gain_for_price(at) for at in lacking}
    while merits:
        best = max(merits, key=merits.__getitem__)
        step = set(lacking[best])
        touched = neighbours(best)
        order.append(sorted(step, key=position.__getitem__))
        # The kernels just taken are free for the other remedies. Only those that share a kernel
        # with one of them can have a new merit.
        for at in touched:
            lacking[at] -= step
            if not lacking[at]:
                del merits[at]
        for at in set[int]().union(*map(neighbours, touched)):
            merits[at] = gain_for_price(at)
    return order


def _ops_of_groups(prepared: PreparedGraph) -> dict[int, set[Node]]:
    """Return the ops of each group. A weight follows its readers, so a recipe need not name it."""
    groups = defaultdict(set)
    for site, group in prepared.grouping.group_of.items():
        groups[group].add(op_of(site))
    for group, ops in groups.items():
        calls = {op for op in ops if op.op != "get_attr"}
        groups[group] = calls or ops
    return dict(groups)


def order_remedies(
    prepared: PreparedGraph,
    noise: Mapping[int, float],
    prices: Callable[[set[Node]], Mapping[Node, float]],
    layers: set[Node] | None,
    name: Callable[[str], str] = str,
) -> RemedyOrder:
    """Return a remedy for each group in `noise`. `name` turns a node's name into an entry."""
    ops_of = {group: ops for group, ops in _ops_of_groups(prepared).items() if group in noise}
    whole = {op: sorted(prepared.kernels.whole([op])) for ops in ops_of.values() for op in ops}
    price_of = prices({x for members in whole.values() for x in members})
    kernel_of = {}
    kernel_prices = {}
    for op in sorted(whole):
        kernel_of[op] = tuple(name(member.name) for member in whole[op])
        kernel_prices[kernel_of[op]] = sum(price_of[member] for member in whole[op])
    remedies = []
    for group, ops in ops_of.items():
        remedies.append(Remedy(frozenset(kernel_of[op] for op in ops), noise[group]))
    return RemedyOrder(
        prices=kernel_prices,
        remedies=remedies,
        layers=None if layers is None else {kernel_of[op] for op in layers.intersection(whole)},
    )
