"""Keep torchao's `constant_fold` away from the tensors that the model writes to.

It runs every op whose operands it knows, and freezes each quantize op among them. It takes a buffer
for mutable only if `copy_` or `put_` writes it. So it freezes other buffers, and even runs their
writes. It never runs a constructor, so a view that is shaped after one hides a tensor from it.
"""

import torch
from torch.fx import GraphModule, Node

from ..compat.flow import STOCK_TRACES_BUFFER_WRITES
from ..compat.fx import is_erased
from ..compat.tensors import higher_order_name
from ..graph import ops
from ..graph.constants import computed_from
from ..graph.editing import erase_unused, with_ancestors
from ..graph.index import GraphIndex
from ..graph.storages import Storage, find_storages
from ..observing.write_edges import destinations_from_buffers

aten = torch.ops.aten


def _known_as_mutable(model: GraphModule, storages: list[Storage]) -> set[Node]:
    """The tensors whose readers `constant_fold` leaves alone by itself."""
    if not STOCK_TRACES_BUFFER_WRITES:
        return {x for storage in storages for x, op in storage.writes if "copy_" in str(op.target)}
    traced = destinations_from_buffers(model)
    mutable = set[Node]()
    for storage in storages:
        destinations = [
            tensor
            for tensor, op in storage.writes
            if (tensor, op) in traced and ("copy_" in str(op.target) or "put_" in str(op.target))
        ]
        mutable.update(destinations, (viewed for viewed, _ in storage.views_behind(destinations)))
    return mutable


def misfolded(model: GraphModule) -> list[Storage]:
    """Return the written memory that `constant_fold` would freeze or write to in convert.

    It follows `constant_fold`'s own rules through the graph, without running any op.
    """
    index = GraphIndex(model)
    storages = []
    for storage in index.storages:
        holds_statistics = all(
            ops.name_of(op) in ops.UPDATES_STATISTICS for _, op in storage.writes
        )
        if storage.matters and not storage.is_batch_counter and not holds_statistics:
            storages.append(storage)
    if not storages:
        return []
    mutable = _known_as_mutable(model, storages)
    written_by = {op: tensor for s in storages if s.is_state for tensor, op in s.writes}
    touched = []  # what `constant_fold` would freeze or write to

    def is_folded(node: Node) -> bool:
        if not node.all_input_nodes or higher_order_name(node) or ops.is_dequantize(node):
            return False
        if node in written_by:
            touched.append(written_by[node])
        reads_mutable = any(x in mutable for x in node.args if isinstance(x, Node))
        gives_tensor = not isinstance(node.meta.get("val"), list | tuple)  # Its own condition.
        if ops.is_random(node) or (reads_mutable and gives_tensor):
            return False
        if node in index.observer_at or ops.is_quantize(node):
            touched.extend(node.all_input_nodes)
            return False
        return True

    # This walk is made for its side effect, which is to fill `touched`.
    computed_from(model.graph.find_nodes(op="get_attr"), index.nodes, is_folded)
    affected = with_ancestors(touched)
    return [storage for storage in storages if not affected.isdisjoint(storage.tensors)]


def hide_written_tensors(model: GraphModule) -> list[Node]:
    """Make every user of a misfolded tensor take a view of it, and return those views."""
    views = []
    for storage in misfolded(model):
        for tensor in storage.tensors:
            if tensor in storage.views or not isinstance(tensor.meta.get("val"), torch.Tensor):
                continue
            users = list(tensor.users)
            value = tensor.meta["val"]
            with model.graph.inserting_before(tensor.next):
                shape = model.graph.call_function(aten.empty.memory_format, (list(value.shape),))
                view = model.graph.call_function(aten.view_as.default, (tensor, shape))
            view.meta["val"] = value
            for user in users:
                user.replace_input_with(tensor, view)
            views.append(view)
    return views


def reveal_written_tensors(model: GraphModule, views: list[Node]) -> None:
    """Remove the views that `hide_written_tensors` made."""
    for view in views:
        if not is_erased(view):
            tensor, shape = view.all_input_nodes
            view.replace_all_uses_with(tensor)
            erase_unused([shape, view])
    if views:
        model.recompile()


def merge_buffer_names(model: GraphModule) -> list[str]:
    """Make the graph fetch each written buffer under one name, and return the names that went.

    Cortex-M's passes give a tensor a new name for each op that uses it. Export then takes the name
    that is only read for a constant, and cannot lower the write to the other.
    """
    merged = []
    for storage in find_storages(model):
        first, *others = [x for x in storage.tensors if x.op == "get_attr"] or [storage.base]
        for other in others:
            if other.target != first.target and ops.attribute(other) is ops.attribute(first):
                other.replace_all_uses_with(first)
                model.graph.erase_node(other)
                merged.append(str(other.target))
    return merged
