"""Express a write as its op and a `copy_`. Arm's passes turn `add_` into `add`, but keep `copy_`.

out(h.mul_(a).add_(y))
`assign_results`         u = h * a;  h.copy_(u);  v = h + y;  h.copy_(v);  out(v)
`bypass_copies`          u = h * a;               v = u + y;  h.copy_(v);  out(v)
"""

import itertools
import operator
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from ..graph import ops
from ..graph.editing import add_op, erase_unused
from ..graph.storages import Storage, find_storages
from . import counterparts
from .views import can_be_traced, layout_of

aten = torch.ops.aten

# Marks in `meta["custom"]`, which a quantizer's passes carry along. A join is `out_of_place.py`'s.
OUR_COPY = "torchao_pt2e_fix_copy"
JOIN = "torchao_pt2e_fix_join"


def can_be_assigned(write: Node) -> bool:
    return counterparts.has_counterpart(write) and write.target not in counterparts.ASSIGNMENTS


def is_our_copy(node: Node) -> bool:
    return node.target is aten.copy_.default and OUR_COPY in node.meta.get("custom", ())


def _assign(write: Node, detaches: bool) -> Node:
    """Turn the write into a `copy_`, and return the new op that computes the value to copy."""
    target = counterparts.counterpart_of(write.target)
    with write.graph.inserting_before(write):
        value = add_op(write, target, *counterparts.counterpart_arguments(write), **write.kwargs)
        source = add_op(write, aten.detach.default, value) if detaches else value
    write.target = aten.copy_.default
    write.args = (write.args[0], source)
    write.kwargs = {}
    write.meta["custom"] = {**write.meta.get("custom", {}), OUR_COPY: True}
    return value


def assign_results(storages: Iterable[Storage]) -> None:
    """Turn each write to these storages into its out-of-place op and a `copy_`."""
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
            if ops.block_of(write) and storage.is_state:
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


def _value_of(copy: Node) -> Node:
    source = copy.all_input_nodes[-1]
    return source.all_input_nodes[0] if source.target is aten.detach.default else source


def _fill_without_reading(value: Node) -> None:
    """Replace an op such as `zeros_like(h)` by `full`, which does not read `h`.

    Otherwise `h` would be an unused input of the delegate, which Vela refuses.
    """
    like = value.meta["val"]
    if value.target in counterparts.FILLS.values() and all(isinstance(x, int) for x in like.shape):
        number = ops.arguments(value).get("fill_value", 0)
        value.target = aten.full.default
        value.args = (list(like.shape), number)
        value.kwargs = {"dtype": like.dtype, "device": like.device}


def bypass_copies(storage: Storage) -> None:
    """Let whatever reads a new value take it from its op, and drop the copies that nothing sees."""
    needs_the_memory = {*storage.writes, *storage.late_reads, *storage.views_behind(storage.ends)}
    for copy in filter(is_our_copy, (op for _, op in storage.writes)):
        _fill_without_reading(value := _value_of(copy))
        old, new = copy.meta["val"], value.meta["val"]
        has_same_strides = layout_of(old).stride() == layout_of(new).stride()
        if old.dtype != new.dtype:
            continue
        for user in list(copy.users):
            can_take_it = has_same_strides or (copy, user) in storage.reads
            if can_take_it and (copy, user) not in needs_the_memory and user.op != "output":
                user.replace_input_with(copy, value)
    # Of two copies in a row, the first can go if nothing looks at the memory between them.
    read_after = {write for edge, write in storage.late_reads.items() if edge not in storage.writes}
    for (_, first), (_, second) in itertools.pairwise(storage.writes):
        if not is_our_copy(first) or second.target is not aten.copy_.default:
            continue
        destination, source = first.all_input_nodes
        if second.args[0] in (first, destination) and second.args[1] is not first:
            if first.users.keys() <= {second} and first not in read_after:
                second.update_arg(0, destination)
                erase_unused([source, first])


def _anchor(node: Node, block: ops.Block) -> bool:
    """Make a block that writes to an operand look used, and return whether it does write."""
    written = [s for s in find_storages(block.body) if s.base in block.operands]
    if not written:
        return False
    tensor = written[0].base
    write = written[0].first_write
    tensor.meta.setdefault("val", block.operands[tensor].meta.get("val"))
    output = block.body.graph.output_node()
    with block.body.graph.inserting_before(output):
        detached = add_op(write, aten.detach.default, tensor)
    results = (*ops.nodes_in(output.args), detached)
    output.args = (results,)
    block.body.recompile()
    node.meta["val"] = tuple(result.meta.get("val") for result in results)
    node.meta.setdefault("stack_trace", write.meta.get("stack_trace"))
    with node.graph.inserting_before(node.next):
        result = add_op(node, operator.getitem, node, len(results) - 1)
        add_op(node, aten.copy_.default, result, result)
    return True


def _anchor_dead_blocks(model: GraphModule) -> None:
    if not any(map(ops.block_of, model.graph.nodes)):
        return
    live: set[Node] = set()
    for node in list(reversed(model.graph.nodes)):
        is_live = node.is_impure() or not live.isdisjoint(node.users)
        if is_live or (block := ops.block_of(node)) and _anchor(node, block):
            live.add(node)
    model.recompile()


def keep_writing_blocks(model: GraphModule) -> None:
    """Keep the `no_grad` and autocast blocks that write from being removed as dead code.

    torch.fx takes a block for pure, and drops it if no output depends on it. So a block that writes
    now also returns a tensor that it wrote to, which is then copied onto itself.
    """
    for inner_first in reversed(ops.graphs_of(model)):
        _anchor_dead_blocks(inner_first)
