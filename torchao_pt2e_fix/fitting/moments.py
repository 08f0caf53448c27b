"""Run the batches in float, and sum the second moments of each layer's inputs.

No activation is held beyond its batch. If the moments of all layers would outweigh the model, the
layers take turns, and the batches are run once for each turn.
"""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.fx import Node

from ..graph.index import GraphIndex
from ..running.batches import Batches
from ..running.passes import Passes
from ..running.run import Run
from .gptq import Matrix, fit_matrix
from .holding_out import hold_out_pieces, sketch
from .layers import Weight, input_of

_WIDEST = 5000  # columns. A wider layer is fitted in blocks of columns, each on its own.
_PIECES = 4  # Each sample is sketched in so many pieces, along its positions.
_ROWS = 2048  # So many are multiplied at once.
_FREE_BYTES = 2**28  # Moments of this size, or of the weights' own, are summed in one turn.

_See = Callable[[Weight, Node, Tensor], None]  # gets a weight, a layer of it, and that one's input


def _blocks(weight: Weight) -> list[slice]:
    """Split the weight's columns into blocks of about equal width, none wider than `_WIDEST`."""
    columns = weight.as_matrix(weight.value).shape[-1]
    width = math.ceil(columns / math.ceil(columns / _WIDEST))
    return [slice(at, min(at + width, columns)) for at in range(0, columns, width)]


def _sketch_pieces(weight: Weight, layer: Node, x: Tensor) -> Tensor:
    """Sketch the mean of each piece of each sample, as (samples, pieces, projections)."""
    by_channel = weight.channels_second(layer, x).float().nan_to_num(0, 0, 0)
    return sketch(torch.nn.functional.adaptive_avg_pool1d(by_channel, _PIECES).mT)


class Moments:
    """The second moments of one weight's inputs, for each of its blocks of columns.

    The rows that `held_out` marks are summed apart, as `unseen`. They judge the fit.
    """

    def __init__(self, weight: Weight, held_out: Tensor) -> None:
        self.weight = weight
        self.blocks = _blocks(weight)
        self.held_out = held_out
        shapes = [(weight.groups, x.stop - x.start, x.stop - x.start) for x in self.blocks]
        self.seen = [torch.zeros(x, device=weight.value.device) for x in shapes]
        self.unseen = list(map(torch.zeros_like, self.seen))

    @property
    def can_be_judged(self) -> bool:
        return any(x.any() for x in self.seen) and any(x.any() for x in self.unseen)

    def add(self, layer: Node, x: Tensor) -> None:
        """Add the layer's next input. A row that holds an inf or a NaN is left out."""
        samples = self.weight.samples(layer, x)
        step = math.ceil(_ROWS * self.weight.width / math.prod(samples.shape[1:]))
        for some in samples.split(step):
            pieces = self.held_out[: len(some)]
            self.held_out = self.held_out[len(some) :]
            rows = self.weight.rows(layer, some.float())
            positions = rows.shape[1] // len(some)
            is_unseen = pieces[:, torch.arange(positions) * _PIECES // positions].flatten()
            is_unseen = is_unseen.to(x.device)
            is_finite = rows.sum((0, 2)).isfinite()
            for sums, chosen in ((self.seen, ~is_unseen), (self.unseen, is_unseen)):
                own = rows[:, chosen & is_finite]
                for block, total in zip(self.blocks, sums, strict=True):
                    total.baddbmm_(own[..., block].mT, own[..., block])

    def fit(self) -> Tensor:
        """Return the weight's fitted integers."""
        weight = self.weight
        grid = self.weight.grid
        parts = weight.value.float(), *grid.spread(weight.value.shape), grid.nearest(weight.value)
        matrix = Matrix(*map(weight.as_matrix, parts))
        integers = [
            fit_matrix(matrix.part(columns=block), seen, unseen, (grid.low, grid.high))
            for block, seen, unseen in zip(self.blocks, self.seen, self.unseen, strict=True)
        ]
        return weight.from_matrix(torch.cat(integers, -1)).to(torch.int16)


class _Pass(Run):
    """A float pass that shows the input of each layer with one of these weights to `see`."""

    def __init__(self, index: GraphIndex, weights: list[Weight], see: _See) -> None:
        super().__init__(index.model)
        self.weight_of = {layer: weight for weight in weights for layer in weight.layers}
        self.index = index
        self.see = see

    def run_node(self, node: Node) -> object:
        if node in self.weight_of and (x := self.env[input_of(node)]).numel():
            self.see(self.weight_of[node], node, x)
        return super().run_node(node)

    def run_all(self, batches: Batches) -> None:
        passes = Passes(self.index, batches)
        passes.run_each("Running the batches", functools.partial(passes.call, self.run))


def _turns(weights: list[Weight]) -> Iterator[list[Weight]]:
    """Split the weights into sets whose moments fit in memory together."""
    most = max(_FREE_BYTES, sum(weight.value.nbytes for weight in weights))
    turn = list[Weight]()
    held = 0
    for weight in weights:
        size = sum(2 * 4 * weight.groups * (x.stop - x.start) ** 2 for x in _blocks(weight))
        if turn and held + size > most:
            yield turn
            turn = []
            held = 0
        turn.append(weight)
        held += size
    if turn:
        yield turn


def sum_moments(index: GraphIndex, batches: Batches, weights: list[Weight]) -> Iterator[Moments]:
    """Yield the moments of each weight, in order. Each is freed once the caller lets go of it."""
    sketches: dict[Weight, list[Tensor]] = {weight: [] for weight in weights}
    waiting: dict[Weight, Moments] = {}

    def add_sketch(weight: Weight, layer: Node, x: Tensor) -> None:
        sketches[weight].append(_sketch_pieces(weight, layer, x))

    _Pass(index, weights, add_sketch).run_all(batches)
    for turn in _turns(weights):
        for weight in turn:
            own = sketches[weight]
            waiting[weight] = Moments(weight, hold_out_pieces(torch.cat(own)) if own else Tensor())
        _Pass(index, turn, lambda weight, *given: waiting[weight].add(*given)).run_all(batches)
        yield from map(waiting.pop, turn)
