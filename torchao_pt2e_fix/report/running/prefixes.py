"""Let several passes over one batch share their start.

Until a pass meets the first site that it rounds, it is the float pass. So the passes run in the
order of those sites, and each goes on from the values that the one before it had there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch.fx import Interpreter, Node

from ...calibrating.state import generators
from ...sites import EdgeOrNode
from .replica import Replica
from .segments import bind_inputs, run_segment


class SharedStarts:
    """How many of the replica's `nodes` a pass can share. It shares no tensor that it writes to."""

    def __init__(self, replica: Replica) -> None:
        self.runner = Interpreter(replica.model)
        self.nodes = [x for x in replica.model.graph.nodes if x.op != "placeholder"]
        self._of_site: dict[EdgeOrNode, int] = {}
        before_a_write, start = replica.before_a_write(), 0
        for count, node in enumerate(self.nodes, start=1):
            if gate := replica.gates.get(node):
                for site in gate.sites:
                    self._of_site.setdefault(site, start)
            if node not in before_a_write:
                start = count

    def of(self, sites: Iterable[EdgeOrNode]) -> int:
        return min((self._of_site[site] for site in sites if site in self._of_site), default=0)


class Prefix:
    """The float pass over one batch, as far as it has come."""

    def __init__(self, starts: SharedStarts) -> None:
        self.runner, self.nodes, self.done = starts.runner, starts.nodes, 0
        self.values: dict[Node, object] = {}
        self.random_states: list[tuple[torch.Generator, torch.Tensor]] = []

    def runner_from(self, start: int) -> Callable[..., object]:
        """Each `start` must be at least the one before."""

        def run(*inputs: object) -> object:
            graph = self.runner.graph
            if not self.done:
                self.values = bind_inputs(graph, inputs)
            for generator, state in self.random_states:
                generator.set_state(state)
            self.values = run_segment(self.runner, self.nodes[self.done : start], self.values)
            self.done, self.random_states = start, [(x, x.get_state()) for x in generators()]
            values = run_segment(self.runner, self.nodes[start:], self.values)
            return graph.process_outputs(values[graph.output_node()])

        return run
