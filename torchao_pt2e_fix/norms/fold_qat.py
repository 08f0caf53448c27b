"""In convert, fold each norm that QAT fused into its conv, with the norm's own eps."""

from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from ..graph import ops
from ..graph.constants import Constants
from ..graph.editing import erase_unused
from ..graph.storages import find_storages
from ..observing.keep_float import KEPT_FLOAT
from ..problems import Problem
from ..sites import module_classes
from .folding import Fold, fold_all
from .fuse_qat import FUSED_CONVS
from .fused import Fused, find_fused, find_unfoldable
from .modes import carry_settings
from .pairs import BATCH_NORM, Pair, has_norms
from .placement import Placement

aten = torch.ops.aten
quantized = torch.ops.quantized_decomposed

_ROUND_TRIPS = {
    quantized.dequantize_per_channel.default: quantized.quantize_per_channel.default,
    quantized.dequantize_per_tensor.default: quantized.quantize_per_tensor.default,
}
UNFOLDABLE = (
    "QAT fused this batch norm with its conv, but convert cannot fold it: the quantizer quantizes "
    "the conv's result before the norm, or leaves the conv in float. The norm stays in the "
    "converted model, in eval mode. Cadence's own passes fold it when they lower the model. For "
    "another backend, have the quantizer annotate the conv and the norm as one pattern."
)


class _Foldable(NamedTuple):
    fused: Fused
    weight_ops: list[Node]  # the quantize and the dequantize op, or none
    bias_ops: list[Node]
    zeros: Node | None  # what the conv takes for a bias, behind `bias_ops`

    @property
    def sort_key(self) -> tuple[int, bool, bool, bool]:
        """Its place in stock's order, on which the names of the new nodes depend."""
        per_channel = any("per_channel" in str(op.target) for op in self.weight_ops)
        kind = FUSED_CONVS.index(self.fused.conv.target)
        return kind, not per_channel, self.zeros is None, not self.bias_ops


def _round_trip(node: object) -> tuple[Any, list[Node]]:
    """The float tensor behind `node`, and the quantize and dequantize ops between the two."""
    if isinstance(node, Node) and node.target in _ROUND_TRIPS and len(node.users) == 1:
        quantize = node.all_input_nodes[0]
        if quantize.target is _ROUND_TRIPS[node.target] and len(quantize.users) == 1:
            return quantize.args[0], [quantize, node]
    return node, []


def _foldable(fused: Fused, constants: Constants) -> _Foldable | None:
    """Return what it takes to fold this norm, or None if it cannot be folded.

    As in stock, the weight must be quantized. We also fold a conv that `keep_float` leaves in
    float.
    """
    given = ops.arguments(fused.conv)
    (scaled, weight_ops), (zeros, bias_ops) = map(_round_trip, (given["weight"], given["bias"]))
    if scaled is not fused.scaled_weight or len(scaled.users) > 1:
        return None
    if not weight_ops and KEPT_FLOAT not in fused.conv.meta:
        return None
    if bias_ops and (not weight_ops or bias_ops[0].target is not weight_ops[0].target):
        return None
    if fused.bias is None:
        if zeros is not None:
            return None
    elif getattr(zeros, "target", None) is not aten.zeros_like.default or len(zeros.users) > 1:
        return None
    tensors = (fused.weight, fused.bias, *Pair(fused.conv, fused.norm).norm_tensors)
    if not all(x in constants for x in tensors):
        return None
    return _Foldable(fused, weight_ops, bias_ops, zeros)


def _copy(old: Node, *first_args: Argument, suffix: str = "") -> Node:
    target: Any = old.target
    args = (*first_args, *old.args[len(first_args) :])
    name = target.overloadpacket.__name__
    node = old.graph.create_node("call_function", target, args, old.kwargs, name=name + suffix)
    node.meta = old.meta
    return node


def _unfuse(found: _Foldable, placement: Placement) -> Fold:
    """Put a plain conv and norm in the place of the fused graph."""
    fused = found.fused
    weight = found.fused.weight
    bias = found.fused.bias
    old_conv = fused.conv
    old_norm = fused.norm
    x = old_conv.all_input_nodes[0]
    # The conv must not move past a write to its input.
    stays = not placement.is_clear(old_conv, old_norm, [x])
    with x.graph.inserting_before(old_conv if stays else placement.before(old_norm)):
        for op in found.weight_ops:
            weight = _copy(op, weight)
        for op in found.bias_ops:
            bias = _copy(op, bias, suffix="_1")
        conv = _copy(old_conv, x, weight, bias)
        norm = _copy(old_norm, conv)
    fold = Fold(Pair(conv, norm), fused.weight, fused.bias, was_fused=True)
    if fused.weight.op == "get_attr":
        fused.weight.meta = fused.scaled_weight.meta
    placement.replace(old_norm, norm)
    old = [*fused.scaffolding, *found.weight_ops, *found.bias_ops, old_conv, found.zeros]
    erase_unused(sorted(filter(None, old)))
    return fold


def drop_batch_counters(model: GraphModule) -> None:
    """Stop counting batches in each `BatchNorm2d`, as stock does."""
    for node in model.graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        counts = node.all_input_nodes[0].op == "get_attr" and node.args[1] == 1
        if counts and "torch.nn.modules.batchnorm.BatchNorm2d" in module_classes(node):
            node.replace_all_uses_with(node.all_input_nodes[0])  # A second call counts on from it.
            model.graph.erase_node(node)


def fold_fused_norms(model: GraphModule, is_qat: bool) -> list[Problem]:
    """Fold the fused norms. Put those that cannot be folded in eval mode, and return them."""
    if not has_norms(model):
        return []
    model.graph.eliminate_dead_code()
    storages = find_storages(model)
    # Folding freezes the statistics, so the norms' own updates of them do not count.
    changing = [x for x in storages if not x.is_written_only_by(BATCH_NORM)]
    constants = Constants(model, changing)
    found = list(filter(None, (_foldable(fused, constants) for fused in find_fused(model))))
    # Turn each fused graph back into a plain conv and norm, and then fold those as for PTQ.
    moving = {x.fused.norm: x.fused.conv.all_input_nodes[:1] for x in found}
    placement = Placement(model, storages, moving)
    folds = [_unfuse(item, placement) for item in sorted(found, key=lambda item: item.sort_key)]
    fold_all(model, folds, constants)
    left = find_unfoldable(model) if is_qat else []
    for norm in left:  # The conv's weight is now fixed, so the statistics in it must be too.
        carry_settings(norm, norm, training=False)
    drop_batch_counters(model)
    model.graph.eliminate_dead_code()  # torchao's next pass generates the code.
    return [Problem.at("norm-left", UNFOLDABLE, norm) for norm in left]
