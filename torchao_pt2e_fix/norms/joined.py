"""Write out an RMS norm that `equalize` has joined, for a backend that has no such op.

Arm takes the arithmetic of the norm into its delegate, but leaves `rms_norm` to the CPU.
"""

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from ..graph.editing import add_op_like

aten = torch.ops.aten

JOINED = "torchao_pt2e_fix_joined"  # in the metadata of such a norm


def _write_out(norm: Node) -> None:
    def add(target: object, *args: Argument) -> Node:
        return add_op_like(norm, target, *args)

    x, _, gain, eps = norm.args
    with norm.graph.inserting_before(norm):
        mean_square = add(aten.mean.dim, add(aten.mul.Tensor, x, x), [-1], True)
        root = add(aten.rsqrt.default, add(aten.add.Tensor, mean_square, eps))
        result = add(aten.mul.Tensor, add(aten.mul.Tensor, x, root), gain)
    norm.replace_all_uses_with(result)
    norm.graph.erase_node(norm)


def write_out_joined_norms(model: GraphModule) -> None:
    """An `rms_norm` that the model itself calls stays, as with stock."""
    norms = model.graph.find_nodes(op="call_function", target=aten.rms_norm.default)
    for norm in norms:
        if JOINED in norm.meta:
            _write_out(norm)
