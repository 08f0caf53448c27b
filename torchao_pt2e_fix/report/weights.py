"""How large the converted model's weights will be, and which of them stay in float."""

from __future__ import annotations

from collections import Counter

import torch
from torch.fx import Node

from ..graph import ops
from ..graph.constants import Constants
from ..graph.index import GraphIndex
from ..observing.statistics import dtype_of
from .records import Weights

_LARGEST = 5


def _stored_as(attribute: Node, index: GraphIndex, constants: Constants) -> set[torch.dtype]:
    """Convert folds each observer that gets the tensor, or a constant that is made of it."""
    dtypes, worklist, seen = set(), [attribute], set[Node]()
    while worklist:
        for user in worklist.pop().users.keys() - seen:
            seen.add(user)
            if user in index.observer_at:
                dtypes.add(dtype_of(index.observer_at[user]) or torch.float32)
            elif user in constants:
                worklist.append(user)
            elif ops.reads_values(user):
                dtypes.add(ops.attribute(attribute).dtype)
    return dtypes


def weigh(index: GraphIndex) -> Weights:
    constants, sizes = Constants(index.model, index.storages), {}
    for node in index.model.graph.find_nodes(op="get_attr"):
        if isinstance(tensor := ops.attribute(node), torch.Tensor):
            dtypes = _stored_as(node, index, constants) if node in constants else {tensor.dtype}
            for dtype in dtypes:
                sizes[str(node.target), dtype] = tensor.numel() * dtype.itemsize
    by_dtype = Counter[str]()
    for (_, dtype), size in sizes.items():
        by_dtype[str(dtype).removeprefix("torch.")] += size
    in_float = Counter(
        {name: size for (name, dtype), size in sizes.items() if dtype.is_floating_point}
    )
    return Weights(dict(by_dtype.most_common()), dict(in_float.most_common(_LARGEST)))
