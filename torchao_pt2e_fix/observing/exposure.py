"""Whether an observer stands in the way of a write to an intermediate tensor.

An observer's result is a copy. That does no harm at the storage's root, the last tensor from which
all that is written or read after a write descends: the copy then simply takes the root's place.
"""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import Node

from ..aliasing.storages import Storage
from ..sharing.sites import EdgeOrNode

HasSpec = Callable[[EdgeOrNode], bool]


def is_exposed(storage: Storage, has_spec: HasSpec) -> bool:
    """Whether stock would lose one of the storage's writes, or read a value from before it."""
    root = storage.root
    for tensor, user in (*storage.writes, *storage.late_reads, *storage.ways_from_root):
        if has_spec((tensor, user)):
            return True
        # Convert gives each annotated user of an observer a dequantized copy of its own.
        if has_spec(tensor) and (tensor is not root or is_quantized(user, has_spec)):
            return True
    return False


def is_quantized(op: Node, has_spec: HasSpec) -> bool:
    return has_spec(op) or any(has_spec((tensor, op)) for tensor in op.all_input_nodes)
