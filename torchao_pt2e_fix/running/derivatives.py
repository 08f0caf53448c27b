"""A pass that can be differentiated, whatever ops the model has."""

import torch
from torch.fx import GraphModule, Node

from ..compat.tensors import higher_order_name, tree_leaves, tree_map_only
from .run import AtObserver, Run


def _with_gradients(values: object) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.requires_grad]


class DifferentiableRun(Run):
    """A pass in which a subgraph, or an op with no derivative, passes no gradient on.

    It can be run again and again. `has_cut` tells whether it has met such an op.
    """

    def __init__(self, model: GraphModule, at_observer: AtObserver) -> None:
        super().__init__(model, at_observer)
        self.has_derivative: dict[object, bool] = {}  # by operator

    @property
    def has_cut(self) -> bool:
        return not all(self.has_derivative.values())

    def run_node(self, node: Node) -> object:
        if higher_order_name(node):
            self.has_derivative[node.target] = False
            with torch.no_grad():
                return super().run_node(node)
        result = super().run_node(node)
        if node.op == "call_function" and node.target not in self.has_derivative:
            self._try_derivative(node, result)
        if self.has_derivative.get(node.target, True):
            return result
        return tree_map_only(torch.Tensor, torch.Tensor.detach, result)

    def _try_derivative(self, node: Node, result: object) -> None:
        """Try each kind of op once, where it first gets an operand with a gradient."""
        operands = _with_gradients([self.env[x] for x in node.all_input_nodes])
        sums = [x.sum() for x in _with_gradients(result)]
        if not operands or not sums:
            return
        try:
            torch.autograd.grad(sums, operands, retain_graph=True, allow_unused=True)
            self.has_derivative[node.target] = True
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # That is how torch says that it knows none.
            self.has_derivative[node.target] = False
