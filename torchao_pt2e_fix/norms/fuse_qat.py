"""Before QAT, let each conv see the weight that it will have once its batch norm is folded in.

    scale = gain / sqrt(running_var + eps)
    norm(conv(x, weight * scale, zeros) / scale + bias)

This is stock's graph, node for node, so that stock's convert can fold it. But the norm keeps its
own eps, momentum and mode.
"""

import copy
from collections.abc import Hashable

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Argument, Target

from ..compat.names import Q_ANNOTATION_KEY
from ..compat.tensors import Op
from ..graph.editing import Attributes, add_op_as_stock
from ..graph.ops import attribute, name_of
from ..graph.storages import find_storages
from ..problems import Problem
from ..sharing.annotations import Spec, is_annotated, redirected, references
from ..sites import Edge, EdgeOrNode
from .pairs import BATCH_NORM, CONVS, Pair, find_pairs, has_norms, norms_behind_views
from .placement import Placement

aten = torch.ops.aten

# In stock's order, on which the names of the new nodes depend.
FUSED_CONVS = (
    aten.conv1d.default,
    aten.conv2d.default,
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
)
_LEFT = (
    "QAT does not fuse this batch norm with its layer, and convert will not fold it, because {}."
)
_BEHIND_A_VIEW = (
    "it takes a slice or another view of the conv's result. Put the norm right after the conv, or "
    "pad the conv's input instead of cutting its result"
)


def _obstacle(pair: Pair, placement: Placement) -> str | None:
    """Return why this norm cannot be fused, or None if it can."""
    layer = pair.layer
    gain = pair.settings["weight"]
    if pair.is_linear:
        return "torchao fuses only convs. Use a Conv1d of kernel size 1, or fold it before training"
    if layer.target not in FUSED_CONVS:
        if isinstance(pair.layer.args[4] if len(layer.args) > 4 else None, str):
            return "its padding is given by name. Give it as numbers"
        return "torchao fuses only convs in one or two dimensions"
    if pair.norm.target is not BATCH_NORM:
        return "the norm is decomposed. Prepare the model before run_decompositions"
    if pair.settings["running_var"] is None:
        return "the norm keeps no running statistics"
    if not pair.has_channels_second:
        return "the norm acts on another axis than the conv's channels"
    if pair.is_transposed and pair.groups > 1:
        return "the transposed conv has groups"
    if len(layer.users) > 1:
        return "another op uses the conv's result too"
    if not placement.is_clear(layer, pair.norm, layer.all_input_nodes):
        return "the model writes to the conv's input between the two"
    if gain is not None and gain.op == "get_attr":
        value = attribute(gain)
        if not value.is_meta and not value.all():
            return "the norm's weight holds a zero, which fusing would divide by"
    return None


