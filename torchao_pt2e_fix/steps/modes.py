"""Switch dropouts and norms between train and eval, and keep their settings."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..aliasing import ops
from ..aliasing.storages import find_storages
from .editing import add_pattern_op
from .norms import BATCH_NORM
from .placement import Placement

aten = torch.ops.aten

# Stock replaces these with new nodes, in this order. The others it does not switch at all.
_REPLACED = (aten.dropout.default, aten.dropout_.default, BATCH_NORM)
_FLAGS = ("train", "training", "use_input_stats")


def is_dropout(node: Node) -> bool:
    return ops.name_of(node).removesuffix("_") in ops.DROPOUTS


def is_norm(node: Node) -> bool:
    return node.target in (BATCH_NORM, aten.instance_norm.default)


def in_mode(node: Node, training: bool) -> tuple[Any, ...]:
    """The op's arguments in that mode. A norm with no running statistics has only one mode."""
    given = ops.arguments(node)
    if given.get("running_var", ...) is None:
        return tuple(given.values())
    return tuple(training if name in _FLAGS else value for name, value in given.items())


def _switch(model: GraphModule, nodes: list[Node], training: bool) -> None:
    replaced = [node for target in _REPLACED for node in nodes if node.target is target]
    placement = Placement(model, find_storages(model), {x: x.all_input_nodes for x in replaced})
    for node in nodes:
        if node.target not in _REPLACED:
            node.args, node.kwargs = in_mode(node, training), {}
    for node in replaced:
        with model.graph.inserting_before(placement.before(node)):
            args, value = in_mode(node, training), node.meta.get("val")
            new = add_pattern_op(node, ops.name_of(node), node.target, args, value)
        placement.replace(node, new)


def switch_dropouts(model: GraphModule, train_to_eval: bool) -> None:
    if any(map(is_dropout, model.graph.nodes)):
        model.graph.eliminate_dead_code()
        _switch(model, list(filter(is_dropout, model.graph.nodes)), not train_to_eval)
        model.recompile()


def switch_norms(model: GraphModule, train_to_eval: bool) -> None:
    model.graph.eliminate_dead_code()
    _switch(model, list(filter(is_norm, model.graph.nodes)), not train_to_eval)
    model.recompile()
