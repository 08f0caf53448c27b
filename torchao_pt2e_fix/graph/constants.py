"""Which tensors are the same in every call of a model."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from ..compat.tensors import schema_of
from . import ops
from .editing import with_ancestors
from .index import GraphIndex
from .storages import Storage


def computed_from(
    sources: Iterable[Node], nodes: Iterable[Node], can_run: Callable[[Node], bool]
) -> set[Node]:
    """Return `sources`, and the `nodes` that are computed from them alone by ops that `can_run`."""
    known = set(sources)
    for node in nodes:
        if known.issuperset(node.all_input_nodes) and can_run(node):
            known.add(node)
    return known


def is_pure(node: Node) -> bool:
    """Whether the node is an operator that gives the same result for the same operands."""
    return (
        node.target is operator.getitem or bool(schema_of(node.target)) and not ops.is_random(node)
    )


class Constants:
    """The attributes that are in none of the `written` storages, and what is computed from them."""

    def __init__(self, model: GraphModule, written: Iterable[Storage]) -> None:
        changing = {tensor for storage in written for tensor in storage.tensors}
        unwritten = [node for node in model.graph.nodes if node not in changing]
        self.nodes = computed_from((x for x in unwritten if x.op == "get_attr"), unwritten, is_pure)

    def __contains__(self, node: Node | None) -> bool:
        return node is None or node in self.nodes

    def value(self, wanted: Node | None) -> Any:
        """Compute a constant's value from the attributes that it depends on."""
        if wanted is None:
            return None
        values: dict[Node, torch.Tensor] = {}
        for node in sorted(with_ancestors([wanted])):
            values[node] = ops.attribute(node) if node.op == "get_attr" else run_op(node, values)
        return values[wanted]


def run_op(node: Node, values: Mapping[Node, torch.Tensor]) -> Any:
    """Call the node's op, with its operands taken from `values`."""
    assert callable(node.target)
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)


def independent_of_inputs(index: GraphIndex) -> set[Node]:
    """The constants of a prepared model, and what is computed from them behind observers."""
    written = {tensor for storage in index.storages for tensor in storage.tensors}
    nodes = [node for node in index.nodes if node not in written]
    attributes = (node for node in nodes if node.op == "get_attr")
    return computed_from(attributes, nodes, lambda x: x in index.observer_at or is_pure(x))
