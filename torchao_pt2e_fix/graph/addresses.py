"""Name each op in a way that does not depend on export's numbering, and so fits other exports too.

    layers.3.mlp.down:linear:0      the first linear that the module layers.3.mlp.down runs itself
    layers.3.mlp:mul:0@up           the first mul that layers.3.mlp runs after its layer `up`
    layers.3.mlp:mul:0@up/1         the constant that is the second tensor which that op takes
    :cat:0@head                     an op of the model's own forward

Counting starts afresh after each conv or linear. So an op that only one export has, such as a mask
in a decoder's prefill, renames no op beyond the next layer.

Recipes and saved states hold such addresses, so a later release must give an op the same one.
"""

import re
from collections import Counter
from collections.abc import Callable

import torch
from torch.fx import Node

from ..compat.tensors import tree_leaves
from ..sites import module_paths, op_name
from . import ops
from .index import GraphIndex

_COUNT = re.compile(r":\d+(?=@|$)")


def is_address(pattern: str) -> bool:
    return pattern.count(":") >= 2


def module_in(address: str) -> str:
    return address.rsplit(":", 2)[0]


def kind_in(address: str) -> str:
    """Return the name of the op, such as `linear`."""
    return address.rsplit(":", 2)[-2] if is_address(address) else address


def without_count(address: str) -> str:
    """Return what an address has in common with those of the like ops around it."""
    return _COUNT.sub("", address)


def gives_floats(node: Node) -> bool:
    values = tree_leaves(node.meta.get("val"))
    return any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in values)


def find_addresses(
    index: GraphIndex, is_float: Callable[[Node], bool] = gives_floats
) -> dict[Node, str]:
    """Return each op's address, which is the same before and after `prepare`.

    Inputs have none, nor do ops on sizes and indices.
    """
    addresses: dict[Node, str] = {}
    counts = Counter[tuple[str, str, str]]()
    last_layer: dict[str, str] = {}  # for each module, as a path from there
    for node in index.nodes:
        operands = list(map(index.tensor, node.all_input_nodes))
        if node.op != "call_function" or not any(map(is_float, (node, *operands))):
            continue
        *outer, module = ["", *module_paths(node)]
        kind = ops.plain_name(node).rpartition(":")[2] or op_name(node)
        after = last_layer.get(module, "")
        addresses[node] = f"{module}:{kind}:{counts[module, kind, after]}{after}"
        counts[module, kind, after] += 1
        for at, operand in enumerate(operands):
            if operand.op == "get_attr":
                addresses.setdefault(operand, f"{addresses[node]}/{at}")
        # After a layer, each enclosing module starts to count its ops afresh.
        if kind in ops.WEIGHTED:
            for path in outer:
                last_layer[path] = "@" + module.removeprefix(f"{path}.")
    return addresses
