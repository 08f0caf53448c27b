"""Put dropouts and norms in train or eval mode, and keep their settings."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..graph import ops
from ..graph.editing import add_op_as_stock
from ..graph.storages import find_storages
from ..problems import Problem
from ..sites import module_classes
from .pairs import BATCH_NORM
from .placement import Placement
from .split_dropouts import join_split_dropouts

aten = torch.ops.aten

# Stock replaces these with new nodes, in this order. The others it does not switch at all.
_REPLACED = (aten.dropout.default, aten.dropout_.default, BATCH_NORM)
_FLAGS = ("train", "training", "use_input_stats")
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_STOCK_MOMENTUM = 0.1
# In the metadata of a norm whose momentum of 0 is meant.
_HAS_TRAINED = "torchao_pt2e_fix_has_trained"
_DROPOUT_P = "torchao_pt2e_fix_dropout_p"  # in that of an attention in eval mode: its p in training


def is_dropout(node: Node) -> bool:
    return ops.plain_name(node) in ops.DROPOUTS


def is_norm(node: Node) -> bool:
    return node.target in (BATCH_NORM, aten.instance_norm.default)


def _is_random_in_training(node: Node) -> bool:
    name = ops.plain_name(node)
    if name in _RECURRENT:
        return ops.arguments(node)["dropout"] > 0
    return name in ops.DROPOUTS or name == "rrelu"


def _set_attention_mode(node: Node, training: bool) -> bool:
    """Turn an attention's dropout on or off, and return whether it has one.

    It has no flag for the mode: in eval mode its `dropout_p` is zero.
    """
    given = ops.arguments(node)
    if not (p := given.get("dropout_p") or node.meta.get(_DROPOUT_P)):
        return False
    node.meta = {**node.meta, _DROPOUT_P: p}
    position = list(given).index("dropout_p")
    if position < len(node.args):
        node.update_arg(position, p if training else 0.0)
    else:
        node.update_kwarg("dropout_p", p if training else 0.0)
    return True


def _follows_the_mode(node: Node) -> bool:
    """Whether a module of torch's own made it, such as `nn.Dropout2d`, which passes its mode on.

    Of a functional call the graph shows only the flag, and not where that came from.
    """
    classes = module_classes(node)
    return bool(classes) and classes[-1].startswith("torch.nn.modules.")


def _in_mode(node: Node, training: bool) -> dict[str, Any]:
    """Return the op's arguments in that mode. A norm with no running statistics has only one."""
    given = ops.arguments(node)
    if "running_var" in given and given["running_var"] is None:
        return given
    return {name: training if name in _FLAGS else value for name, value in given.items()}


def carry_settings(old: Node, new: Node, training: bool) -> None:
    """Give `new` the arguments of `old`, in that mode."""
    given = _in_mode(old, training)
    if old.target is BATCH_NORM and given["momentum"] == 0 and given["running_var"] is not None:
        if ops.arguments(old)["training"] or _HAS_TRAINED in old.meta:
            new.meta[_HAS_TRAINED] = True
        elif training:
            given["momentum"] = _STOCK_MOMENTUM
            message = (
                "This batch norm was exported in eval mode with a momentum of 0, which is how "
                f"momentum=None looks. It trains with {_STOCK_MOMENTUM}. To choose, set a momentum "
                "and export in train mode."
            )
            Problem.at("momentum", message, old).warn()
    if (args := tuple(given.values())) != new.args:
        new.args = args
        new.kwargs = {}


def ops_in_train_mode(model: GraphModule) -> list[Node]:
    """The dropouts that drop and the norms that update their statistics, in subgraphs too."""

    def trains(node: Node) -> bool:
        given = ops.arguments(node)
        if is_norm(node) or _is_random_in_training(node):
            return given.get("p") != 0 and _in_mode(node, training=False) != given
        return bool(given.get("dropout_p"))

    graphs = (module.graph for module in ops.graphs_of(model))
    return [node for graph in graphs for node in graph.nodes if trains(node)]


def _set_in_place(model: GraphModule, nodes: Iterable[Node], training: bool) -> None:
    """Set the mode of these nodes, and let each keep its name."""
    nodes = [node for node in nodes if node.target in _REPLACED or _follows_the_mode(node)]
    for node in nodes:
        carry_settings(node, node, training)
    if nodes:
        model.recompile()


def _set_attention_modes(model: GraphModule, training: bool) -> None:
    for graph in ops.graphs_of(model):
        changed = [node for node in graph.graph.nodes if _set_attention_mode(node, training)]
        if changed:
            graph.recompile()


def _blocks_in(model: GraphModule) -> list[GraphModule]:
    """Return the `no_grad` and autocast blocks. In other subgraphs a norm must not write."""
    graphs = [model]
    for graph in graphs:
        graphs += [block.body for block in map(ops.block_of, graph.graph.nodes) if block]
    return graphs[1:]


def set_eval_in_place(model: GraphModule) -> None:
    """Put all dropouts and norms in eval mode, and let every node keep its name."""
    _set_attention_modes(model, training=False)
    join_split_dropouts(model)
    for graph in ops.graphs_of(model):
        nodes = [x for x in graph.graph.nodes if is_norm(x) or _is_random_in_training(x)]
        _set_in_place(graph, nodes, training=False)


def _set_modes(model: GraphModule, nodes: list[Node], training: bool) -> None:
    """Set the mode of these nodes. Those that stock replaces get new nodes, with stock's names."""
    replaced = [node for target in _REPLACED for node in nodes if node.target is target]
    placement = Placement(model, find_storages(model), {x: x.all_input_nodes for x in replaced})
    for node in nodes:
        if node.target not in _REPLACED and _follows_the_mode(node):
            carry_settings(node, node, training)
    for node in replaced:
        with model.graph.inserting_before(placement.before(node)):
            args = tuple(_in_mode(node, training).values())
            value = node.meta.get("val")
            new = add_op_as_stock(node, ops.name_of(node), node.target, args, value)
        carry_settings(node, new, training)
        placement.replace(node, new)


def set_dropout_modes(model: GraphModule, training: bool) -> None:
    _set_attention_modes(model, training)
    join_split_dropouts(model)
    for subgraph in ops.graphs_of(model)[1:]:
        _set_in_place(subgraph, filter(_is_random_in_training, subgraph.graph.nodes), training)
    if any(map(_is_random_in_training, model.graph.nodes)):
        model.graph.eliminate_dead_code()
        _set_modes(model, list(filter(_is_random_in_training, model.graph.nodes)), training)
        model.recompile()


def set_norm_modes(model: GraphModule, training: bool) -> None:
    for block in _blocks_in(model):
        _set_in_place(block, filter(is_norm, block.graph.nodes), training)
    model.graph.eliminate_dead_code()
    _set_modes(model, list(filter(is_norm, model.graph.nodes)), training)
    model.recompile()
