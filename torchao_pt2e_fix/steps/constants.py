"""Keep torchao's constant folder away from the tensors that the model writes to.

The folder runs every op whose operands it knows, and freezes each quantize op among them. It takes
a buffer for mutable only if `copy_` or `put_` writes it. So it freezes other buffers, and even runs
their writes. It never runs a constructor, so a view that is shaped after one hides a tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import _compat
from ..aliasing import ops
from ..aliasing.storages import Storage
from ..observing.graph_index import GraphIndex
from ..observing.writes import destinations_from_buffers
from .editing import erase_unused, with_ancestors

aten = torch.ops.aten


def _known_as_mutable(model: GraphModule, storages: list[Storage]) -> set[Node]:
    """The tensors whose readers the folder leaves alone by itself."""
    if not _compat.STOCK_TRACES_BUFFER_WRITES:
        return {x for storage in storages for x, op in storage.writes if "copy_" in str(op.target)}
    traced, mutable = destinations_from_buffers(model), set[Node]()
    for storage in storages:
        destinations = [
            tensor
            for tensor, op in storage.writes
            if (tensor, op) in traced and ("copy_" in str(op.target) or "put_" in str(op.target))
        ]
        mutable.update(destinations, (viewed for viewed, _ in storage.views_behind(destinations)))
    return mutable


def misfolded(model: GraphModule) -> list[Storage]:
    """The written memory that the folder would freeze or write to, now or once it is converted."""
    index = GraphIndex(model)
    storages = [
        storage
        for storage in index.storages
        if storage.matters
        and not storage.is_batch_counter
        and any(ops.name_of(op) not in ops.UPDATES_STATISTICS for _, op in storage.writes)
    ]
    if not storages:
        return []
    mutable = _known_as_mutable(model, storages)
    written_by = {op: tensor for s in storages if s.is_state for tensor, op in s.writes}
    known: set[Node] = set(model.graph.find_nodes(op="get_attr"))
    touched = []  # what the folder would freeze or write to
    for node in index.nodes:
        operands = node.all_input_nodes
        if not operands or not known.issuperset(operands) or node.op == "output":
            continue
        if _compat.higher_order_name(node) or ops.is_dequantize(node):
            continue
        if node in written_by:
            touched.append(written_by[node])
        reads_mutable = any(x in mutable for x in node.args if isinstance(x, Node))
        gives_tensor = not isinstance(node.meta.get("val"), list | tuple)  # The folder's condition.
        if ops.is_random(node) or (reads_mutable and gives_tensor):
            continue
        if node in index.observer_at or ops.is_quantize(node):
            touched += operands
        else:
            known.add(node)
    spoilt = with_ancestors(touched)
    return [storage for storage in storages if not spoilt.isdisjoint(storage.tensors)]


def hide_written_tensors(model: GraphModule) -> list[Node]:
    """Make every user of a misfolded tensor take a view of it. Returns those views."""
    views = []
    for storage in misfolded(model):
        for tensor in storage.tensors:
            if tensor in storage.views or not isinstance(tensor.meta.get("val"), torch.Tensor):
                continue
            users, value = list(tensor.users), tensor.meta["val"]
            with model.graph.inserting_before(tensor.next):
                shape = model.graph.call_function(aten.empty.memory_format, (list(value.shape),))
                view = model.graph.call_function(aten.view_as.default, (tensor, shape))
            view.meta["val"] = value
            for user in users:
                user.replace_input_with(tensor, view)
            views.append(view)
    return views


def fold_constants(stock: Callable[..., None], model: GraphModule, *args: Any) -> None:
    """Run `stock`, torchao's folder, with the written tensors hidden from it."""
    views = hide_written_tensors(model)
    stock(model, *args)
    for view in views:
        if not _compat.is_erased(view):
            tensor, shape = view.all_input_nodes
            view.replace_all_uses_with(tensor)
            erase_unused([shape, view])
    if views:
        model.recompile()
