"""Put the observers into the graph. No other module changes it.

The order of each `node.users` is part of the result, and torch.fx moves an op to the end of
its inputs' users whenever its arguments are assigned. Stock's last assignment to an annotated
op is at that op's own turn, so one assignment there gives the same order. An unannotated op is
rewired as each input gets its observer, as in stock, unless it is wide enough to make that
quadratic.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from . import _compat
from ._compat import FROM_NODE_KEY, EdgeOrNode
from .errors import RefusedError
from .reading import is_annotated
from .wiring import Wiring, may_be_tensor, takes_output_observer

WIDE = 32


def device_of(model: GraphModule) -> torch.device | None:
    """The one device of the model's tensors, which the observers move to."""
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    devices = {tensor.device: name for name, tensor in tensors}
    if len(devices) > 1:
        places = ", ".join(f"{name} on {device}" for device, name in devices.items())
        raise RefusedError(
            f"The model is on more than one device: {places}. Move it to one before exporting."
        )
    return next(iter(devices), None)


class _Inserter:
    def __init__(
        self,
        model: GraphModule,
        wiring: Wiring,
        observers: dict[EdgeOrNode, Any],
        device: torch.device | None,
    ) -> None:
        self.model, self.wiring, self.observers, self.device = model, wiring, observers, device
        self.numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self.moved: set[int] = set()
        self.outputs: dict[Node, Node] = {}  # a node's output observer
        self.placed: dict[tuple[Node, Node], dict[int, Node]] = {}
        self.annotated = set(filter(is_annotated, wiring.nodes))
        self.postponed: set[Node] = set()  # unannotated ops to rewire at their own turn
        self.wide = {node for node in wiring.nodes if len(node.all_input_nodes) > WIDE}
        self.hooked = _compat.has_replace_hooks(model)

    def run(self) -> None:
        for node in self.wiring.nodes:
            if node in self.annotated or node in self.postponed:
                rewire = functools.partial(self._input_for, node)
                if node in self.postponed and node.kwargs:
                    node.kwargs = map_arg(node.kwargs, rewire)
                node.args = map_arg(node.args, rewire)
            if node in self.annotated and takes_output_observer(node):
                if (observer := self.observers.get(node)) is not None:
                    self._observe_output(node, observer)

    def _insert(self, source: Node, observer: torch.nn.Module, after: Node) -> Node:
        if self.device is not None and id(observer) not in self.moved:
            self.moved.add(id(observer))
            observer.to(self.device)
        prefix = _compat.observer_prefix(observer, source)
        while hasattr(self.model, name := f"{prefix}{next(self.numbers[prefix])}"):
            pass
        setattr(self.model, name, observer)
        with self.model.graph.inserting_after(after):
            node = self.model.graph.create_node("call_module", name, (source,), {})
        if _compat.is_observer(observer):
            self.wiring.add_observer(node, observer)
        return node

    def _observe_input(self, source: Node, observer: torch.nn.Module, after: Node) -> Node:
        """The node that runs `observer` on `source`. Consumers that want the same share it."""
        known = self.wiring.observer_at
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
        writes, tensor = self.wiring.writes, self.wiring.tensor(argument)
        edge = (tensor, user)
        if edge in writes.direct:
            return argument
        wanted = self.observers.get(edge) if user in self.annotated else None
        of_output = self.observers[tensor] if tensor in self.outputs else None
        if not may_be_tensor(tensor) or (edge in writes.skipped and of_output is None):
            wanted = None
        if edge in writes.late and argument is tensor:
            wanted = of_output if wanted is None else wanted
            return (
                tensor if wanted is None else self._observe_input(tensor, wanted, writes.late[edge])
            )
        argument = self.outputs.get(argument, argument)
        # Behind a module that torchao does not know as an observer, stock finds no edge.
        if wanted is None or wanted is of_output or self.wiring.tensor(argument) is not tensor:
            return argument
        return self._observe_input(argument, wanted, argument)

    def _observe_output(self, node: Node, observer: torch.nn.Module) -> None:
        users, writes = list(node.users), self.wiring.writes
        observed = self.outputs[node] = self._insert(node, observer, node)
        if FROM_NODE_KEY in node.meta:
            observed.meta[FROM_NODE_KEY] = node.meta[FROM_NODE_KEY]
        for user in users:
            if (node, user) in writes.direct:
                continue
            can_wait = not self.hooked and (user in self.annotated or user in self.wide)
            if not can_wait and (node, user) not in writes.late:
                user.replace_input_with(node, observed)
            elif user not in self.annotated:
                self.postponed.add(user)


def insert_observers(
    model: GraphModule,
    wiring: Wiring,
    observers: dict[EdgeOrNode, Any],
    device: torch.device | None,
) -> None:
    """Attach the observers to `model` and call them in its graph, under stock's names."""
    _Inserter(model, wiring, observers, device).run()
