"""Decide whether a NaN or an inf that reaches an observer does any harm.

    table(where(n < 2, n, log(n.float() / 2).long()))     log(0) is in the branch that is not taken

Two float passes tell: one as the model is, and one with such values clamped at the observers.
"""

from collections.abc import Mapping

import torch
from torch.fx import Node

from ..compat.tensors import tree_leaves
from ..graph.constants import independent_of_inputs
from ..graph.index import GraphIndex
from ..observing.statistics import is_finite
from ..running.batches import Arguments
from ..running.run import Run
from ..running.state import StateRestorer
from ..sites import describe
from .feeder import clamp_to_finite, tolerates_non_finite
from .floors import Floors


class _NonFiniteTracer(Run):
    """A float pass that notes each tensor that is not finite. One that `clamps` makes it finite."""

    def __init__(
        self,
        index: GraphIndex,
        observers: Mapping[Node, torch.nn.Module],
        floors: Floors,
        clamps: bool,
    ) -> None:
        super().__init__(index.model, self._at_observer)
        self.observers = observers
        self.floors = floors
        self.clamps = clamps
        self.non_finite: set[Node] = set()
        # For each call of an observer that gets such a tensor.
        self.is_tolerated: dict[Node, bool] = {}

    def _at_observer(self, node: Node, value: torch.Tensor) -> torch.Tensor:
        if node in self.floors:
            value = value.clamp(min=self.floors[node])
        if node not in self.observers or is_finite(value):
            return value
        self.is_tolerated[node] = tolerates_non_finite(self.observers[node], value)
        return clamp_to_finite(value) if self.clamps else value

    def run_node(self, node: Node) -> object:
        result = super().run_node(node)
        if not all(map(is_finite, tree_leaves(result))):
            self.non_finite.add(node)
        return result

    def results(self, restorer: StateRestorer, arguments: Arguments) -> list[torch.Tensor]:
        """The outputs, and the buffers that the model writes to."""
        with restorer.undone(arguments) as inputs:
            values = tree_leaves([self.run(*inputs), restorer.buffers])
            return [
                torch.as_tensor(x).clone() for x in values if isinstance(x, torch.Tensor | float)
            ]


def _are_same(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return all(
        a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
        for a, b in zip(first, second, strict=True)
    )


def _describe_origin(tracer: _NonFiniteTracer, index: GraphIndex) -> str:
    """Follow the NaN or inf back from an observer, preferably one that depends on the batch."""
    constants = independent_of_inputs(index)
    origin = call = min(tracer.is_tolerated, key=lambda x: index.tensor(x) in constants)
    # A buffer may hold one only because the batch has written to it.
    state = {x for s in index.storages if s.base.op == "get_attr" for x in s.tensors}
    while non_finite := [x for x in origin.all_input_nodes if x in tracer.non_finite]:
        origin = min(non_finite, key=state.__contains__)
    tensor = index.tensor(call.all_input_nodes[0])
    origin = tensor if origin is call else index.tensor(origin)
    return (
        f"gives a NaN or an inf, first at {describe(origin)}, and the observer of "
        f"{describe(tensor)} would get it. The observers are as they were before that batch. "
        f"Leave that batch out, or fix {'that input' if origin.op == 'placeholder' else 'the op'}."
    )


def find_harm(
    observers: Mapping[Node, torch.nn.Module],
    restorer: StateRestorer,
    arguments: Arguments,
    floors: Floors,
) -> str | None:
    """Return why the batch must be refused, or None if its NaN or inf does no harm."""
    plain = _NonFiniteTracer(restorer.index, observers, floors, clamps=False)
    clamped = _NonFiniteTracer(restorer.index, observers, floors, clamps=True)
    try:
        results = plain.results(restorer, arguments)
    except (IndexError, RuntimeError):  # as when a NaN has become an index
        if not plain.is_tolerated:
            raise
        return _describe_origin(plain, restorer.index)
    is_absorbed = all(plain.is_tolerated.values()) and all(map(is_finite, results))
    if is_absorbed or _are_same(results, clamped.results(restorer, arguments)):
        return None
    return _describe_origin(plain, restorer.index)
