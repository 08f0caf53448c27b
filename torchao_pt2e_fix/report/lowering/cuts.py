"""Cut a converted model short, and bisect for the first layer that goes wrong.

    x -> q -> dq -> conv -> relu -> q -> dq -> linear -> q -> dq
                                          ^ a cut                ^ a cut

A cut returns one tensor of the model, and drops what comes after it. A fault in a layer shows in
every cut that depends on that layer. So the search is that of `git bisect`: a cut that is bad
leaves only its ancestors as suspects, and one that is good clears them.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from torch.fx import GraphModule, Node

from ...compat.fx import return_one_tensor
from ...graph import ops
from ...graph.constants import Constants
from ...graph.editing import erase_unused, tidy
from ...graph.index import GraphIndex
from ...observing.copying import copy_model
from ...running.passes import progress

_MOST_UNTESTABLE = 3  # The search ends after so many cuts that could not be judged.


class Culprit(NamedTuple):
    """What the search found."""

    ops: list[Node]  # between the last good cuts and the first bad one; none if it gave up
    is_bracketed: bool = False  # A cut before these ops was good, and one with them was bad.


def is_static(node: Node) -> bool:
    """Whether it is a quantize or dequantize op with one scale that is fixed in the graph."""
    return (ops.is_quantize(node) or ops.is_dequantize(node)) and isinstance(node.args[1], float)


def cut_at(converted: GraphModule, last: Node) -> GraphModule:
    """Return a copy that takes the model's inputs, and returns the tensor `last` alone."""
    model = copy_model(converted, shares_weights=True)
    nodes = list(model.graph.nodes)
    position = [node.name for node in nodes].index(last.name)
    return_one_tensor(model.graph, nodes[position])
    erase_unused(nodes[position + 1 : -1])  # These may write, and so would not count as dead.
    tidy(model)
    return model


class Cuts:
    """The places at which a converted model can be cut."""

    def __init__(self, converted: GraphModule) -> None:
        self.model = converted
        index = GraphIndex(converted)
        self.has_writes = bool(index.storages)
        constants = Constants(converted, index.storages)
        self.ops = [x for x in index.nodes if self._computes(x, index) and x not in constants]
        self.bit = {op: 1 << at for at, op in enumerate(self.ops)}
        # For each node, the set of ops that it depends on, itself included, as the bits of an int.
        self.behind: dict[Node, int] = {}
        for node in index.nodes:
            sets = map(self.behind.__getitem__, node.all_input_nodes)
            self.behind[node] = functools.reduce(operator.or_, sets, self.bit.get(node, 0))
        places = (x for x in reversed(index.nodes) if self.behind[x] and self._ends_a_kernel(x))
        self.places = {self.behind[x]: x for x in places}
        inputs = [x for x in index.nodes if not self.behind[x] and x not in constants]
        self.before_all = next(filter(self._ends_a_kernel, inputs), None)  # a quantized input

    @staticmethod
    def _computes(node: Node, index: GraphIndex) -> bool:
        name = ops.name_of(node)
        is_float = index.carries_floats(node) or bool(ops.written_operands(node))
        return bool(name) and "quantize" not in name and is_float and ops.reads_values(node)

    @staticmethod
    def _ends_a_kernel(node: Node) -> bool:
        """Whether it is a static dequantize op, or a layer whose result is not quantized."""
        if ops.weights_of(node):
            return not is_static(node.all_input_nodes[0])
        return ops.is_dequantize(node) and is_static(node)

    def bisect(
        self, bad: Node, is_bad: Callable[[GraphModule], bool | None], brackets: bool = False
    ) -> Culprit:
        """Find the first ops that go wrong, given a tensor that is `bad`.

        `is_bad` gets a cut model, and returns None if it cannot judge it. If the search
        `brackets` the ops, it goes on until it has tried a cut on either side of them.
        """
        # Through a buffer, a tensor can depend on any op of an earlier call.
        suspects = sum(self.bit.values()) if self.has_writes else self.behind[bad]
        places = dict(self.places)
        verdicts: list[bool | None] = []
        expected = math.ceil(math.log2(len(places) + 1))
        with progress("Lowering parts of the model", expected, "part") as tick:
            while useful := [x for x in places if 0 < x & suspects < suspects]:
                # Take the cut that holds nearest to half of the suspects. If it is bad, only its
                # own ops stay suspect. If it is good, only the others do.
                half = suspects.bit_count() / 2
                part = min(useful, key=lambda x: abs((x & suspects).bit_count() - half))
                verdicts.append(is_bad(cut_at(self.model, places.pop(part))))
                tick()
                if verdicts[-1] is not None:
                    suspects &= part if verdicts[-1] else ~part
                elif verdicts.count(None) == _MOST_UNTESTABLE:
                    return Culprit([])
        if None in verdicts and False not in verdicts:
            return Culprit([])
        # For the first ops no cut has been good yet, and for the last ones none has been bad.
        if brackets and False not in verdicts and self.before_all:
            verdicts.append(is_bad(cut_at(self.model, self.before_all)))
        holding_them = [x for x in places if x & suspects == suspects]
        if brackets and True not in verdicts and holding_them:
            verdicts.append(is_bad(cut_at(self.model, places[min(holding_them)])))
        found = [op for op in self.ops if self.bit[op] & suspects]
        return Culprit(found, True in verdicts and False in verdicts)
