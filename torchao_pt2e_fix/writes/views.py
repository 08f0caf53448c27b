"""Describe how a view lies in its parent, and how a tensor lies in memory.

The first lets a write to a view be carried back to the parent. The second decides whether `reshape`
and the like give a view or a copy.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx import Node

from ..compat.tensors import example_size, is_fake
from ..graph import ops
from ..graph.storages import Storage
from ..sites import Edge
from .counterparts import Emit

aten = torch.ops.aten

ViewInverse = Callable[[Emit, Callable[[], Node], Node], Node]  # (emit, get parent, view) -> parent

_SAME = {"alias", "type_as", "contiguous", "to", "resolve_conj", "resolve_neg", "positive"}
_RESHAPES = {
    *("view", "_unsafe_view", "reshape", "view_as", "reshape_as"),
    *("flatten", "unflatten", "ravel", "squeeze", "unsqueeze"),
}
_OWN_INVERSES = {"t", "transpose", "numpy_T", "mT", "swapaxes", "swapdims"}
_SPLITS = {"split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk"}
_SCATTERS = {
    "slice": aten.slice_scatter.default,
    "select": aten.select_scatter.default,
    "diagonal": aten.diagonal_scatter.default,
}


class Span(NamedTuple):
    """Positions `start` to `stop` of one axis."""

    axis: int
    start: int
    stop: int
    drops_axis: bool = False


def _shape(node: Node) -> torch.Size:
    return node.meta["val"].shape


def span_of(view: Node, edge: Edge) -> Span | None:
    """Return the view as a range of one axis, if it is one and its bounds are known."""
    parent, op = edge
    name = ops.name_of(op)
    index = ops.producer_of(view)[1]
    if name not in _SPLITS | {"slice", "narrow", "select", "unbind"}:
        return None
    given = ops.arguments(op)
    axis = given["dim"] % len(_shape(parent))
    size = _shape(parent)[axis]
    if not isinstance(size, int) or len(op.all_input_nodes) > 1:
        return None
    if name in ("select", "unbind"):
        at = given.get("index", index or 0) % size
        return Span(axis, at, at + 1, drops_axis=True)
    if name == "slice":
        start, _, step = slice(given["start"], given["end"], given["step"]).indices(size)
        if step != 1:
            return None
    elif name == "narrow":
        start = given["start"] + size * (given["start"] < 0)
    else:
        start = sum(part.shape[axis] for part in op.meta["val"][:index])
    length = _shape(view)[axis]
    return Span(axis, start, start + length) if length else None


def is_whole(view: Node, edge: Edge) -> bool:
    """Whether the view is its parent under another name."""
    parent, op = edge
    name = ops.name_of(op)
    if name == "slice":
        given = ops.arguments(op)
        end = given["end"]  # Export writes an open end as the greatest int64.
        to_the_end = end is None or (isinstance(end, int) and end >= 2**62)
        if given["start"] in (0, None) and to_the_end and given["step"] == 1:
            return True
    return name in _SAME or parent in ops.written_operands(op)


def view_inverse(view: Node, edge: Edge) -> ViewInverse | None:
    """Return a function that makes the parent's new value from the view's, if we know one."""
    parent, op = edge
    name = ops.name_of(op)
    shape = _shape(parent)
    if view is not op or view.meta["val"].dtype != parent.meta["val"].dtype:
        return None
    rest = list(ops.arguments(op).values())[1:] if name else []
    if name in _SCATTERS:
        return lambda emit, old, new: emit(_SCATTERS[name], old(), new, *rest)
    if name in _OWN_INVERSES:
        return lambda emit, old, new: emit(op.target, new, *rest)
    if name == "permute":
        return lambda emit, old, new: emit(aten.permute.default, new, inverse(rest[0]))
    if name in _RESHAPES:
        if all(isinstance(size, int) for size in shape):
            return lambda emit, old, new: emit(aten.reshape.default, new, list(shape))
        return lambda emit, old, new: emit(aten.reshape_as.default, new, old())
    return None


def inverse(permutation: list[int]) -> list[int]:
    rank = len(permutation)
    return sorted(range(rank), key=lambda at: permutation[at] % rank)


def layout_of(value: torch.Tensor) -> torch.Tensor:
    """Return a tensor with no data that has the sizes and the strides of this one at export."""
    sizes, strides = (list(map(example_size, x)) for x in (value.shape, value.stride()))
    return torch.empty_strided(sizes, strides, device="meta")


def memory_order(layout: torch.Tensor) -> list[int]:
    """The axes from the outermost to the innermost."""
    return sorted(range(layout.ndim), key=lambda axis: -layout.stride()[axis])


def has_known_sizes(value: object) -> bool:
    if not is_fake(value):
        return False
    return None not in map(example_size, (*value.shape, value.storage_offset()))


def is_copy_by_strides(storage: Storage) -> bool:
    """Whether the storage is a copy that an observer would turn into a view, with a visible effect.

    An op such as `contiguous` copies only if its operand has gaps in memory. An observer's result
    has none. Behind one, the op would give a view, and a write to it would reach the operand. That
    shows if the operand is read again after the write.
    """
    if ops.name_of(storage.base) not in ("contiguous", "reshape", "reshape_as", "flatten", "ravel"):
        return False
    operand = storage.base.all_input_nodes[0]
    first_write = storage.first_write
    if not first_write < max(operand.users) or not has_known_sizes(operand.meta.get("val")):
        return False
    layout = layout_of(operand.meta["val"])
    return not layout.permute(memory_order(layout)).is_contiguous()


def can_be_traced(storage: Storage) -> bool:
    """Whether each tensor is a float one, of a size that does not depend on the data."""
    values = [tensor.meta.get("val") for tensor in storage.tensors]
    return all(is_fake(x) and has_known_sizes(x) and x.is_floating_point() for x in values)
