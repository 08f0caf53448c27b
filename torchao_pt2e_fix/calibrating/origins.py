"""Find the op at which a NaN or an inf first appeared."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Container

import torch
from torch.fx import GraphModule, Node

from ..compat.tensors import tree_leaves
from ..graph.index import GraphIndex


def is_finite(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or not value.numel():
        return True
    ends = (value if value.element_size() > 1 else value.float()).aminmax()  # NaN spreads to both.
    return all(map(math.isfinite, ends))


class _Tracer(torch.fx.Interpreter):
    def __init__(self, model: GraphModule, masks: Container[Node]) -> None:
        super().__init__(model)
        self.masks, self.spoilt = masks, set[Node]()

    def run_node(self, node: Node) -> object:
        result = super().run_node(node)
        for value in tree_leaves(result):
            if node in self.masks and isinstance(value, torch.Tensor):
                value = value.clamp(min=0)  # -inf is in order here.
            if not is_finite(value):
                self.spoilt.add(node)
        return result


def origin_of(
    tensor: Node, index: GraphIndex, arguments: tuple[object, ...], masks: Container[Node]
) -> Node:
    """Run the model again, and follow the spoilt operands back from `tensor`."""
    tracer = _Tracer(index.model, masks)
    with contextlib.suppress(Exception):  # What ran up to there may tell enough.
        tracer.run(*arguments)
    # A buffer may be spoilt only because the batch has run before.
    state = {x for s in index.storages if s.base.op == "get_attr" for x in s.tensors}
    while spoilt := [x for x in tensor.all_input_nodes if x in tracer.spoilt]:
        tensor = min(spoilt, key=state.__contains__)
    return index.tensor(tensor)
