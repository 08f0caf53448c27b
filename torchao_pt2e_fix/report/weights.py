"""How large the converted model's weights will be, and which of them stay in float."""

from collections import Counter

import torch
from torch.fx import Node

from ..graph import ops
from ..graph.constants import Constants
from ..graph.index import GraphIndex
from ..observing.statistics import bits_of, dtype_of
from .records import Weights

_LARGEST = 5


def _stored_as(
    attribute: Node, index: GraphIndex, constants: Constants
) -> set[tuple[torch.dtype, int]]:
    """Return each dtype, with its bits, in which the converted model will store this attribute.

    Convert stores a quantized copy for each observer that gets it, or a constant that is made of
    it.
    """
    own = ops.attribute(attribute).dtype
    if attribute not in constants:
        return {(own, 8 * own.itemsize)}
    dtypes, worklist, seen = set(), [attribute], set[Node]()
    while worklist:
        for user in worklist.pop().users.keys() - seen:
            seen.add(user)
            if user in index.observer_at:
                observer = index.observer_at[user]
                dtypes.add((dtype_of(observer) or torch.float32, bits_of(observer)))
            elif user in constants:
                worklist.append(user)
            elif ops.reads_values(user):
                dtypes.add((own, 8 * own.itemsize))
    return dtypes


def weigh(index: GraphIndex) -> Weights:
    """Count the bytes that the converted model's tensors will take."""
    constants, sizes = Constants(index.model, index.storages), {}
    for node in index.model.graph.find_nodes(op="get_attr"):
        if isinstance(tensor := ops.attribute(node), torch.Tensor):
            for dtype, bits in _stored_as(node, index, constants):
                name = str(dtype).removeprefix("torch.") if bits >= 8 else f"int{bits}"
                sizes[str(node.target), name] = (tensor.numel() * bits + 7) // 8
    by_dtype, in_float = Counter[str](), Counter[str]()
    for (attribute, name), size in sizes.items():
        by_dtype[name] += size
        if "float" in name:
            in_float[attribute] += size
    return Weights(dict(by_dtype.most_common()), dict(in_float.most_common(_LARGEST)))
