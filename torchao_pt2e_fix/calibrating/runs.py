"""Run a prepared model node by node, with a function in the place of its observers."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import GraphModule, Interpreter, Node

from ..compat.names import is_observer

AtObserver = Callable[[Node, torch.Tensor], torch.Tensor]


class Run(Interpreter):
    """`at_observer` takes the place of each call of an observer, in loop bodies too."""

    def __init__(self, model: GraphModule, at_observer: AtObserver) -> None:
        super().__init__(model)
        self.at_observer, self.extra_traceback = at_observer, False

    def run_node(self, node: Node) -> object:
        if node.op == "call_module" and is_observer(self.fetch_attr(str(node.target))):
            return self.at_observer(node, self.env[node.all_input_nodes[0]])
        result = super().run_node(node)
        if isinstance(result, GraphModule) and any(map(is_observer, result.modules())):
            return lambda *operands: Run(result, self.at_observer).run(*operands)
        return result
