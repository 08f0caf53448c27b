"""Drop what the graph no longer reads, and still load a `state_dict` that has it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from ..hosting.compat.fx import add_state_hooks


@dataclass
class _Ignoring:
    """A hook that takes these keys out of a state before it is loaded."""

    keys: frozenset[str]

    def __call__(self, model: GraphModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key in self.keys - model.state_dict().keys():
            state.pop(prefix + key, None)  # `state` is torch's own copy.


def drop(model: GraphModule, delete: Callable[[GraphModule], object]) -> None:
    before = frozenset(model.state_dict())
    delete(model)
    if gone := before - model.state_dict().keys():
        add_state_hooks(model, None, _Ignoring(gone))
