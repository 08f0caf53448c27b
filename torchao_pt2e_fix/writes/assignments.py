"""Spell a write as its op and a `copy_`. Arm's passes turn `add_` into `add`, but keep a `copy_`.

out(h.add_(y))      becomes      new = h + y;  h.copy_(new);  out(new)
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.fx import Node

from ..graph import ops
from ..graph.editing import add_op
from ..graph.storages import Storage
from . import counterparts
from .strides import can_be_traced

aten = torch.ops.aten


def can_be_assigned(write: Node) -> bool:
    return counterparts.has_counterpart(write) and write.target not in counterparts.ASSIGNMENTS


def _assign(write: Node, detaches: bool) -> Node:
    """Returns the op that now computes the new value."""
    target = counterparts.counterpart_of(write.target)
    with write.graph.inserting_before(write):
        value = add_op(write, target, *counterparts.counterpart_arguments(write), **write.kwargs)
        source = add_op(write, aten.detach.default, value) if detaches else value
    write.target, write.args, write.kwargs = aten.copy_.default, (write.args[0], source), {}
    return value


def assign_results(storages: Iterable[Storage]) -> None:
    for storage in (x for x in storages if x.is_state or can_be_traced(x)):
        # A pass that traces the graph again takes an input for a leaf, and autograd refuses a write
        # to a leaf that has a gradient. The export's own write may have given it one.
        base = storage.base
        detaches = base.op == "placeholder" and base.meta["val"].requires_grad
        if detaches:
            base.meta["val"] = base.meta["val"].detach()
        # These reads can take the new value itself, and so need not wait for a copy on the CPU.
        plain_reads = set(storage.reads) - set(storage.writes) - storage.late_reads.keys()
        for tensor, write in storage.writes:
            if ops.region_of(write) and storage.is_state:
                # Constant folding does not look inside a block, and would freeze the buffer.
                with write.graph.inserting_before(write):
                    add_op(write, aten.copy_.default, tensor, tensor)
            if not can_be_assigned(write):
                continue
            value = _assign(write, detaches)
            if storage.is_state and value.meta["val"].dtype == write.meta["val"].dtype:
                for user in list(write.users):
                    if (write, user) in plain_reads and user.op != "output":
                        user.replace_input_with(write, value)
