"""Carry a write back to its buffer, if a quantizer's passes have put a cast between.

Arm's passes turn each int64 tensor into an int32 copy, on which its writes then land:

    n.copy_(n + 1)    becomes    m = n.to(int32);  m.copy_(m + 1)

If the model reads the old value, one more op makes that right: `n.copy_(m.to(int64))`. If it first
overwrites it, as transformers' static cache does, every output is right as it is. That op is then
left out, since it would give Ethos-U's delegate an unused input, which Vela refuses.
"""

from collections.abc import Container, Hashable

import torch
from torch.fx import GraphModule, Node

from ..graph import ops
from ..graph.editing import add_op
from ..graph.storages import Storage, attribute_memory
from ..problems import Problem
from .counterparts import ASSIGNMENTS, FILLS

aten = torch.ops.aten

_CASTS = ("_to_copy", "to", "dim_order_ops::_to_dim_order_copy")
_ONLY_A_COPY = (
    "The quantizer's own passes make this write go to a copy of its buffer. The outputs are right, "
    "because each call first overwrites the buffer. But the buffer itself no longer changes."
)


def keys_of(tensor: Node) -> tuple[Hashable, ...]:
    """Return what tells an input or a buffer again, after a pass has renamed or copied it."""
    if tensor.op == "get_attr":
        return attribute_memory(tensor), tensor.target
    if tensor.op == "placeholder":
        return (tensor.graph.find_nodes(op="placeholder").index(tensor),)
    return (None,)


def cast_state(storage: Storage, written: Container[Hashable]) -> Node | None:
    """Return the buffer that this storage is a cast of, if it has one of these keys."""
    if ops.name_of(storage.base) not in _CASTS:
        return None
    state = storage.base.all_input_nodes[0]
    if state.op != "get_attr" or len(state.users) > 1:
        return None
    return state if any(key in written for key in keys_of(state)) else None


def _is_overwritten_first(storage: Storage) -> bool:
    """Whether the first op that uses the tensor replaces all of its values."""
    tensor, write = storage.writes[0]
    is_assignment = write.target in ASSIGNMENTS or write.target in FILLS
    others = [op for _, op in storage.reads if op is not write]
    return is_assignment and tensor is storage.base and all(write < op for op in others)


def write_back(
    model: GraphModule, storages: list[Storage], written: Container[Hashable]
) -> list[Problem]:
    """Copy each cast of a written buffer back into it, and return the writes that need none."""
    problems = []
    for storage in storages:
        if (buffer := cast_state(storage, written)) is None:
            continue
        last = storage.last_write
        if _is_overwritten_first(storage):
            problems.append(Problem.at("write-lost", _ONLY_A_COPY, last))
            continue
        with model.graph.inserting_before(last.next):
            dtype = ops.attribute(buffer).dtype
            value = add_op(last, aten._to_copy.default, storage.base, dtype=dtype)
            add_op(last, aten.copy_.default, buffer, value)
        model.recompile()
    return problems
