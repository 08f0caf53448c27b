"""How large the converted model's weights will be, and which of them stay in float."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from ..compat.tensors import example_size
from ..graph import ops
from ..graph.constants import Constants, computed_from
from ..graph.index import GraphIndex
from ..observing.statistics import bits_of, dtype_of
from ..problems import Problem
from .records import Weights, show_bytes

_LARGEST = 5
_GROWS = (
    "Convert folds this constant, and so stores {} in the place of the {} of {}. Let the op that "
    "reads it broadcast it, with no expand or repeat, or keep that op in float."
)


class _Stored(NamedTuple):
    """One tensor that the converted model will store."""

    tensor: Node  # an attribute, or a constant that is made of one
    attribute: Node
    dtype: str
    size: int  # in bytes


def _stored(tensor: Node, attribute: Node, dtype: torch.dtype, bits: int) -> _Stored:
    value = ops.attribute(tensor) if tensor is attribute else tensor.meta.get("val")
    shape = getattr(value, "shape", ops.attribute(attribute).shape)
    name = str(dtype).removeprefix("torch.") if bits >= 8 else f"int{bits}"
    entries = math.prod(example_size(size) or 0 for size in shape)
    return _Stored(tensor, attribute, name, (entries * bits + 7) // 8)


def _stored_for(attribute: Node, index: GraphIndex, folded: set[Node]) -> Iterator[_Stored]:
    """Yield what the converted model will store for this attribute.

    That is a quantized copy for each observer that gets it, or a constant that is made of it. It
    also stays as it is if any other op needs it.
    """
    own = ops.attribute(attribute).dtype
    as_it_is = _stored(attribute, attribute, own, 8 * own.itemsize)
    if attribute not in folded:
        yield as_it_is
        return
    worklist = [attribute]
    seen = set[Node]()
    while worklist:
        tensor = worklist.pop()
        for user in tensor.users.keys() - seen:
            seen.add(user)
            if (observer := index.observer_at.get(user)) is not None:
                yield _stored(
                    tensor, attribute, dtype_of(observer) or torch.float32, bits_of(observer)
                )
            elif user in folded:
                worklist.append(user)
            elif ops.reads_values(user):
                yield as_it_is


def _all_stored(index: GraphIndex) -> list[_Stored]:
    constants = Constants(index.model, index.storages)
    attributes = index.model.graph.find_nodes(op="get_attr")
    # Convert folds nothing that is made of a constructor, such as `torch.ones`.
    folded = computed_from(
        filter(constants.__contains__, attributes),
        index.nodes,
        lambda node: node in constants and bool(node.all_input_nodes),
    )
    found: dict[tuple[object, str], _Stored] = {}
    for attribute in attributes:
        if isinstance(ops.attribute(attribute), torch.Tensor):
            for stored in _stored_for(attribute, index, folded):
                key = attribute.target if stored.tensor is attribute else stored.tensor
                found.setdefault((key, stored.dtype), stored)
    return list(found.values())


def weigh(index: GraphIndex) -> Weights:
    """Count the bytes that the converted model's tensors will take."""
    by_dtype = Counter[str]()
    in_float = Counter[str]()
    tables = Counter[str]()
    for stored in _all_stored(index):
        by_dtype[stored.dtype] += stored.size
        if "float" in stored.dtype:
            name = str(stored.attribute.target)
            in_float[name] += stored.size
            if any(ops.name_of(user) == "embedding" for user in stored.attribute.users):
                tables[name] += stored.size
    table = max(tables, key=tables.__getitem__) if 2 * tables.total() > by_dtype.total() else ""
    return Weights(dict(by_dtype.most_common()), dict(in_float.most_common(_LARGEST)), table)


def find_grown_constants(index: GraphIndex) -> Iterator[Problem]:
    """Find the constants that folding makes over twice as large, if the file feels that."""
    everything = _all_stored(index)
    total = sum(stored.size for stored in everything)
    for tensor, attribute, _, size in everything:
        before = ops.attribute(attribute).nbytes
        if tensor is not attribute and size > 2 * before and size - before > total / 10:
            message = _GROWS.format(show_bytes(size), show_bytes(before), attribute.target)
            yield Problem.at("constant-grows", message, tensor)
