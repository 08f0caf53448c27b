"""How a tensor lies in memory, on which it depends whether `reshape` and the like copy."""

from __future__ import annotations

import torch

from ..compat.tensors import example_size, is_fake
from ..graph import ops
from ..graph.storages import Storage


def layout_of(value: torch.Tensor) -> torch.Tensor:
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
    """Whether it comes from an op such as `contiguous` that copies only because its operand has
    gaps in memory, and that operand is read again after a write.

    An observer's result has no gaps. Behind one the op would give a view, and the write would reach
    the operand.
    """
    if ops.name_of(storage.base) not in ("contiguous", "reshape", "reshape_as", "flatten", "ravel"):
        return False
    operand, first_write = storage.base.all_input_nodes[0], storage.writes[0][1]
    if not first_write < max(operand.users) or not has_known_sizes(operand.meta.get("val")):
        return False
    layout = layout_of(operand.meta["val"])
    return not layout.permute(memory_order(layout)).is_contiguous()


def can_be_traced(storage: Storage) -> bool:
    """Whether each tensor is a float one, of a size that does not depend on the data."""
    values = [tensor.meta.get("val") for tensor in storage.tensors]
    return all(is_fake(x) and has_known_sizes(x) and x.is_floating_point() for x in values)
