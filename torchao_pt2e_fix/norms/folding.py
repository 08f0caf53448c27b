"""Fold a batch norm into the weight and the bias of its conv or linear."""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node
from torch.nn.utils.fusion import fuse_conv_bn_weights, fuse_linear_bn_weights

from ..compat.flow import stock_gives_new_bias_a_value
from ..graph.constants import Constants
from ..graph.editing import Attributes
from ..graph.storages import find_storages
from ..problems import Problem
from ..sites import Edge
from .pairs import BATCH_NORM, Pair, find_pairs, has_norms

_TRAINING = (
    "it is in training mode, where it uses each batch's own statistics. Call model.eval() before "
    "exporting"
)
_NO_STATISTICS = "it keeps no running statistics"
_OTHER_AXIS = "it acts on another axis than the layer's channels"
_OTHER_READERS = "another op reads the layer's result too"
_CHANGING = "the layer's weights or the norm's change from call to call"


@dataclass(frozen=True)
class Fold:
    """A pair to fold. `weight` and `bias` are the float tensors, behind any quantize ops."""

    pair: Pair
    weight: Node
    bias: Node | None
    was_fused: bool = False  # by QAT

    @property
    def key(self) -> Hashable:
        """Equal for calls that get the same folded tensors."""
        nodes = (self.weight, self.bias, *self.pair.norm_tensors)
        names = [x.target if x is not None and x.op == "get_attr" else x for x in nodes]
        return *names, self.pair.settings["eps"], self.pair.is_transposed, self.pair.groups

    def readers(self) -> tuple[Node, Node]:
        """The ops that take the float weight and the float bias."""
        layer = self.pair.layer
        seen = (self.pair.weight, self.pair.bias)
        weight, bias = (
            layer if given is None or given is raw else given.all_input_nodes[0]
            for given, raw in zip(seen, (self.weight, self.bias), strict=True)
        )
        return weight, bias

    def compute(self, constants: Constants) -> tuple[torch.nn.Parameter, torch.nn.Parameter]:
        """Return the folded weight and bias.

        torch's own arithmetic computes them, so that they equal stock's bit for bit.
        """
        pair = self.pair
        eps = self.pair.settings["eps"]
        weight, bias = constants.value(self.weight), constants.value(self.bias)
        gain, shift, mean, variance = map(constants.value, pair.norm_tensors)
        gain = torch.ones_like(mean) if gain is None else gain
        shift = torch.zeros_like(mean) if shift is None else shift
        if pair.is_linear:
            return fuse_linear_bn_weights(weight, bias, mean, variance, eps, gain, shift)
        if not pair.is_transposed or pair.groups == 1:
            return fuse_conv_bn_weights(
                weight, bias, mean, variance, eps, gain, shift, transpose=pair.is_transposed
            )
        # The weight is (groups × in, out), and its output channels are (groups × out).
        by_output = weight.unflatten(0, (pair.groups, -1)).transpose(1, 2).flatten(0, 1)
        folded, bias = fuse_conv_bn_weights(by_output, bias, mean, variance, eps, gain, shift)
        folded = folded.unflatten(0, (pair.groups, -1)).transpose(1, 2).flatten(0, 1)
        return torch.nn.Parameter(folded.contiguous(), weight.requires_grad), bias


