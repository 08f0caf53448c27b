"""Run the batches in float, and sum the second moments of each layer's inputs.

No activation is held beyond its batch. If the moments of all layers would outweigh the model, the
layers take turns, and the batches are run once for each turn.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Node

from ..calibrating.batches import Batches
from ..calibrating.runs import Run, StateRestorer, random_state_restored
from ..graph.index import GraphIndex
from .gptq import Matrix, fit_matrix
from .layers import Weight, input_of

_WIDEST = 5000  # columns. A wider layer is fitted in blocks of columns, each on its own.
_HELD_OUT = 4  # One sample in so many judges the damping.
_ROWS = 2048  # So many are multiplied at once.
_FREE_BYTES = 2**28  # Moments of this size, or of the weights' own, are summed in one turn.


def _blocks(weight: Weight) -> list[slice]:
    columns = weight.as_matrix(weight.value).shape[-1]
    width = math.ceil(columns / math.ceil(columns / _WIDEST))
    return [slice(at, min(at + width, columns)) for at in range(0, columns, width)]


class Moments:
    """Those of one weight, for each of its blocks. Some samples are kept apart, as `unseen`."""

    def __init__(self, weight: Weight) -> None:
        self.weight, self.blocks, self.samples = weight, _blocks(weight), 0
        shapes = [(weight.groups, x.stop - x.start, x.stop - x.start) for x in self.blocks]
        self.seen = [torch.zeros(x, device=weight.value.device) for x in shapes]
        self.unseen = list(map(torch.zeros_like, self.seen))

    def add(self, layer: Node, x: Tensor) -> None:
        samples = self.weight.samples(layer, x)
        numbers = torch.arange(self.samples, self.samples + len(samples), device=x.device)
        is_unseen, self.samples = numbers % _HELD_OUT == 1, self.samples + len(samples)
        rows_each = math.prod(samples.shape[1:]) // self.weight.width
        for sums, chosen in ((self.seen, ~is_unseen), (self.unseen, is_unseen)):
            for some in samples[chosen].split(math.ceil(_ROWS / rows_each)):
                rows = self.weight.rows(layer, some.float())
                for block, total in zip(self.blocks, sums, strict=True):
                    total.baddbmm_(rows[..., block].mT, rows[..., block])

    def fit(self) -> Tensor:
        """The weight's integers."""
        weight, grid = self.weight, self.weight.grid
        parts = weight.value.float(), *grid.spread(weight.value.shape), grid.nearest(weight.value)
        matrix = Matrix(*map(weight.as_matrix, parts))
        integers = [
            fit_matrix(matrix.part(columns=block), seen, unseen, (grid.low, grid.high))
            for block, seen, unseen in zip(self.blocks, self.seen, self.unseen, strict=True)
        ]
        return weight.from_matrix(torch.cat(integers, -1)).to(torch.int16)


class _Pass(Run):
    def __init__(self, index: GraphIndex, turn: list[Moments]) -> None:
        super().__init__(index.model)
        self.moments_of = {layer: moments for moments in turn for layer in moments.weight.layers}

    def run_node(self, node: Node) -> object:
        if node in self.moments_of and (x := self.env[input_of(node)]).numel():
            self.moments_of[node].add(node, x)
        return super().run_node(node)


def _turns(weights: list[Weight]) -> Iterator[list[Weight]]:
    most = max(_FREE_BYTES, sum(weight.value.nbytes for weight in weights))
    turn, held = list[Weight](), 0
    for weight in weights:
        size = sum(2 * 4 * weight.groups * (x.stop - x.start) ** 2 for x in _blocks(weight))
        if turn and held + size > most:
            yield turn
            turn, held = [], 0
        turn.append(weight)
        held += size
    if turn:
        yield turn


def sum_moments(index: GraphIndex, batches: Batches, weights: list[Weight]) -> Iterator[Moments]:
    """Those of each weight, in order. Each is freed once the caller has let go of it."""
    restorer = StateRestorer(index)
    for turn in _turns(weights):
        waiting = list(map(Moments, turn))
        with restorer.buffers_restored(), random_state_restored(seed=0):
            for number, batch in enumerate(batches, start=1):
                with batches.failure_explained(batch, number):
                    _Pass(index, waiting).run(*restorer.own_inputs(batch))
        while waiting:
            yield waiting.pop(0)
