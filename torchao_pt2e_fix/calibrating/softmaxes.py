"""Find the softmaxes of a graph: whole, inside fused attention, or written out.

    e = exp(x - max(x));  e / sum(e)        by hand, or by Arm's passes
    s = x - max(x);  s - log(sum(exp(s)))   the same for `log_softmax`
    x - logsumexp(x)

All that counts here is that an entry far below the others has no effect on them. So `log_softmax`
and `logsumexp` are softmaxes too.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from ..graph import ops
from ..graph.index import GraphIndex

_WHOLE = {"softmax", "_softmax", "_safe_softmax", "special_softmax"}
_WHOLE_LOG = {"log_softmax", "_log_softmax", "special_log_softmax"}
_LOG_SUM_EXP = {"logsumexp", "special_logsumexp"}
_ATTENTION = "scaled_dot_product_attention"


class Softmax(NamedTuple):
    operand: Node  # that carries the scores, or fused attention's mask
    readers: tuple[Node, ...]  # those of its ops that take `operand`, in order
    result: Node
    axis: int
    is_log: bool = False  # Its result then shows how far below the others an entry was.

    @property
    def is_attention(self) -> bool:
        return ops.name_of(self.result) == _ATTENTION

    def other_scores(self, operands: Mapping[Node, torch.Tensor]) -> torch.Tensor | int:
        """What it adds to `operand`, given the values of its operands."""
        if not self.is_attention:
            return 0
        given: Any = map_arg(ops.arguments(self.result), operands.__getitem__)
        query = given["query"].float()
        key = given["key"].float()
        if given.get("enable_gqa"):
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        return query @ key.mT * (given["scale"] or query.shape[-1] ** -0.5)


def _only_axis(reduction: Node) -> int | None:
    given = ops.arguments(reduction).get("dim")
    axes = [given] if isinstance(given, int) else list(given or ())
    return axes[0] if len(axes) == 1 else None


class _Matcher:
    """Matches the softmaxes that are written out, with or without observers in them."""

    def __init__(self, index: GraphIndex) -> None:
        self.index = index
        self.readers: dict[Node, dict[str, list[Node]]] = defaultdict(lambda: defaultdict(list))
        for tensor, user in index.edges():
            if ops.reads_values(user):
                self.readers[tensor][ops.name_of(user)].append(user)

    def _operand(self, node: Node, at: int = 0) -> Node:
        return self.index.tensor(node.all_input_nodes[at])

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

    def _subtraction_of(self, normalizer: Node, scores: Node) -> Node | None:
        """The op `scores - normalizer`, if nothing else reads `normalizer`."""
        found = self._only_readers(normalizer, "sub")
        return found[0] if found and self._operand(found[0]) is scores else None

    def _log_normalized(self, exp: Node) -> tuple[Node, Node] | None:
        """The sum over `exp`, and the op that subtracts its log from the operand of `exp`."""
        for total in self._only_readers(exp, "sum"):
            for log in self._only_readers(total, "log"):
                if result := self._subtraction_of(log, self._operand(exp)):
                    return total, result
        return None

    def _peak_of(self, shifted: Node) -> Node | None:
        """If `shifted` is `x - max(x)`, the op that finds that maximum."""
        if ops.name_of(shifted) != "sub":
            return None
        peak = self._operand(shifted, -1)
        op, at = ops.producer_of(peak)
        if (ops.name_of(op), at) not in (("amax", None), ("max", 0)):
            return None
        is_of_x = self._operand(op) is self._operand(shifted)
        return op if is_of_x and self._only_readers(peak, "sub") == [shifted] else None

    def from_exp(self, exp: Node) -> Softmax | None:
        plain = self._normalized(exp)
        if not (found := plain or self._log_normalized(exp)):
            return None
        total, result = found
        if (axis := _only_axis(total)) is None:
            return None
        readers = [exp] if plain else [exp, result]
        shifted = self._operand(exp)
        has_no_others = self._only_readers(shifted, *map(ops.name_of, readers))
        if has_no_others and (peak := self._peak_of(shifted)):
            readers = [peak, shifted]
        return Softmax(readers[0].all_input_nodes[0], tuple(readers), result, axis, not plain)

    def from_log_sum_exp(self, node: Node) -> Softmax | None:
        if (axis := _only_axis(node)) is None:
            return None
        if result := self._subtraction_of(node, self._operand(node)):
            return Softmax(node.all_input_nodes[0], (node, result), result, axis, is_log=True)
        return Softmax(node.all_input_nodes[0], (node,), node, axis)


def find_softmaxes(index: GraphIndex) -> Iterator[Softmax]:
    """Yield the graph's softmaxes. Fused attention counts only if it has a mask."""
    matcher = _Matcher(index)
    for node in index.nodes:
        name = ops.name_of(node)
        if name in _WHOLE | _WHOLE_LOG:
            axis = ops.arguments(node)["dim"]
            yield Softmax(node.all_input_nodes[0], (node,), node, axis, name in _WHOLE_LOG)
        elif name == _ATTENTION and (mask := ops.arguments(node)["attn_mask"]):
            if mask not in node.args[:3]:
                yield Softmax(mask, (node,), node, -1)
        elif name == "exp" and (softmax := matcher.from_exp(node)):
            yield softmax
        elif name in _LOG_SUM_EXP and (softmax := matcher.from_log_sum_exp(node)):
            yield softmax
