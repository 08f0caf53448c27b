"""Take ops out of a graph while a quantizer's passes run, and put them back afterwards."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.fx import Graph, GraphModule, Node

from . import ops
from .editing import Attributes, erase_unused


class SetAside:
    """`nodes` may read the model's inputs and each other, and no other op may read them."""

    def __init__(self, model: GraphModule, nodes: Iterable[Node]) -> None:
        nodes, self.graph = sorted(nodes), Graph()
        copies = {
            x: self.graph.placeholder(x.name) for x in model.graph.find_nodes(op="placeholder")
        }
        for node in nodes:
            copies[node] = self.graph.node_copy(node, copies.__getitem__)
        self.parts = {str(x.target): ops.attribute(x) for x in nodes if x.op != "call_function"}
        erase_unused(nodes)
        model.recompile()

    def put_back(self, model: GraphModule) -> None:
        """They go first, under their old names. Passes may rename inputs, but keep their order."""
        for name, part in self.parts.items():
            path = name.rpartition(".")[0]
            if path not in dict(model.named_modules(remove_duplicate=False)):
                model.add_submodule(path, torch.nn.Module())
            if isinstance(part, torch.Tensor):
                Attributes(model).set(name, part)
            else:
                model.add_submodule(name, part)
        inputs = model.graph.find_nodes(op="placeholder")
        copies = dict(zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True))
        with model.graph.inserting_before(inputs[-1].next):
            model.graph.graph_copy(self.graph, copies)
        taken = {node.name for node in model.graph.nodes}
        for old, new in copies.items():
            if old.op == "placeholder":
                new.users = dict.fromkeys(sorted(new.users, key=lambda x: x not in copies.values()))
            elif old.name not in taken:
                new.name = old.name
        model.recompile()
