"""Put the observers into the graph.

The order of each `node.users` is part of the result, and torch.fx moves an op to the end of
its inputs' users whenever its arguments are assigned. Stock's last assignment to an annotated
op is at that op's own turn, so one assignment there gives the same order. An unannotated op is
rewired as each input gets its observer, as in stock, unless it is wide enough to make that
quadratic.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch.fx import Node, map_arg

from ..compat.fx import has_replace_hooks
from ..compat.names import FROM_NODE_KEY, is_equalization_observer, is_observer
from ..graph.index import GraphIndex
from ..sharing.annotations import is_annotated
from ..sites import Edge
from .observers import ObserverBySite

WIDE = 32  # An unannotated op with more inputs than this is rewired once, at its own turn.


class Inserter:
    """Attaches the observers to the model, and calls them in its graph, under stock's names."""

    def __init__(
        self, index: GraphIndex, observers: ObserverBySite, device: torch.device | None
    ) -> None:
        self.model = model = index.model
        self.index = index
        self.observers = observers
        self.device = device
        self.numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self.taken = set(dir(model))
        self.moved: set[int] = set()  # the observers that are on the device
        self.outputs: dict[Node, Node] = {}  # a node's output observer
        self.placed: dict[Edge, dict[int, Node]] = {}  # by source and position, then observer
        self.annotated = set(filter(is_annotated, index.nodes))
        self.postponed: set[Node] = set()  # to rewire at their own turn, annotated or not
        self.writes = index.writes
        self.hooked = has_replace_hooks(model)

    def run(self) -> None:
        """Go through the graph once, and observe each annotated op's inputs and then its output."""
        for node in self.index.nodes:
            if node in self.annotated or node in self.postponed:
                rewire = functools.partial(self._input_for, node)
                if node in self.postponed and node.kwargs:
                    node.kwargs = map_arg(node.kwargs, rewire)
                node.args = map_arg(node.args, rewire)
            if node in self.annotated and node in self.index.observable:
                if (observer := self.observers.get(node)) is not None:
                    self._observe_output(node, observer)

    def _attach(self, observer: torch.nn.Module, source: Node) -> str:
        """Make `observer` an attribute of the model under the next free name, and return that."""
        if self.device is not None and id(observer) not in self.moved:
            self.moved.add(id(observer))
            observer.to(self.device)
        equalizes = is_equalization_observer(observer)
        prefix = f"{source.name}_equalization_process_" if equalizes else "activation_post_process_"
        while (name := f"{prefix}{next(self.numbers[prefix])}") in self.taken:
            pass
        setattr(self.model, name, observer)
        return name

    def _insert(self, source: Node, observer: torch.nn.Module, after: Node) -> Node:
        """Attach the observer to the model, and call it on `source` just `after` that node."""
        with self.model.graph.inserting_after(after):
            node = self.model.graph.create_node(
                "call_module", self._attach(observer, source), (source,)
            )
        if is_observer(observer):
            self.index.observer_at[node] = observer
            self.index.behind[node] = self.index.tensor(source)
        return node

    def _observe_input(self, source: Node, observer: torch.nn.Module, after: Node) -> Node:
        """Return the node that runs `observer` on `source`. Like consumers share one node."""
        known = self.index.observer_at
        if (placed := self.placed.get((source, after))) is None:
            users = reversed(source.users) if after is source else ()
            placed = self.placed[source, after] = {id(known[u]): u for u in users if u in known}
        if id(observer) in placed:
            return placed[id(observer)]
        node = self._insert(source, observer, after)
        if node in known:
            placed[id(observer)] = node
        return node

    def _input_for(self, user: Node, argument: Node) -> Node:
        """Return what `user` must take in the place of `argument`, and insert it if it is new."""
        tensor = self.index.tensor(argument)
        edge = (tensor, user)
        if edge in self.writes.direct:
            return argument
        # A value passes up to two observers on its way: that of its producer's output, and that of
        # this edge. If the two are one object, it is called once.
        of_output = self.observers[tensor] if tensor in self.outputs else None
        wanted = self._observer_for(edge, of_output)
        if wanted is None:
            return argument
        follows_a_write = edge in self.writes.late and argument is tensor
        if follows_a_write:
            return self._observe_input(tensor, wanted, self.writes.late[edge])
        argument = self.outputs.get(argument, argument)
        # Behind a module that torchao does not know as an observer, stock finds no edge.
        is_hidden = self.index.tensor(argument) is not tensor
        if wanted is of_output or is_hidden:
            return argument
        return self._observe_input(argument, wanted, argument)

    def _observer_for(
        self, edge: Edge, of_output: torch.nn.Module | None
    ) -> torch.nn.Module | None:
        """The last observer on the way to the consumer: the edge's own, or else the output's."""
        tensor, user = edge
        if user not in self.annotated or tensor in self.index.not_tensors:
            return of_output
        if edge in self.writes.skipped and of_output is None:
            return None
        own = self.observers.get(edge)
        return of_output if own is None else own

    def _observe_output(self, node: Node, observer: torch.nn.Module) -> None:
        """Observe the node's output, and make its unannotated users read the observer's result."""
        users = [user for user in node.users if self.hooked or user not in self.annotated]
        observed = self.outputs[node] = self._insert(node, observer, node)
        if FROM_NODE_KEY in node.meta:
            observed.meta[FROM_NODE_KEY] = node.meta[FROM_NODE_KEY]
        for user in users:
            if (node, user) in self.writes.direct:
                continue
            if (node, user) in self.writes.late or self._can_wait(user):
                self.postponed.add(user)
            else:
                user.replace_input_with(node, observed)

    def _can_wait(self, node: Node) -> bool:
        return not self.hooked and (node in self.postponed or len(node.all_input_nodes) > WIDE)
