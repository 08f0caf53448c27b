"""Decide whether a NaN or an inf that reaches an observer does any harm.

    table(where(n < 2, n, log(n.float() / 2).long()))     log(0) is in the branch that is not taken

Two float passes tell: one as the model is, and one with finite stand-ins at the observers.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.fx import Node

from ..compat.tensors import tree_leaves
from ..graph.constants import independent_of_inputs
from ..graph.index import GraphIndex
from ..observing.statistics import is_finite
from ..sites import describe
from .batches import Arguments
from .floors import Floors
from .looks import copes_with, stand_in
from .runs import Rehearsals, Run


class _Audit(Run):
    """A float pass that notes each tensor that is not finite. One that `mends` uses stand-ins."""

    def __init__(
        self, index: GraphIndex, observers: Mapping[Node, torch.nn.Module], floors: Floors
    ) -> None:
        super().__init__(index.model, self._at_observer)
        self.observers, self.floors, self.mends = observers, floors, False
        self.spoilt: set[Node] = set()
        self.copes: dict[Node, bool] = {}  # for each call of an observer that gets such a tensor

    def _at_observer(self, node: Node, value: torch.Tensor) -> torch.Tensor:
        if node in self.floors:
            value = value.clamp(min=self.floors[node])
        if node not in self.observers or is_finite(value):
            return value
        self.copes[node] = copes_with(self.observers[node], value)
        return stand_in(value) if self.mends else value

    def run_node(self, node: Node) -> object:
        result = super().run_node(node)
        if not all(map(is_finite, tree_leaves(result))):
            self.spoilt.add(node)
        return result

    def results(self, rehearsals: Rehearsals, arguments: Arguments) -> list[torch.Tensor]:
        """The outputs, and the buffers that the model writes to."""
        with rehearsals.undone(arguments) as inputs:
            values = tree_leaves([self.run(*inputs), rehearsals.buffers])
            return [
                torch.as_tensor(x).clone() for x in values if isinstance(x, torch.Tensor | float)
            ]


def _are_same(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return all(
        a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
        for a, b in zip(first, second, strict=True)
    )


def _blame(audit: _Audit, index: GraphIndex) -> str:
    """Follow the spoilt operands back from an observer, best one that depends on the batch."""
    constants = independent_of_inputs(index)
    origin = call = min(audit.copes, key=lambda x: index.tensor(x) in constants)
    # A buffer may be spoilt only because the batch has written to it.
    state = {x for s in index.storages if s.base.op == "get_attr" for x in s.tensors}
    while spoilt := [x for x in origin.all_input_nodes if x in audit.spoilt]:
        origin = min(spoilt, key=state.__contains__)
    origin, tensor = (
        index.tensor(x.all_input_nodes[0] if x is call else x) for x in (origin, call)
    )
    return (
        f"gives a NaN or an inf, first at {describe(origin)}, and the observer of "
        f"{describe(tensor)} would get it. The observers are as they were before that batch. "
        f"Leave that batch out, or mend {'that input' if origin.op == 'placeholder' else 'the op'}."
    )


def find_harm(
    observers: Mapping[Node, torch.nn.Module],
    rehearsals: Rehearsals,
    arguments: Arguments,
    floors: Floors,
) -> str | None:
    """Why the batch must be refused, or None if it need not be."""
    plain, mended = (_Audit(rehearsals.index, observers, floors) for _ in range(2))
    mended.mends = True
    try:
        results = plain.results(rehearsals, arguments)
    except (IndexError, RuntimeError):  # as when a NaN has become an index
        if not plain.copes:
            raise
        return _blame(plain, rehearsals.index)
    is_absorbed = all(plain.copes.values()) and all(map(is_finite, results))
    if is_absorbed or _are_same(results, mended.results(rehearsals, arguments)):
        return None
    return _blame(plain, rehearsals.index)