class _Fuser:
    def __init__(self, model: GraphModule, placement: Placement) -> None:
        self.model = model
        self.placement = placement
        self.attributes = Attributes(model)
        self.new_nodes: dict[Node, Node] = {}  # for each conv and norm
        self.new_inputs: dict[Edge, Node] = {}  # for a weight or bias, with its old conv
        self.new_tensors: dict[Node, Node] = {}  # the same, whichever conv it is
        self.reshaped: dict[Hashable, object] = {}

    def _reshaped_fake(self, vector: Node, shape: list[int]) -> object:
        """Return a fake result for a reshape. Like ones share it, since making one is slow."""
        if (value := vector.meta.get("val")) is None:
            return None
        key = (str(value.shape), value.dtype, value.device, value.requires_grad, *shape)
        if key not in self.reshaped:
            self.reshaped[key] = value.reshape(shape)
        return self.reshaped[key]

    def _give_affine_tensors(self, pair: Pair) -> None:
        """Give a norm with `affine=False` constant ones and zeros, which stock's fold needs."""
        variance = pair.settings["running_var"]
        for at, name, make in ((1, "weight", torch.ones_like), (2, "bias", torch.zeros_like)):
            if pair.settings[name] is None:
                target = f"{variance.target}_{name}"
                node = self.attributes.add(target, make(attribute(variance)), pair.norm)
                pair.norm.update_arg(at, node)

    def fuse(self, pair: Pair) -> Node:
        self._give_affine_tensors(pair)
        conv = pair.layer
        norm = pair.norm
        with conv.graph.inserting_before(self.placement.before(norm)):
            new_conv, new_norm = self._build(pair)
        self.placement.replace(norm, new_norm)
        conv.graph.erase_node(conv)
        self.new_nodes |= {conv: new_conv, norm: new_norm}
        return new_conv

    def _build(self, pair: Pair) -> tuple[Node, Node]:
        """Add the fused graph's nodes, and return the new conv and the new norm."""
        conv = pair.layer
        norm = pair.norm
        settings = pair.settings
        x = conv.all_input_nodes[0]
        weight = pair.weight
        bias = pair.bias
        variance = settings["running_var"]
        rank = 3 if conv.target in (aten.conv1d.default, aten.conv_transpose1d.default) else 4
        by_channel = [1, -1] + [1] * (rank - 2)
        by_filter = by_channel if pair.is_transposed else [-1] + [1] * (rank - 1)

        def op(name: str, target: Op, *args: Argument, like: Node) -> Node:
            return add_op_as_stock(norm, name, target, args, like.meta.get("val"))

        def reshape(name: str, vector: Node, shape: list[int]) -> Node:
            value = self._reshaped_fake(vector, shape)
            return add_op_as_stock(norm, name, aten.reshape.default, (vector, shape), value)

        def replacement_of(
            old: Node, name: str, target: Target, *args: Argument, **kwargs: Argument
        ) -> Node:
            node = conv.graph.create_node("call_function", target, args, kwargs, name=name)
            node.meta = old.meta
            if old is weight or old is bias:
                self.new_inputs[old, conv] = self.new_tensors[old] = node
            return node

        padded = op("add", aten.add.Tensor, variance, settings["eps"], like=variance)
        deviation = op("sqrt", aten.sqrt.default, padded, like=variance)
        scale = op("div", aten.div.Tensor, settings["weight"], deviation, like=variance)
        factors = reshape("reshape", scale, by_filter)
        scaled = replacement_of(weight, "mul", aten.mul.Tensor, weight, factors)
        zeros = None
        if bias is not None:
            options = {
                "dtype": getattr(x.meta.get("val"), "dtype", torch.float32),
                "pin_memory": False,
            }
            zeros = replacement_of(bias, "zeros_like", aten.zeros_like.default, bias, **options)
        new_conv = replacement_of(
            conv, name_of(conv), conv.target, x, scaled, zeros, *conv.args[3:]
        )
        divisor = reshape("reshape_1", scale, by_channel)
        result = op("div_1", aten.div.Tensor, new_conv, divisor, like=conv)
        if bias is not None:
            shift = reshape("reshape_2", bias, by_channel)
            result = op("add_1", aten.add.Tensor, result, shift, like=conv)
        for node in (x, scaled):
            if conv.meta.get("nn_module_stack") and "nn_module_stack" not in node.meta:
                node.meta["nn_module_stack"] = copy.copy(conv.meta["nn_module_stack"])
        return new_conv, replacement_of(norm, "batch_norm", BATCH_NORM, result, *norm.args[1:])

    def _moved(self, site: EdgeOrNode) -> EdgeOrNode:
        """Return the site that has taken the place of this one in the fused graph."""
        if not isinstance(site, tuple):
            return self.new_nodes.get(site) or self.new_tensors.get(site, site)
        if len(site) != 2 or not all(isinstance(node, Node) for node in site):
            return site  # `prepare` will say what is wrong with it.
        producer, consumer = (self.new_nodes.get(node, node) for node in site)
        return self.new_inputs.get(site, producer), consumer

    def move_annotations(self) -> None:
        """Make the keys and the references of every annotation name the new nodes."""
        old_nodes = {new: old for old, new in self.new_nodes.items()}
        for node in filter(is_annotated, self.model.graph.nodes):
            annotation = node.meta[Q_ANNOTATION_KEY]
            old = old_nodes.get(node, node)
            annotation.input_qspec_map = {
                self.new_inputs.get((key, old)) or self.new_nodes.get(key, key): self._spec(spec)
                for key, spec in annotation.input_qspec_map.items()
            }
            annotation.output_qspec = self._spec(annotation.output_qspec)

    def _spec(self, spec: Spec) -> object:
        return redirected(spec, self._moved) if references(spec) else spec


def fuse_norms(model: GraphModule) -> list[Problem]:
    """Fuse each norm with its conv for QAT, and return a problem for each that cannot be fused."""
    if not has_norms(model):
        return []
    model.graph.eliminate_dead_code()
    pairs = find_pairs(model, {*CONVS, "linear"})
    inputs = {pair.norm: pair.layer.all_input_nodes + pair.norm.all_input_nodes for pair in pairs}
    placement = Placement(model, find_storages(model), inputs)
    fusable = []
    problems = []
    for pair in pairs:
        if obstacle := _obstacle(pair, placement):
            del placement.moving[pair.norm]
            problems.append(Problem.at("norm-left", _LEFT.format(obstacle), pair.norm))
        else:
            fusable.append(pair)
    problems += (
        Problem.at("norm-left", _LEFT.format(_BEHIND_A_VIEW), x) for x in norms_behind_views(model)
    )
    fuser = _Fuser(model, placement)
    for target in FUSED_CONVS:
        batch = [pair for pair in fusable if pair.layer.target is target]
        for conv in list(map(fuser.fuse, sorted(batch, key=lambda pair: pair.bias is None))):
            conv.args = conv.args  # As in stock, this makes it the last user of its input.
    fuser.move_annotations()
    model.graph.eliminate_dead_code()  # `prepare` will generate the code.
    return problems
