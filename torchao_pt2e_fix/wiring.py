"""What the graph allows: which tensors can be observed, and which observers are there already."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from ._compat import is_observer, yields_fake_tensor
from .state import find_writes


def _is_activation_post_process_node(node: Any, named_modules: dict[str, torch.nn.Module]) -> bool:
    """Whether `node` calls an observer or a fake quantize."""
    if not isinstance(node, Node) or node.op != "call_module":
        return False
    return is_observer(named_modules[str(node.target)])


def may_be_tensor(node: Node) -> bool:
    """False if export recorded that `node` gives something else, such as a tuple or a size."""
    value = node.meta.get("val")
    return value is None or isinstance(value, torch.Tensor)


def takes_output_observer(node: Node) -> bool:
    return yields_fake_tensor(node) and node.op != "output"


class Wiring:
    """One reading of a graph, before or after it is prepared."""

    def __init__(self, model: GraphModule, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.observer_at: dict[Node, torch.nn.Module] = {}
        self.behind: dict[Node, Node] = {}  # for an observer's node, the tensor that it observes
        for node in nodes:
            if node.op == "call_module":
                if is_observer(module := model.get_submodule(str(node.target))):
                    self.add_observer(node, module)
        self.writes = find_writes(model, nodes, self.behind)

    def add_observer(self, node: Node, observer: torch.nn.Module) -> None:
        self.observer_at[node] = observer
        self.behind[node] = self.tensor(node.all_input_nodes[0])

    def tensor(self, node: Node) -> Node:
        """`node`, or what it observes if it is an observer."""
        return self.behind.get(node, node)

    def edges(self) -> dict[tuple[Node, Node], Node]:
        """Each edge between the model's own nodes, with the argument that carries it."""
        return {
            (self.tensor(argument), node): argument
            for node in self.nodes
            if node not in self.behind
            for argument in node.all_input_nodes
        }
