"""Let the user's `score` call a lowered model just as it calls the float one.

A .pte takes its arguments by position, and returns a flat list. A score may pass keywords, and look
for `.logits` in the result.
"""

from typing import Any

from torch.fx import GraphModule

from ..compat.fx import example_arguments
from ..compat.tensors import leaves_by_path, tree_leaves


class LikeTheFloatModel:
    """Wraps what `lower` made of `converted`. Any other attribute is the lowered model's own.

    `has_adapted` tells whether a call needed more than the lowered model offers by itself.
    """

    def __init__(self, lowered: Any, converted: GraphModule) -> None:
        self.lowered = lowered
        self.has_adapted = False
        self._graph = converted.graph
        self._names = list(example_arguments(converted))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("lowered"), name)

    def eval(self) -> "LikeTheFloatModel":
        return self

    def __call__(self, *args: object, **kwargs: object) -> object:
        self.has_adapted |= bool(kwargs)
        result = self.lowered(*args, *(kwargs[name] for name in self._names[len(args) :]))
        returned = self._graph.output_node().args[0]
        expected = self._graph.process_outputs(returned)
        if leaves_by_path(result).keys() == leaves_by_path(expected).keys():
            return result
        self.has_adapted = True
        return self._graph.process_outputs(_in_place_of(tree_leaves(returned), tree_leaves(result)))


def _in_place_of(returned: list[object], results: list[object]) -> list[object]:
    """Put the lowered model's results in the places of the nodes that the graph returns.

    A .pte first returns the inputs that it changes, and a `lower` may leave out each None.
    """
    wanted = [x for x in returned if x is not None]
    given = iter([x for x in results if x is not None][-len(wanted) :])
    return [None if x is None else next(given) for x in returned]
