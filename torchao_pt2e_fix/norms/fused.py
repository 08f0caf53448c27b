"""Recognize a conv and norm that QAT fused, with or without observers and quantize ops in it."""

from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node

from ..compat.tensors import Op
from ..graph import ops
from ..observing.keep_float import KEPT_FLOAT
from .fuse_qat import FUSED_CONVS
from .pairs import BATCH_NORM

aten = torch.ops.aten


@dataclass(frozen=True)
class Fused:
    """The nodes of the graph that `fuse_qat` draws."""

    norm: Node
    conv: Node
    padded_variance: Node
    scaled_weight: Node
    bias_shift: Node | None  # the reshape of the conv's bias
    scaffolding: list[Node]  # all the ops that folding removes, but the norm and the conv

    @property
    def weight(self) -> Node:
        return self.scaled_weight.all_input_nodes[0]

    @property
    def bias(self) -> Node | None:
        return self.bias_shift and self.bias_shift.all_input_nodes[0]


def _calls(node: object, target: Op, users: int = 1) -> bool:
    return isinstance(node, Node) and node.target is target and len(node.users) == users


def _match(norm: Node) -> Fused | None:
    """Walk back from the norm, and return the fused graph around it if there is one."""
    settings = ops.arguments(norm)
    # Match `conv / reshape(scale) + reshape(bias)` from the outside in. The bias is optional.
    unscaled = settings["input"]
    shift = None
    extra = []
    if _calls(unscaled, aten.add.Tensor) and _calls(unscaled.args[1], aten.reshape.default):
        extra = [unscaled.args[1], unscaled]
        unscaled, shift = unscaled.args
    if not _calls(unscaled, aten.div.Tensor):
        return None
    conv, divisor = unscaled.args
    if not any(_calls(conv, target) for target in FUSED_CONVS):
        return None
    if not _calls(divisor, aten.reshape.default):
        return None
    # Then match `scale = gain / sqrt(running_var + eps)`, with this norm's own tensors.
    if not _calls(scale := divisor.args[0], aten.div.Tensor, users=2):
        return None
    gain, deviation = scale.args
    if gain is not settings["weight"] or not _calls(deviation, aten.sqrt.default):
        return None
    padded = deviation.args[0]
    if not _calls(padded, aten.add.Tensor) or padded.args[0] is not settings["running_var"]:
        return None
    # The scale's other user must be the one that scales the weight.
    (factors,) = (user for user in scale.users if user is not divisor)
    if not _calls(factors, aten.reshape.default):
        return None
    (scaled,) = factors.users
    if scaled.target is not aten.mul.Tensor:
        return None
    scaffolding = [padded, deviation, scale, factors, scaled, divisor, unscaled, *extra]
    return Fused(norm, conv, padded, scaled, shift, scaffolding)


def find_fused(model: GraphModule) -> list[Fused]:
    """Find the fused convs and norms that have no observer and no quantize op between the two."""
    norms = model.graph.find_nodes(op="call_function", target=BATCH_NORM)
    return list(filter(None, map(_match, norms)))


def _was_fused(norm: Node) -> bool:
    """Whether the graph computes `weight / sqrt(running_var + eps)` for this norm, as fusing does.

    Unlike `_match`, this holds whatever observers or quantize ops stand behind the conv.
    """
    nodes = ops.nodes_in(ops.arguments(norm)["running_var"])
    for target in (aten.add.Tensor, aten.sqrt.default, aten.div.Tensor, aten.reshape.default):
        nodes = [user for node in nodes for user in node.users if user.target is target]
    return len(nodes) >= 2  # One reshape scales the weight, and one scales the result back.


def find_unfoldable(model: GraphModule) -> list[Node]:
    """Find the norms that QAT fused, and that convert cannot fold or has not folded."""
    foldable = {
        fused.norm
        for fused in find_fused(model)
        if fused.conv.all_input_nodes[1].op == "call_module" or KEPT_FLOAT in fused.conv.meta
    }
    norms = model.graph.find_nodes(op="call_function", target=BATCH_NORM)
    return [norm for norm in norms if norm not in foldable and _was_fused(norm)]
