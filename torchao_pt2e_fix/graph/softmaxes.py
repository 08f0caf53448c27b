"""Find the softmaxes of a graph: whole, inside fused attention, or decomposed as Arm's passes do.

e = exp(x - amax(x));  e * reciprocal(sum(e))
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from . import ops
from .index import GraphIndex

_WHOLE = {"softmax", "_softmax", "_safe_softmax"}
_ATTENTION = "scaled_dot_product_attention"


class Softmax(NamedTuple):
    operand: Node  # that carries the scores, or fused attention's mask
    readers: tuple[Node, ...]  # those of its ops that take `operand`, in order
    result: Node
    axis: int

    @property
    def is_attention(self) -> bool:
        return ops.name_of(self.result) == _ATTENTION

    def other_scores(self, operands: Mapping[Node, torch.Tensor]) -> torch.Tensor | int:
        """What it adds to `operand`, given the values of its operands."""
        if not self.is_attention:
            return 0
        given: Any = map_arg(ops.arguments(self.result), operands.__getitem__)
        query, key = given["query"].float(), given["key"].float()
        if given.get("enable_gqa"):
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        return query @ key.mT * (given["scale"] or query.shape[-1] ** -0.5)


class _Decomposed:
    def __init__(self, index: GraphIndex) -> None:
        self.index = index
        self.readers: dict[Node, dict[str, list[Node]]] = defaultdict(lambda: defaultdict(list))
        for tensor, user in index.edges():
            if ops.reads_values(user):
                self.readers[tensor][ops.name_of(user)].append(user)

    def _only_readers(self, tensor: Node, *names: str) -> list[Node]:
        """One reader of each name, if it has those and no others."""
        found = self.readers[tensor]
        is_match = found.keys() == {*names} and all(len(x) == 1 for x in found.values())
        return [found[name][0] for name in names] if is_match else []

    def _normalized(self, exp: Node) -> tuple[Node, Node] | None:
        """The sum over `exp`, and the op that divides by it."""
        if found := self._only_readers(exp, "sum", "div"):
            divisor = found[:1]
        elif found := self._only_readers(exp, "sum", "mul"):
            divisor = self._only_readers(found[0], "reciprocal")
        else:
            return None
        total, result = found
        is_match = divisor and self._only_readers(divisor[0], ops.name_of(result)) == [result]
        return (total, result) if is_match else None

    def match(self, exp: Node) -> Softmax | None:
        if not (found := self._normalized(exp)):
            return None
        axes = list(ops.arguments(found[0]).get("dim") or ())
        if len(axes) != 1:
            return None
        readers, shifted = [exp], self.index.tensor(exp.all_input_nodes[0])
        if ops.name_of(shifted) == "sub" and self._only_readers(shifted, "exp"):
            scores, peak = (
                shifted.all_input_nodes[0],
                self.index.tensor(shifted.all_input_nodes[-1]),
            )
            if ops.name_of(peak) == "amax" and self._only_readers(peak, "sub") == [shifted]:
                if self.index.tensor(peak.all_input_nodes[0]) is self.index.tensor(scores):
                    readers = [peak, shifted]
        return Softmax(readers[0].all_input_nodes[0], tuple(readers), found[1], axes[0])


def find_softmaxes(index: GraphIndex) -> Iterator[Softmax]:
    """Fused attention counts only if it has a mask."""
    decomposed = _Decomposed(index)
    for node in index.nodes:
        name = ops.name_of(node)
        if name in _WHOLE:
            yield Softmax(node.all_input_nodes[0], (node,), node, ops.arguments(node)["dim"])
        elif name == _ATTENTION and (mask := ops.arguments(node)["attn_mask"]):
            if mask not in node.args[:3]:
                yield Softmax(mask, (node,), node, -1)
        elif name == "exp" and (softmax := decomposed.match(node)):
            yield softmax
