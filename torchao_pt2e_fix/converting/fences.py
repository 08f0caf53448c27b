"""Keep a backend from taking an op that we put in float for an int8 one.

    dequantize -> max_pool2d -> quantize    becomes    dequantize -> alias -> max_pool2d -> quantize

Backends know an int8 op by the ops around it. An int8 pool cannot change the scale, so on the left
XNNPACK's .pte would not load. No backend's kernel reaches through the alias, and a write does.
"""

import torch
from torch.fx import GraphModule, Node

from ..graph import ops
from ..graph.index import GraphIndex
from ..graph.storages import find_storages
from ..observing.keep_float import KEPT_FLOAT
from ..sharing.annotations import is_annotated

aten = torch.ops.aten


def fence_float_ops(model: GraphModule) -> None:
    """Put an alias before each op that is kept in float, if all its operands are quantized.

    Call this before convert replaces the observers, or just after the first.
    """
    if not any(KEPT_FLOAT in node.meta for node in model.graph.nodes):
        return
    index = GraphIndex(model)
    quantized: set[Node] = set()
    fenced: dict[Node, None] = {}
    # Find the tensors that a backend may see as int8: those behind an observer, and their views.
    for node in index.nodes:
        operands = list(filter(index.carries_floats, node.all_input_nodes))
        if node in index.observer_at or ops.is_dequantize(node):
            quantized.add(node)
        elif operands and quantized.issuperset(operands):
            if KEPT_FLOAT in node.meta:
                fenced |= dict.fromkeys(operands)
            elif ops.view_edge(node) and node.target is not aten.alias.default:
                quantized.add(node)  # Lowering may remove it.
    for tensor in fenced:
        readers = [x for x in tensor.users if not is_annotated(x) and x not in index.observer_at]
        _fence(tensor, index.tensor(tensor), readers)


def _fence(tensor: Node, like: Node, readers: list[Node]) -> None:
    with tensor.graph.inserting_before(min(readers)):
        alias = tensor.graph.call_function(aten.alias.default, (tensor,))
    if "val" in like.meta:
        alias.meta["val"] = like.meta["val"]
    for reader in readers:
        reader.replace_input_with(tensor, alias)


def separate_float_readers(model: GraphModule) -> None:
    """Give each op in float a dequantize op of its own, as torchao does for the quantized ops.

    XNNPACK's .pte fails to run if a delegate both feeds a float conv from one and returns it.
    """
    in_float = [node for node in model.graph.nodes if KEPT_FLOAT in node.meta]
    if not in_float:
        return
    written = {tensor for storage in find_storages(model) for tensor in storage.tensors}
    for node in in_float:
        for shared in filter(ops.is_dequantize, node.all_input_nodes):
            if len(shared.users) > 1 and shared not in written:
                with model.graph.inserting_after(shared):
                    node.replace_input_with(shared, model.graph.node_copy(shared))
    model.recompile()
