"""Tell for each entry of an output which tensor it came from, or that the model filled it in.

    cat([box, score], 1).masked_fill(unused, -1e4)     gives     [1, 1, 1, 1, 2, 2, 0]

The ops at the end of the graph that only move entries are run twice more, on stand-ins: once with
each source all zeros, and once with each all its number. The difference is the answer, and a
constant gives none.
"""

import torch
from torch.fx import Node

from ..graph import ops
from ..graph.constants import Constants, run_op
from ..graph.index import GraphIndex
from ..running.run import Run

FILLED = 0
_CONSTRUCTORS = {"full_like", "zeros_like", "ones_like", "new_full", "new_zeros", "new_ones"}
_SCALINGS = {"mul", "div", "add", "sub"}


class OutputOps:
    """The end of a graph: its `steps` only move entries, which come from its `sources`."""

    def __init__(self, index: GraphIndex, constants: Constants) -> None:
        self.index = index
        self.constants = constants
        self.steps: set[Node] = set()
        self.fixed: set[Node] = set()  # the constants that the steps take
        self.sources: dict[Node, int] = {}  # with their numbers, from 1
        self.relabelled: dict[Node, Node] = {}  # the writes that compute, with their destinations
        self._walk_back()
        names = {ops.plain_name(node) for node in self.steps}
        self.is_mixed = bool(self.relabelled) or not names.isdisjoint(ops.FILLING)

    def _is_float(self, node: Node) -> bool:
        return node not in self.index.not_float and node not in self.index.not_tensors

    def _is_scaling(self, node: Node) -> bool:
        """Whether it only adds or applies one number to its first operand."""
        if ops.name_of(node) not in _SCALINGS or not isinstance(node.args[0], Node):
            return False
        others = [self.index.tensor(x) for x in node.all_input_nodes[1:]]
        values = (self.constants.value(x) if x in self.constants else None for x in others)
        return all(isinstance(x, torch.Tensor) and x.numel() == 1 for x in values)

    def _walk_back(self) -> None:
        """Walk back from the outputs, and sort the nodes into steps, sources and constants."""
        storage_of = {x: storage for storage in self.index.storages for x in storage.tensors}
        worklist = list(self.index.model.graph.output_node().all_input_nodes)
        seen = set[Node]()
        while worklist:
            if (node := worklist.pop()) in seen or not self._is_float(node):
                continue
            seen.add(node)
            if (storage := storage_of.get(node)) and storage.late_reads and node is storage.base:
                worklist += storage.tensors
            operands = node.all_input_nodes
            is_write = bool(ops.written_operands(node)) and bool(storage and storage.late_reads)
            if node in self.constants or ops.name_of(node) in _CONSTRUCTORS:
                self.fixed.add(node)
            elif not any(map(self._is_float, operands)):
                self.sources[node] = len(self.sources) + 1
            elif node in self.index.observer_at or self._is_scaling(node):
                self.steps.add(node)
                worklist += operands[:1]
            elif ops.moves_entries(node) and self.index.not_tensors.isdisjoint(operands[:1]):
                self.steps.add(node)
                worklist += operands
            else:
                self.sources[node] = len(self.sources) + 1
                if is_write:
                    self.relabelled[node] = ops.written_operands(node)[0]
                    worklist.append(self.relabelled[node])


class OriginTracer(Run):
    """A float pass that also traces the outputs' entries. `origins` then has their sources."""

    def __init__(self, output_ops: OutputOps) -> None:
        super().__init__(output_ops.index.model)
        self.output_ops = output_ops
        self.stand_ins: tuple[dict[Node, torch.Tensor], dict[Node, torch.Tensor]] = {}, {}
        self.origins: dict[Node, torch.Tensor] = {}

    def _stand_in(
        self, node: Node, value: torch.Tensor, table: dict[Node, torch.Tensor], at: int
    ) -> torch.Tensor:
        """Return the node's stand-in.

        A source holds `at` times its number, and a step is run again on its operands' stand-ins.
        """
        output_ops = self.output_ops
        if node in output_ops.relabelled:
            return table[output_ops.relabelled[node]].fill_(at * output_ops.sources[node])
        if node not in output_ops.steps:
            return torch.full_like(value, at * output_ops.sources.get(node, FILLED))
        if not ops.moves_entries(node):  # an observer or a scaling
            first = table.get(node.all_input_nodes[0], torch.zeros_like(value))
            return first if node in output_ops.index.observer_at else first.expand_as(value).clone()
        return run_op(node, {x: table.get(x, self.env[x]) for x in node.all_input_nodes})

    def run_node(self, node: Node) -> object:
        result = super().run_node(node)
        output_ops = self.output_ops
        if node in output_ops.steps or node in output_ops.sources or node in output_ops.fixed:
            if isinstance(result, torch.Tensor):
                for at, table in enumerate(self.stand_ins):
                    table[node] = self._stand_in(node, result, table, at)
        elif node.op == "output":
            zeros, numbers = self.stand_ins
            for output in filter(zeros.__contains__, node.all_input_nodes):
                self.origins[output] = (numbers[output] - zeros[output]).nan_to_num(FILLED).short()
            self.stand_ins = {}, {}
        return result
