"""Find the floor to which an observer's tensor can be clipped with no change to any softmax.

    entries       -1e4   -1e4   -3.1   0.4   2.0
    kept                        [-3.1 ..... 2.0]     with zero, which every range holds
    floor                 -20                        so far below the kept that softmax gives 0

What a floor raises must be a mask by `masks.py`, at twice the floor's depth. It must also be
*sound* on the batch's real values: the region is run again with the tensor clipped, and each row's
softmax is the same to within `TOLERANCE`. Or else it goes deeper, until nothing is left to raise.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from torch.fx import Node

from ..graph import ops
from ..graph.constants import run_op
from ..graph.index import GraphIndex
from ..observing.statistics import Range, is_finite, levels_of
from ..running.batches import Arguments
from ..running.run import Run
from ..running.state import StateRestorer
from .masks import TOLERANCE, lowest_not_apart, masking_depth
from .regions import Region, find_regions

_DEEPER = 1.5  # each try after an unsound one

Floors: TypeAlias = dict[Node, float]  # by the node that calls the observer
Operands: TypeAlias = Mapping[Node, Mapping[Node, torch.Tensor]]  # what each op was given


def lowest_needed(
    value: torch.Tensor,
    kept: Range,
    least_depth: float,
    rounding_margin: Callable[[Range], float],
    is_sound: Callable[[float], bool],
) -> tuple[float | None, Range]:
    """Return the floor of `value` or None, and the range of the entries that must be `kept`.

    The floor lies below a sound one by `rounding_margin`, which allows for the quantization error.
    """
    least, greatest = map(float, value.aminmax())
    if not greatest < math.inf:
        return None, kept
    low, high = kept[0], max(kept[1], greatest)
    limit = torch.finfo(value.dtype).min
    tried = least_depth
    while True:
        # If the data decide how deep it must be, it gets one more step, to spare for other data.
        with_spare = tried if tried == least_depth else tried * _DEEPER
        depth = with_spare + rounding_margin((low, high))
        floor = low - depth
        has_entries_below = max(least, limit) < floor
        if not has_entries_below:  # No floor is needed, and all finite entries are kept.
            if least > -math.inf:
                low = min(low, least)
            return None, (low, high)
        lowest_near = lowest_not_apart(value, (low, high), 2 * depth)
        if lowest_near < low:  # Those entries lie too near to be a mask. Keep them, and restart.
            low = lowest_near
            tried = least_depth
        elif is_sound(low - tried):
            return floor, (low, high)
        else:
            tried *= _DEEPER


class _ClippingTest:
    """One softmax on one batch, and what clipping would do to it."""

    def __init__(self, region: Region, operands: Operands) -> None:
        self.region = region
        self.operands = operands
        self.axis = region.softmax.axis
        self.given = operands[region.softmax.readers[0]]
        self.operand: torch.Tensor = self.given[region.softmax.operand]

    @functools.cached_property
    def _others(self) -> torch.Tensor | int:
        return self.region.softmax.other_scores(self.given)

    def _rows(self, operand: torch.Tensor) -> torch.Tensor:
        return torch.atleast_1d(operand.float() + self._others).movedim(self.axis, -1)

    @functools.cached_property
    def _scores(self) -> torch.Tensor:
        return self._rows(self.operand)

    @functools.cached_property
    def _peaks(self) -> torch.Tensor:
        return self._scores.amax(-1, keepdim=True)

    @functools.cached_property
    def _weights(self) -> torch.Tensor:
        return (self._scores - self._peaks).exp_()

    @property
    def depth(self) -> float:
        return masking_depth(torch.atleast_1d(self.operand).shape[self.axis])

    def rounding_margin(self, gain: float, levels: int, kept: Range) -> float:
        """Return two quantization steps of the tensor or of the scores, whichever are coarser."""
        top = abs(float(self._peaks.nan_to_num(0, 0, 0).max()))
        return 2 * max(kept[1] - kept[0], top / gain) / levels

    def clipped(self, floors: Floors) -> torch.Tensor:
        """Run the region again with these floors, and return what the softmax would get."""
        changed: dict[Node, torch.Tensor] = {}
        for step in self.region.steps:
            given = self.operands[step]
            is_affected = step in floors or not changed.keys().isdisjoint(given)
            if not is_affected:
                continue
            values = {x: changed.get(x, value) for x, value in given.items()}
            if step in self.region.gains:  # It calls an observer.
                (value,) = values.values()
                changed[step] = value.clamp(min=floors[step]) if step in floors else value
            else:
                for written in ops.written_operands(step):  # The next test needs it unchanged.
                    values[written] = values[written].clone()
                changed[step] = run_op(step, values)
        return changed.get(self.region.softmax.operand, self.operand)

    def is_sound(self, floors: Floors, levels: int) -> bool:
        """Whether each row of the softmax keeps its weights with these floors.

        Its scores must keep their level too, since later observers see what we pass on.
        """
        weights = (self._rows(self.clipped(floors)) - self._peaks).exp_()
        change = weights.sub_(self._weights).abs_().sum(-1)
        is_kept = change <= TOLERANCE * self._weights.sum(-1)
        return bool(is_kept.all()) or self._are_blank(self._scores[~is_kept], levels)

    def is_sound_alone(self, node: Node, levels: int, floor: float) -> bool:
        return self.is_sound({node: floor}, levels)

    def _are_blank(self, rows: torch.Tensor, levels: int) -> bool:
        """Whether these rows have nothing to lose, as the rows of padding that are all masked.

        Either all their entries are equal, or the unclipped range would ruin them too: one of its
        steps is deeper than a mask, and holds the row's two best, over a step below the top.
        """
        rows = rows[rows.amax(-1) > rows.amin(-1)]
        if not len(rows):
            return True
        low, high = map(float, self._scores.nan_to_num(0, 0, 0).aminmax())
        step = (max(high, 0) - min(low, 0)) / levels
        best, second = rows.topk(2).values.unbind(-1)
        lies_below_the_top = best < high - step
        has_two_best_in_a_step = best - second < step
        return step > self.depth and bool((lies_below_the_top & has_two_best_in_a_step).all())


class FloorFinder:
    """Finds the floors for each batch. It remembers what each observer had to keep before."""

    def __init__(self, index: GraphIndex, restorer: StateRestorer) -> None:
        self.index = index
        self.restorer = restorer
        self.regions = {x.softmax.readers[0]: x for x in find_regions(index)}
        self.candidates = {node for region in self.regions.values() for node in region.gains}
        self.last_region: dict[Node, Node] = {}  # the last softmax that needs each op's operands
        for softmax, region in self.regions.items():
            self.last_region |= dict.fromkeys([*region.steps, softmax], softmax)
        self.written = {x for storage in index.storages for x in storage.tensors}
        self.kept: dict[Node, Range] = dict.fromkeys(self.candidates, (0.0, 0.0))

    def floors_for(self, arguments: Arguments) -> Floors:
        """Run the batch in float, and return the floor of each observer call that sees a mask."""
        if not self.regions:
            return {}
        search = _FloorPass(self)
        with self.restorer.undone(arguments) as inputs:
            search.run(*inputs)
        return {node: floor for node, floor in search.floors.items() if floor > -math.inf}

    def decide(self, test: _ClippingTest) -> Floors:
        """Return the floors that this softmax allows. They are sound alone and together."""
        floors: Floors = {}
        finest = 0
        for node, gain in test.region.gains.items():
            (value,) = test.operands[node].values()
            if not value.is_floating_point() or not value.numel() or value.is_meta:
                continue
            levels = levels_of(self.index.observer_at[node])
            is_sound = functools.partial(test.is_sound_alone, node, levels)
            margin = functools.partial(test.rounding_margin, gain, levels)
            depth = test.depth / gain
            floor, self.kept[node] = lowest_needed(value, self.kept[node], depth, margin, is_sound)
            if floor is not None:
                floors[node] = floor
                finest = max(finest, levels)
        are_sound_together = len(floors) < 2 or test.is_sound(floors, finest)
        return floors if are_sound_together else {}


class _FloorPass(Run):
    """A float pass that stops at each softmax. A mask of several layers gets its lowest floor."""

    def __init__(self, finder: FloorFinder) -> None:
        super().__init__(finder.index.model)
        self.finder = finder
        self.operands: dict[Node, dict[Node, torch.Tensor]] = {}
        self.floors: Floors = {}

    def _value_before_writes(self, node: Node) -> torch.Tensor:
        is_written = self.finder.index.tensor(node) in self.finder.written
        return self.env[node].clone() if is_written else self.env[node]

    def _decide_at(self, softmax: Node, region: Region) -> None:
        test = _ClippingTest(region, self.operands)
        floors = self.finder.decide(test) if test.operand.numel() else {}
        for call in region.gains:
            # A softmax that allows no floor gives -inf, which no later one can raise.
            floor = floors.get(call, -math.inf)
            self.floors[call] = min(floor, self.floors.get(call, math.inf))
        if test.operand.is_floating_point() and not is_finite(test.operand):
            # A row of nothing but -inf would give the later layers a NaN.
            self.env[region.softmax.operand] = test.clipped(floors)
        for step in (*region.steps, softmax):
            if self.finder.last_region[step] is softmax:
                del self.operands[step]

    def run_node(self, node: Node) -> object:
        if node in self.finder.last_region:
            self.operands[node] = {x: self._value_before_writes(x) for x in node.all_input_nodes}
        if region := self.finder.regions.get(node):
            self._decide_at(node, region)
        return super().run_node(node)
