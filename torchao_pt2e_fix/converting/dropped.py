"""Drop what the graph no longer reads, and still load a `state_dict` that has it."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch.fx import GraphModule

from ..compat.fx import add_state_hooks, state_keys
from ..graph.editing import tensors_of

_STAND_IN = "_empty_parameter"


@dataclass
class FormerKeys:
    """A hook that takes the keys which the model no longer has out of a state that is loaded."""

    keys: Collection[str]  # that it had

    def __call__(
        self, model: GraphModule, state: dict[str, object], prefix: str, *_: object
    ) -> None:
        for key in set(self.keys).difference(state_keys(model)):
            state.pop(prefix + key, None)  # `state` is torch's own copy.


def accept_former_keys(model: GraphModule, keys: Collection[str]) -> None:
    """Let the model load a state that has these keys, though it has lost some of them."""
    if keys and not set(state_keys(model)).issuperset(keys):
        add_state_hooks(model, None, FormerKeys(keys))


def drop_state(model: GraphModule, delete: Callable[[GraphModule], object]) -> None:
    """Run `delete` on the model, which then still loads a state that has the deleted keys."""
    before = state_keys(model)
    delete(model)
    accept_former_keys(model, before)


def delete_unread_tensors(model: GraphModule) -> None:
    """Delete the parameters and buffers that the graph does not read.

    A module that the graph fetches or calls, such as a subgraph, keeps all that it has.
    """
    read = {str(x.target) for x in model.graph.nodes if x.op in ("get_attr", "call_module")}
    for name in tensors_of(model):
        prefixes = itertools.accumulate(name.split("."), lambda path, part: f"{path}.{part}")
        if read.isdisjoint(prefixes):
            path, _, leaf = name.rpartition(".")
            delattr(model.get_submodule(path), leaf)


def _hide_stand_in(model: GraphModule, state: dict[str, object], prefix: str, _: object) -> None:
    state.pop(prefix + _STAND_IN, None)


def _supply_stand_in(model: GraphModule, state: dict[str, object], prefix: str, *_: object) -> None:
    if hasattr(model, _STAND_IN):  # A deep copy has only what the graph reads.
        state[prefix + _STAND_IN] = getattr(model, _STAND_IN)


def keep_a_parameter(model: GraphModule, like: torch.Tensor | None) -> None:
    """Give the model an empty parameter if it has lost all others.

    Programs ask `next(model.parameters())` for the device. The empty one is not in the
    `state_dict`.
    """
    if like is not None and next(model.parameters(), None) is None:
        model.register_parameter(_STAND_IN, torch.nn.Parameter(like.new_empty(0), False))
        add_state_hooks(model, _hide_stand_in, _supply_stand_in)
