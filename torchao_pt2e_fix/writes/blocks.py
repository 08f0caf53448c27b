"""Keep the writes in a `no_grad` or autocast block from being removed as dead code.

torch.fx takes such a block for pure, so the first pass that tidies the graph drops it if no output
depends on it. We let it also return a tensor that it wrote to, and copy that onto itself.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import GraphModule, Node

from ..graph import ops
from ..graph.editing import add_op
from ..graph.storages import find_storages

aten = torch.ops.aten


def _anchor(node: Node, block: ops.Block) -> bool:
    written = [s for s in find_storages(block.body) if s.base in block.operands]
    if not written:
        return False
    tensor, write = written[0].base, written[0].writes[0][1]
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
    for inner_first in reversed(ops.graphs_of(model)):
        _anchor_dead_blocks(inner_first)
