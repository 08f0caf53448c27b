"""Turn a dropout that a quantizer's passes have split up into one op again, which has a mode.

    x * empty_like(x).bernoulli_(0.9).div_(0.9)    becomes    dropout(x, 0.1, train=True)

Arm's and Qualcomm's passes write attention out, and its dropout with it.
"""

import torch
from torch.fx import GraphModule, Node

from ..compat.names import is_observer
from ..graph import ops
from ..graph.editing import erase_unused

aten = torch.ops.aten


def _quantizes(node: Node) -> bool:
    if node.op == "call_module":
        return is_observer(ops.attribute(node))
    return ops.is_quantize(node) or ops.is_dequantize(node)


def _unquantized(node: Node) -> Node:
    while _quantizes(node):
        node = node.all_input_nodes[0]
    return node


def _join(bernoulli: Node) -> None:
    """Join the dropout whose mask this op draws, if it is one."""
    empty = _unquantized(bernoulli.all_input_nodes[0])
    kept = ops.arguments(bernoulli)["p"]
    mask = [bernoulli]
    while len(mask[-1].users) == 1 and ops.name_of(mask[-1]) != "mul":
        mask += mask[-1].users
    product = mask.pop()
    computing = [node for node in mask[1:] if not _quantizes(node)]
    if ops.name_of(empty) != "empty_like" or ops.name_of(product) != "mul" or len(computing) != 1:
        return
    if ops.plain_name(computing[0]) != "div" or computing[0].args[1] != kept:
        return
    x = product.all_input_nodes[0]
    if _unquantized(x) is not _unquantized(empty.all_input_nodes[0]):
        return
    product.target = aten.dropout.default
    product.args = (x, 1 - kept, True)
    erase_unused([empty, *mask])


def join_split_dropouts(model: GraphModule) -> None:
    """A mask that the model itself draws stays. Export has noted the function that made it."""
    for node in model.graph.find_nodes(op="call_function", target=aten.bernoulli_.float):
        if "torch_fn" not in node.meta:
            _join(node)