class _NormFolder:
    """Stores the folded tensors, and points each layer at its own."""

    def __init__(self, model: GraphModule, folds: list[Fold]) -> None:
        self.attributes = Attributes(model)
        self.names: dict[Hashable, tuple[str, str]] = {}  # of the folded weight and bias
        # An attribute is overwritten by its first fold, unless something else reads it too.
        folded = set()
        for fold in folds:
            folded |= set(zip((fold.weight, fold.bias), fold.readers(), strict=True))
        readers: dict[object, list[Edge]] = defaultdict(list)
        for node in model.graph.find_nodes(op="get_attr"):
            readers[node.target] += [(node, user) for user in node.users]
        self.spare = {name for name, edges in readers.items() if folded.issuperset(edges)}

    def _store(self, old: Node, value: torch.nn.Parameter) -> str:
        """Store a folded tensor, under the old one's name if nothing else reads that."""
        if old.op == "get_attr" and old.target in self.spare:
            self.spare.remove(old.target)
            name = str(old.target)
        else:
            stem = old.target if old.op == "get_attr" else old.name
            name = self.attributes.unused_name(f"{stem}_folded")
        self.attributes.set(name, value)
        return name

    def apply(self, fold: Fold, weight: torch.nn.Parameter, bias: torch.nn.Parameter) -> None:
        if fold.key not in self.names:
            weight_name = self._store(fold.weight, weight)
            if fold.bias is None:
                bias_name = self.attributes.unused_name(f"{weight_name}_bias")
                self.attributes.set(bias_name, bias)
            else:
                bias_name = self._store(fold.bias, bias)
            self.names[fold.key] = weight_name, bias_name
        weight_name, bias_name = self.names[fold.key]
        layer = fold.pair.layer
        (takes_weight, takes_bias) = fold.readers()
        self._point(takes_weight, 1 if takes_weight is layer else 0, fold.weight, weight_name)
        self._point(takes_bias, 2 if takes_bias is layer else 0, fold.bias, bias_name)
        # Assigning its arguments makes an op the last user of its inputs. The order is stock's.
        layer.args = layer.args
        _bypass(fold.pair)
        if fold.was_fused:
            layer.args = layer.args

    def _point(self, reader: Node, position: int, old: Node | None, name: str) -> None:
        if old is not None and old.target == name:
            return
        new = self.attributes.fetch(name, before=reader)
        if old is None and not stock_gives_new_bias_a_value(reader):
            new.meta.pop("val", None)
        reader.args = (*reader.args[:position], new, *reader.args[position + 1 :])


def _bypass(pair: Pair) -> None:
    """Make the norm's users read the layer's result."""
    norm = pair.norm
    if norm.target is BATCH_NORM:
        norm.replace_all_uses_with(pair.layer)
        norm.graph.erase_node(norm)
        return
    for user in norm.users:  # It gives a tuple, whose first element is the result.
        if user.target is operator.getitem and user.args[1] == 0:
            user.replace_all_uses_with(pair.layer)


def fold_all(model: GraphModule, folds: list[Fold], constants: Constants) -> None:
    """Fold each norm into its layer. A call whose weights are shared gets its own if need be."""
    first_calls = {fold.key: fold for fold in reversed(folds)}
    results = {key: fold.compute(constants) for key, fold in first_calls.items()}
    folder = _NormFolder(model, folds)
    for fold in folds:
        folder.apply(fold, *results[fold.key])


def _obstacle(pair: Pair, constants: Constants) -> str | None:
    """Return why this norm cannot be folded, or None if it can."""
    if pair.settings["running_var"] is None:
        return _NO_STATISTICS
    if pair.settings.get("training"):
        return _TRAINING
    if not pair.has_channels_second:
        return _OTHER_AXIS
    if pair.other_readers:
        return _OTHER_READERS
    if not all(x in constants for x in (pair.weight, pair.bias, *pair.norm_tensors)):
        return _CHANGING
    return None


def fold_norms(model: GraphModule, layers: set[str]) -> list[Problem]:
    """Fold each norm into its layer for PTQ, and return a problem for each that must stay."""
    if not has_norms(model):
        return []
    left: dict[Pair, str] = {}
    model.graph.eliminate_dead_code()
    # A fold can bring the next norm up to the layer, as in bn2(bn1(conv(x))).
    while pairs := [pair for pair in find_pairs(model, layers) if pair not in left]:
        constants = Constants(model, find_storages(model))
        left |= {pair: reason for pair in pairs if (reason := _obstacle(pair, constants))}
        fold_all(model, [Fold(p, p.weight, p.bias) for p in pairs if p not in left], constants)
        model.graph.eliminate_dead_code()
        # A decomposed norm survives its fold if something reads its other results.
        left |= {p: _OTHER_READERS for p in pairs if p not in left and p.norm in p.layer.users}
    model.recompile()
    start = "This batch norm is not folded into its conv or linear, because"
    problems = []
    for why in dict.fromkeys(left.values()):
        norms = [pair.norm for pair in left if left[pair] is why]
        problems.append(problem := Problem.at("norm-left", f"{start} {why}.", *norms))
        if why is _TRAINING:
            problem.warn()
        elif why is _OTHER_AXIS and "linear" in layers:
            # Stock warns here too, and programs filter for these first words.
            dataclasses.replace(problem, kind="Not fusing linear+bn").warn(UserWarning)
    return problems
