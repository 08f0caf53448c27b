"""Names for ops that do not depend on export's numbering, so that they fit other exports too.

    layers.3.mlp.down:linear:0      the first linear that the module layers.3.mlp.down runs itself
    layers.3.mlp:mul:0@up           the first mul that layers.3.mlp runs after its layer `up`
    layers.3.mlp:mul:0@up/1         the constant that is the second tensor which that op takes
    :cat:0@head                     an op of the model's own forward

Counting starts afresh after each conv or linear. So an op that only one export has, such as a mask
in a decoder's prefill, renames no op beyond the next layer.
"""

from __future__ import annotations

from collections import Counter

import torch
from torch.fx import Node

from ..compat.tensors import tree_leaves
from ..graph import ops
from ..graph.index import GraphIndex
from ..sites import module_paths, op_name


def is_address(pattern: str) -> bool:
    return pattern.count(":") >= 2


def module_in(address: str) -> str:
    return address.rsplit(":", 2)[0]


def _is_float(node: Node) -> bool:
    values = tree_leaves(node.meta.get("val"))
    return any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in values)


def find_addresses(index: GraphIndex) -> dict[Node, str]:
    """The same before and after `prepare`. Inputs, and ops on sizes and indices, have none."""
    addresses: dict[Node, str] = {}
    counts = Counter[tuple[str, str, str]]()
    last_layer: dict[str, str] = {}  # for each module, as a path from there
    for node in index.nodes:
        operands = list(map(index.tensor, node.all_input_nodes))
        if node.op != "call_function" or not any(map(_is_float, (node, *operands))):
            continue
        *outer, module = ["", *module_paths(node)]
        kind = ops.plain_name(node).rpartition(":")[2] or op_name(node)
        after = last_layer.get(module, "")
        addresses[node] = f"{module}:{kind}:{counts[module, kind, after]}{after}"
        counts[module, kind, after] += 1
        for at, operand in enumerate(operands):
            if operand.op == "get_attr":
                addresses.setdefault(operand, f"{addresses[node]}/{at}")
        if kind in ops.WEIGHTED:
            last_layer |= {path: "@" + module.removeprefix(f"{path}.") for path in outer}
    return addresses
