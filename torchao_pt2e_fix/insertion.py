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
from .wiring import Wiring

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
        self.taken = set(dir(model))
        self.traits: dict[int, tuple[bool, bool]] = {}
        self.outputs: dict[Node, Node] = {}  # a node's output observer
        self.placed: dict[tuple[Node, Node], dict[int, Node]] = {}
        self.annotated = set(filter(is_annotated, wiring.nodes))
        self.postponed: set[Node] = set()  # to rewire at their own turn, annotated or not
        writes = wiring.writes
        self.near_writes = {user for _, user in (*writes.direct, *writes.late, *writes.skipped)}
        self.hooked = _compat.has_replace_hooks(model)

    def run(self) -> None:
        for node in self.wiring.nodes:
            if node in self.annotated or node in self.postponed:
                rewire = functools.partial(self._input_for, node)
                if node in self.postponed and node.kwargs:
                    node.kwargs = map_arg(node.kwargs, rewire)
                _compat.set_args(node, map_arg(node.args, rewire))
            if node in self.annotated and node in self.wiring.observable:
                if (observer := self.observers.get(node)) is not None:
                    self._observe_output(node, observer)

    def _insert(self, source: Node, observer: torch.nn.Module, after: Node) -> Node:
        if (traits := self.traits.get(id(observer))) is None:
            traits = _compat.is_observer(observer), _compat.is_equalization_observer(observer)
            self.traits[id(observer)] = traits
            if self.device is not None and not _compat.is_all_on(observer, self.device):
                observer.to(self.device)
        known_to_torchao, equalizes = traits
        prefix = f"{source.name}_equalization_process_" if equalizes else "activation_post_process_"
        while (name := f"{prefix}{next(self.numbers[prefix])}") in self.taken:
            pass
        node = _compat.call_module_after(self.model, after, name, observer, source)
        if known_to_torchao:
            self.wiring.observer_at[node] = observer
            self.wiring.behind[node] = self.wiring.behind.get(source, source)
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
        behind = self.wiring.behind
        tensor = behind.get(argument, argument)
        wanted = self.observers.get((tensor, user)) if user in self.annotated else None
        of_output = self.observers[tensor] if tensor in self.outputs else None
        if tensor in self.wiring.not_tensors:
            wanted = None
        if user in self.near_writes:
            writes, edge = self.wiring.writes, (tensor, user)
            if edge in writes.direct:
                return argument
            if wanted is None or (edge in writes.skipped and of_output is None):
                wanted = of_output
            if edge in writes.late and argument is tensor and wanted is not None:
                return self._observe_input(tensor, wanted, writes.late[edge])
        argument = self.outputs.get(argument, argument)
        # Behind a module that torchao does not know as an observer, stock finds no edge.
        if wanted is None or wanted is of_output or behind.get(argument, argument) is not tensor:
            return argument
        return self._observe_input(argument, wanted, argument)

    def _observe_output(self, node: Node, observer: torch.nn.Module) -> None:
        users = [user for user in node.users if self.hooked or user not in self.annotated]
        observed = self.outputs[node] = self._insert(node, observer, node)
        if FROM_NODE_KEY in node.meta:
            observed.meta[FROM_NODE_KEY] = node.meta[FROM_NODE_KEY]
        for user in users:
            if (node, user) in self.wiring.writes.direct:
                continue
            if (node, user) in self.wiring.writes.late or self._can_wait(user):
                self.postponed.add(user)
            else:
                user.replace_input_with(node, observed)

    def _can_wait(self, node: Node) -> bool:
        return not self.hooked and (node in self.postponed or len(node.all_input_nodes) > WIDE)


def insert_observers(
    model: GraphModule,
    wiring: Wiring,
    observers: dict[EdgeOrNode, Any],
    device: torch.device | None,
) -> None:
    """Attach the observers to `model` and call them in its graph, under stock's names."""
    _Inserter(model, wiring, observers, device).run()
