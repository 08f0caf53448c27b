"""Find the tensors that carry an attention mask to a softmax.

    softmax(matmul(q, k) * 0.125 + mask)

From each softmax we walk back through the ops that pass a masked entry on, here to the sum, the
product and `mask`, and stop at any other, here the matmul. These tensors are its `Region`. It holds
a mask if one of its constants or inputs has a value of -100 or less.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Node

from ..graph import ops
from ..graph.index import GraphIndex

MASK = -100.0  # the mildest value that counts as one

_SOFTMAXES = {"softmax", "_softmax", "_safe_softmax"}
_ADDS = {"add", "sub"}
_SELECTS = {
    *("masked_fill", "where", "maximum", "minimum", "max", "amax", "clamp", "clamp_min"),
    *("triu", "tril", "cat", "stack", "repeat", "clone", "lift_fresh_copy", "_to_copy", "detach"),
    *("to", "type_as", "contiguous", "reshape", "copy", "index", "index_select", "constant_pad_nd"),
    *("pad", "slice_scatter", "dropout"),
}
_CONSTRUCTORS = {"full", "full_like", "new_full", "scalar_tensor", "fill"}


class Place(NamedTuple):
    """How a tensor reaches a softmax."""

    gain: float  # the factor that it is multiplied by on the way
    is_addend: bool  # whether something is added to it on the way


@dataclass(eq=False)
class Region:
    places: dict[Node, Place] = field(default_factory=dict)
    inputs: list[Node] = field(default_factory=list)  # those of the places that are the model's
    constant: float = math.nan  # the mildest mask among its constants, as the softmax sees it


def mildest_mask(value: object, gain: float) -> float:
    """The greatest entry that is a mask, times `gain`. NaN if there is none."""
    if not isinstance(value, torch.Tensor | int | float):
        return math.nan
    masks = (entries := torch.as_tensor(value).detach())[entries <= MASK]
    return float(masks.max()) * gain if masks.numel() else math.nan


def milder(values: Iterable[float]) -> float:
    return max((value for value in values if not math.isnan(value)), default=math.nan)


class _Finder:
    def __init__(self, index: GraphIndex) -> None:
        self.index = index
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for tensor, user in index.edges():
            self.readers[tensor].append(user)

    def scores_of(self, node: Node) -> Node | None:
        """What `node` takes the softmax of, if it is one or is the `exp` of a decomposed one."""
        name = ops.name_of(node)
        if name == "scaled_dot_product_attention":
            return ops.arguments(node)["attn_mask"]
        is_decomposed = name == "exp" and "sum" in map(ops.name_of, self.readers[node])
        return node.all_input_nodes[0] if name in _SOFTMAXES or is_decomposed else None

    def _number(self, operand: object) -> float | None:
        if isinstance(operand, Node) and (tensor := self.index.tensor(operand)).op == "get_attr":
            value = ops.attribute(tensor)
            return float(value.detach()) if value.numel() == 1 else None
        return operand if isinstance(operand, int | float) else None

    def _operands(self, node: Node, place: Place) -> Iterator[tuple[object, Place]]:
        """The tensors and numbers from which a masked entry of `node` may come."""
        name = ops.name_of(node).removesuffix("_")
        if name in ("mul", "div"):
            for at in (1,) if name == "div" else (1, 0):
                factor = self._number(node.args[at]) or 0
                if factor <= MASK and name == "mul":  # as in (1 - keep) * -1e9
                    yield node.args[at], place
                elif factor > 0:
                    gain = place.gain * (factor if name == "mul" else 1 / factor)
                    yield node.args[1 - at], place._replace(gain=gain)
        elif name == "add":
            yield from ((x, place._replace(is_addend=True)) for x in node.args[:2])
        elif name == "sub":  # A decomposed softmax takes away each row's maximum.
            first, second = node.args[:2]
            yield first, place
            if isinstance(second, Node) and ops.name_of(self.index.tensor(second)) == "amax":
                yield second, place
        elif name in _CONSTRUCTORS:
            given = ops.arguments(node)
            yield from ((given[key], place) for key in ("fill_value", "value", "s") if key in given)
        elif name in _SELECTS or ops.view_edge(node):
            numbers = node.args[1:] if name in ("masked_fill", "where") else ()
            yield from ((x, place) for x in (*node.all_input_nodes, *numbers))

    def region(self, scores: Node, is_addend: bool) -> Region:
        region, constants = Region(), []
        due: list[tuple[object, Place]] = [(scores, Place(1.0, is_addend))]
        while due:
            item, place = due.pop()
            if not isinstance(item, Node):
                constants.append(mildest_mask(item, place.gain))
            elif (node := self.index.tensor(item)) not in region.places:
                if node in self.index.not_float or node in self.index.not_tensors:
                    continue
                region.places[node] = place
                if node.op == "get_attr":
                    constants.append(mildest_mask(ops.attribute(node), place.gain))
                elif node.op == "placeholder":
                    region.inputs.append(node)
                else:
                    due += self._operands(node, place)
        region.constant = milder(constants)
        return region


def find_regions(index: GraphIndex) -> dict[Node, list[Region]]:
    """The regions of each tensor whose values reach nothing but softmaxes."""
    finder, softmaxes = _Finder(index), set()
    regions: dict[Node, list[Region]] = defaultdict(list)
    for node in index.nodes:
        if scores := finder.scores_of(node):
            softmaxes.add(node)
            region = finder.region(scores, is_addend="attention" in ops.name_of(node))
            if region.inputs or not math.isnan(region.constant):
                for tensor in region.places:
                    regions[tensor].append(region)
    for tensor in sorted(regions, reverse=True):
        readers = (x for x in finder.readers[tensor] if ops.reads_values(x))
        if not all(x in regions or x in softmaxes or x in index.not_float for x in readers):
            del regions[tensor]
    return dict(regions)
