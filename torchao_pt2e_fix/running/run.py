"""Run a prepared model node by node, with a function in the place of each observer."""

from collections.abc import Callable

import torch
from torch.fx import GraphModule, Interpreter, Node

from ..compat.names import is_observer

AtObserver = Callable[[Node, torch.Tensor], torch.Tensor]


class Run(Interpreter):
    """Runs a prepared model node by node, and calls `at_observer` in the place of each observer.

    That holds in loop bodies too. By default the observers are skipped, so the pass is in float.
    """

    def __init__(self, model: GraphModule, at_observer: AtObserver = lambda _, x: x) -> None:
        super().__init__(model)
        self.at_observer = at_observer
        self.extra_traceback = False

    def run_node(self, node: Node) -> object:
        if node.op == "call_module" and is_observer(self.fetch_attr(str(node.target))):
            return self.at_observer(node, self.env[node.all_input_nodes[0]])
        return with_observers_replaced(super().run_node(node), self.at_observer)


def with_observers_replaced(part: object, at_observer: AtObserver) -> object:
    """Turn a loop body with observers into a function that calls `at_observer` in their place.

    Anything else is returned as it is.
    """
    if isinstance(part, GraphModule) and any(map(is_observer, part.modules())):
        return lambda *operands: Run(part, at_observer).run(*operands)
    return part
