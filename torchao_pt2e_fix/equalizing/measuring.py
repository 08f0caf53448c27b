"""The float pass over the batches, which finds what is large and what is usual in some tensors."""

import functools
from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..graph.index import GraphIndex
from ..running.batches import Batches
from ..running.passes import Passes
from ..running.run import Run
from .editor import shape_of


class Statistics(Run):
    """Keeps figures of the finite values of some tensors, whose last axis holds the channels.

    Attributes:
        peaks: Each channel's largest magnitude.
        longest_rows: The channels of the token or pixel with the greatest length.
        means: Each channel's mean.
    """

    def __init__(self, model: GraphModule, tensors: Collection[Node]) -> None:
        super().__init__(model)
        self.peaks = {x: torch.zeros(shape_of(x)[-1], dtype=torch.float64) for x in tensors}
        self.longest_rows = dict(self.peaks)
        self.means = dict(self.peaks)
        self._rows_seen = Counter[Node]()

    def run_node(self, node: Node) -> object:
        result = super().run_node(node)
        if node in self.peaks and isinstance(result, Tensor) and result.numel():
            rows = result.nan_to_num(0, 0, 0).reshape(-1, result.shape[-1])
            self.peaks[node] = self.peaks[node].maximum(rows.abs().amax(0).cpu())
            longest = rows[rows.norm(dim=1).argmax()].cpu().double()
            self.longest_rows[node] = max(self.longest_rows[node], longest, key=torch.norm)
            self._rows_seen[node] += len(rows)
            share = len(rows) / self._rows_seen[node]
            self.means[node] = self.means[node].lerp(rows.mean(0).cpu().double(), share)
        return result


def measure(model: GraphModule, tensors: Collection[Node], batches: Batches) -> Statistics:
    statistics = Statistics(model, tensors)
    passes = Passes(GraphIndex(model), batches)
    passes.run_each("Measuring the channels", functools.partial(passes.call, statistics.run))
    return statistics
