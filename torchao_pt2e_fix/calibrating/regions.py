"""Find the observers whose tensors reach nothing but softmaxes. No value is looked at here.

    softmax(matmul(q, k) * 0.125 + mask)

From each softmax we walk back through the ops that work entry by entry or only move entries: here
the sum and the product. They and their observers are its `Region`. It is cheap to run again, which
is how `floors.py` tries what clipping one of those tensors would do.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from ..graph import ops
from ..graph.constants import Constants
from ..graph.index import GraphIndex
from .softmaxes import Softmax, find_softmaxes

# These add their first operand to a product of the others.
_ADD_TO_A_PRODUCT = {"baddbmm", "addbmm", "addmm", "addmv", "addr"}
# A mask meets the scores in one of these, unless both come in one input of the model.
_JOINS = {"add", "sub", "rsub", "addcmul", "addcdiv", "lerp", "maximum", "minimum", "fmin", "fmax"}
_JOINS |= ops.FILLING | _ADD_TO_A_PRODUCT
# To these, a log-probability that is far below the others is as good as any lower one.
_IGNORE_LOW_ENTRIES = {"exp", "argmax", "amax", "max", "topk", "softmax", "logsumexp"}


def _is_a_factor(tensor: Node, user: Node) -> bool:
    return ops.plain_name(user) in _ADD_TO_A_PRODUCT and tensor in user.args[1:]


@dataclass(eq=False)
class Region:
    """The ops before one softmax that are cheap to run again, and that nothing else depends on."""

    softmax: Softmax
    steps: list[Node]  # in graph order
    gains: dict[Node, float]  # for each observer, the known factor on its way to the softmax


class _RegionFinder:
    def __init__(self, index: GraphIndex, softmaxes: list[Softmax]) -> None:
        self.index = index
        self.constants = Constants(index.model, index.storages)
        lasting_writes = {op for x in index.storages if x.matters for _, op in x.writes}
        taken_by = defaultdict(set)
        for softmax in softmaxes:
            for reader in softmax.readers:
                taken_by[reader.all_input_nodes[0]].add(reader)
            taken_by[softmax.operand].add(softmax.readers[0])
        # Going backwards, a node is private if softmaxes and private nodes are its only readers.
        self.private: set[Node] = set()  # can be run again, and only softmaxes depend on them
        for node in reversed(index.nodes):
            readers = set(filter(ops.reads_values, node.users)) - taken_by[node]
            if readers <= self.private and not any(_is_a_factor(node, x) for x in readers):
                is_cheap = self._is_entrywise(node) or ops.plain_name(node) in _ADD_TO_A_PRODUCT
                if is_cheap and node not in lasting_writes:
                    self.private.add(node)

    def _is_entrywise(self, node: Node) -> bool:
        return node in self.index.observer_at or ops.is_pointwise(node) or ops.moves_entries(node)

    @functools.cached_property
    def _never_mixed(self) -> set[Node]:
        """The tensors whose lowest entries have no effect on any other entry of the outputs."""
        found: set[Node] = set()
        for node in reversed(self.index.nodes):
            if all(
                user.op == "output"
                or ops.plain_name(user) in _IGNORE_LOW_ENTRIES
                or (user in found and self._is_entrywise(user))
                for user in filter(ops.reads_values, node.users)
            ):
                found.add(node)
        return found

    def _factor(self, operand: object) -> float:
        """`operand` if it is one positive number, or else 1."""
        if isinstance(operand, Node) and (tensor := self.index.tensor(operand)) in self.constants:
            value = self.constants.value(tensor)
            is_number = isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta
            operand = value.item() if is_number else None
        return operand if isinstance(operand, int | float) and operand > 0 else 1

    def _operands(self, node: Node) -> Iterator[tuple[Node, float]]:
        """Yield each operand, with the known factor by which the op multiplies it."""
        name = ops.plain_name(node)
        for operand in node.all_input_nodes:
            if name in _ADD_TO_A_PRODUCT:
                yield operand, self._factor(ops.arguments(node)["beta"])
            elif name == "mul":
                first, second = node.args
                yield operand, self._factor(second if operand is first else first)
            elif name == "div" and operand is node.args[0]:
                yield operand, 1 / self._factor(node.args[1])
            else:
                yield operand, 1

    def region(self, softmax: Softmax) -> Region | None:
        """Walk back from the softmax. Return None unless an observer may see a mask on the way."""
        if softmax.is_log and softmax.result not in self._never_mixed:
            return None
        gains: dict[Node, float] = {}
        worklist = [(softmax.operand, 1.0)]
        may_be_masked = softmax.is_attention
        # Collect the private nodes behind this softmax, each with the product of the known factors
        # between it and the softmax.
        while worklist:
            node, gain = worklist.pop()
            may_be_masked |= node.op == "placeholder"
            if node in self.private and node not in gains:
                gains[node] = gain
                may_be_masked |= ops.plain_name(node) in _JOINS
                worklist += ((operand, gain * factor) for operand, factor in self._operands(node))
        steps: dict[Node, None] = {}  # Nothing before the first observer ever changes.
        for node in sorted(gains):
            if node in self.index.observer_at or any(x in steps for x in node.all_input_nodes):
                steps[node] = None
        observed = {x: gains[x] for x in steps if x in self.index.observer_at}
        return Region(softmax, list(steps), observed) if observed and may_be_masked else None


def find_regions(index: GraphIndex) -> list[Region]:
    if not (softmaxes := list(find_softmaxes(index))):
        return []
    return list(filter(None, map(_RegionFinder(index, softmaxes).region, softmaxes)))
