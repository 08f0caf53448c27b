"""Which ops commute with a rotation of the channels: those that treat all channels alike.

    (a + b) @ R        is    a @ R + b @ R
    a[:, :4] @ R       is    (a @ R)[:, :4],  unless that slices the channels

An op that is not listed here is a border of the stream. Axes count from the end, as broadcasting
aligns them.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..graph import ops
from .editor import dtype_of, shape_of

Channels: TypeAlias = tuple[Node, int]  # a tensor, and the axis that holds its channels

_UNCHANGING = {"alias", "detach", "clone", "contiguous", "to", "_to_copy", "type_as", "neg"}
_RESHAPING = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
_ALONG_DIM = {"slice", "narrow", "select", "index_select", "mean", "sum", "flip", "roll"}


def has_size(node: Node, axis: int, size: int) -> bool:
    """Whether the tensor has this axis, with this size in every call."""
    shape = shape_of(node)
    return -axis <= len(shape) and isinstance(shape[axis], int) and shape[axis] == size


def _from_the_end(axis: int, rank: int) -> int:
    return axis % rank - rank


def _after_reshaping(before: Sequence[int], after: Sequence[int], axis: int) -> int | None:
    """Return the axis that became `axis`: one of the same size, with as many entries behind it."""
    for old in range(-len(before), 0):
        is_as_long = statically_known_true(before[old] == after[axis])
        if is_as_long and statically_known_true(math.prod(before[old:]) == math.prod(after[axis:])):
            return old
    return None


def _beside_dim(node: Node, rank: int, axis: int) -> int | None:
    """For an op along some of its operand's axes, return the other axis that became `axis`."""
    given = ops.arguments(node)
    dims = given.get("dim", given.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims
    if not dims:  # It works on all axes.
        return None
    touched = {_from_the_end(dim, rank) for dim in dims}
    if len(shape_of(node)) < rank:
        return [old for old in range(-rank, 0) if old not in touched][axis]
    is_whole_slice = ops.name_of(node) == "slice"  # Its size is checked.
    return axis if axis not in touched or is_whole_slice else None


def axis_of_operand(node: Node, axis: int) -> int | None:
    """For an op of one tensor, return the axis of that which became `axis`."""
    name = ops.name_of(node)
    given = ops.arguments(node)
    shape = shape_of(node.all_input_nodes[0])
    rank = len(shape)
    is_idle_dropout = name in ops.DROPOUTS and (not given["train"] or given["p"] == 0)
    if name in _UNCHANGING or name == "expand" or is_idle_dropout:
        return axis
    if name in _RESHAPING:
        return _after_reshaping(shape, shape_of(node), axis)
    if name == "permute":
        return _from_the_end(given["dims"][axis], rank)
    if name == "transpose":
        first, second = (_from_the_end(given[dim], rank) for dim in ("dim0", "dim1"))
        return {first: second, second: first}.get(axis, axis)
    return _beside_dim(node, rank, axis) if name in _ALONG_DIM and rank else None


def _is_alike_for_all_channels(operand: object, axis: int) -> bool:
    if not isinstance(operand, Node) or not isinstance(operand.meta.get("val"), torch.Tensor):
        return True
    return -axis > len(shape_of(operand)) or has_size(operand, axis, 1)


def _candidates(node: Node, axis: int) -> list[Channels]:
    name = ops.plain_name(node)
    given = ops.arguments(node)
    if name in ("add", "sub", "mul", "div") and not given.get("rounding_mode"):
        # What is alike for all channels needs no change: the rotation keeps the vector of ones.
        operands = node.args[:2]
        varying = [x for x in operands if not _is_alike_for_all_channels(x, axis)]
        is_linear = name in ("add", "sub") or len(varying) == 1
        if is_linear and (name != "div" or varying == [operands[0]]) and len(operands) == 2:
            return [(x, axis) for x in ops.nodes_in(varying)]
        return []
    if name == "cat":
        is_beside = _from_the_end(given["dim"], len(shape_of(node))) != axis
        return [(x, axis) for x in given["tensors"]] if is_beside else []
    if node.all_input_nodes and (old := axis_of_operand(node, axis)) is not None:
        return [(node.all_input_nodes[0], old)]
    return []


def carriers(node: Node, axis: int) -> list[Channels]:
    """Return the operands to rotate so that the op's result is rotated along `axis`.

    The list is empty if the op does not commute with the rotation.
    """
    if not ops.name_of(node) or -axis > len(shape_of(node)):
        return []
    found = _candidates(node, axis)
    for operand, old in found:
        if dtype_of(operand) != dtype_of(node) or not has_size(operand, old, shape_of(node)[axis]):
            return []
    return found


def axis_after(user: Node, channels: Channels) -> int | None:
    """Return the axis on which `user` passes these channels on, if it commutes."""
    tensor, axis = channels
    for new in range(-len(shape_of(user)), 0):
        if has_size(user, new, shape_of(tensor)[axis]) and channels in carriers(user, new):
            return new
    return None
