"""A replica of a prepared model that runs in float, with a gate in the place of each observer.

The user's model is never run. The two share only the parameters that are not written to.
"""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable

import torch
from torch.fx import GraphModule, Node

from ...calibrating.floors import Floors
from ...compat.flow import prepared_for_qat
from ...compat.fx import copy_graph
from ...compat.names import is_observer
from ...converting.trained_scales import keep_trained_scales
from ...graph.collector import collector_paused
from ...graph.constants import Constants
from ...graph.ops import attribute, graphs_of
from ...judging.reference import Outputs, outputs_by_path
from ...norms.modes import set_eval_in_place
from ...observing.copying import copy_model
from ...observing.records import recorded_flags
from ...running.batches import Arguments, Batches
from ...running.passes import Passes
from ...running.quantizing import Quantizing
from ...running.run import with_observers_replaced
from ...running.state import SavedBuffers
from ...sharing.layout import Flag
from ...sites import EdgeOrNode, tensor_of
from ..prepared_graph import PreparedGraph


class Gate(torch.nn.Module):
    """Takes an observer's place for one consumer. Each pass decides whether it quantizes.

    `sites` are those that apply here: the tensor's output, the consumer's edge, or both.
    """

    def __init__(
        self, replica: Replica, node: Node, sites: list[EdgeOrNode], is_first: bool
    ) -> None:
        super().__init__()
        self.tensor = tensor_of(sites[0])
        self.sites = sites
        self.is_first = is_first
        self.group = replica.prepared.grouping.group_of[sites[0]]
        self.is_constant = node.args[0] is self.tensor and self.tensor in replica.constants
        self.replica = replica
        self.call = node
        self.observer: torch.nn.Module = replica.prepared.index.observer_at[node]

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        return self.replica.mode(self, value)


Mode = Callable[[Gate, torch.Tensor], torch.Tensor]  # what the gates do in one pass


def in_float(gate: Gate, value: torch.Tensor) -> torch.Tensor:
    return value


class Replica(Passes):
    """A private copy of a prepared model, with the batches to run it on.

    `prepared` describes a snapshot, so it stays true when the user's model is converted. `model` is
    that snapshot with gates in the place of its observers.
    """

    @collector_paused()
    def __init__(self, prepared: GraphModule, inputs: Iterable[object], once: bool) -> None:
        batches = Batches(prepared, inputs, once)
        self.obstacle: str | None = None  # why the observers cannot be simulated
        originals: dict[int, torch.nn.Module] = {}

        def copy_observer(observer: torch.nn.Module, memo: dict[int, object]) -> object:
            try:
                replica = copy.deepcopy(observer, memo)
            except Exception as error:  # It may be of any class. A finding tells.
                self.obstacle = f"a {type(observer).__name__} cannot be copied: {error!r}"
                replica = memo[id(observer)] = observer
            originals[id(replica)] = observer
            return replica

        snapshot = copy_model(prepared, shares_weights=True, copy_observer=copy_observer)
        snapshot.requires_grad_(False)
        if prepared_for_qat(snapshot):  # It is judged as it will ship.
            set_eval_in_place(snapshot)
            if not self.obstacle and Flag.ADJUSTED_SCALES in recorded_flags(snapshot):
                keep_trained_scales(snapshot)
        self.prepared = PreparedGraph(snapshot, originals)
        self.was_uncalibrated = False  # It is then calibrated on the batches.
        self.constants = Constants(self.prepared.model, self.prepared.index.storages)
        self.floors: Floors = {}  # the lowest on any batch, once the ranges are recorded
        self._nodes: dict[Node, Node] = {}  # of `model`, for those of the snapshot
        self.gates: dict[Node, Gate] = {}  # by the node of `model` that calls each
        self.mode: Mode = in_float
        self.rounds_bodies = False
        self.quantizing = Quantizing()
        self.model = self._with_gates()
        super().__init__(self.prepared.index, batches)
        self.float_state = self.restorer.save()  # the float model's, before the running batch

    def _with_gates(self) -> GraphModule:
        """Copy the snapshot's graph, with one gate for each observer and set of like readers."""
        prepared = self.prepared
        nodes = self._nodes
        graph = copy_graph(prepared.model.graph, nodes)
        parts = {
            str(node.target): attribute(node)
            for node in prepared.index.nodes
            if node.op in ("get_attr", "call_module") and node not in prepared.index.observer_at
        }
        for name, part in parts.items():
            parts[name] = with_observers_replaced(part, self._in_a_body)
        before: dict[Node, Node] = {new: old for old, new in nodes.items()}
        any_site = {(tensor_of(s), id(o)): s for s, o in prepared.observers.items()}
        for node, observer in reversed(prepared.index.observer_at.items()):
            tensor = prepared.index.tensor(node)
            old = nodes[node]
            # As in the converted model, readers with no spec of their own share one copy.
            readers: dict[tuple[EdgeOrNode, ...], list[Node]] = defaultdict(list)
            for user in old.users:
                sites: list[EdgeOrNode] = [tensor] if node.args[0] is tensor else []
                sites += [(tensor, before[user])] if user in before else []
                own = tuple(site for site in sites if prepared.observers.get(site) is observer)
                readers[own].append(user)
            for at, (own, users) in enumerate(readers.items() or [((), [])]):
                name = f"{node.name}_gate_{at}"
                parts[name] = Gate(self, node, [*own] or [any_site[tensor, id(observer)]], at == 0)
                with graph.inserting_before(old):
                    gate = graph.call_module(name, old.args)
                self.gates[gate] = parts[name]
                for user in users:
                    user.replace_input_with(old, gate)
            graph.erase_node(old)
        return GraphModule(parts, graph)

    def observers(self) -> set[torch.nn.Module]:
        """Return the observers of the snapshot and of its loop bodies."""
        graphs = graphs_of(self.prepared.model)
        return {part for graph in graphs for part in graph.children() if is_observer(part)}

    def each_batch(self, title: str, passes: int = 1) -> Generator[Arguments, None, None]:
        """Yield each batch, and advance the float model's buffers after it."""
        self.float_state = self.restorer.save()
        for batch in super().each_batch(title, passes):
            yield batch
            if self.float_state:
                self.run(batch, in_float, state=self.float_state)

    def _in_a_body(self, call: Node, value: torch.Tensor) -> torch.Tensor:
        """Stand for an observer in a loop body. A pass quantizes at all of these or at none."""
        return self.quantizing.activation(call, value) if self.rounds_bodies else value

    def before_a_write(self) -> set[Node]:
        """Return the nodes of `model` after which a write to an earlier tensor is still to come."""
        storages = self.prepared.index.storages
        nodes = set[Node]()
        if any(storage.is_state for storage in storages):
            return set(self.model.graph.nodes)
        # Count up where a written tensor is made, and down at its last write.
        opens = Counter(self._nodes[storage.base] for storage in storages)
        opens.subtract(self._nodes[storage.last_write] for storage in storages)
        still_open = 0
        for node in self.model.graph.nodes:
            still_open += opens[node]
            if still_open:
                nodes.add(node)
        return nodes

    @torch.inference_mode(False)
    def run(
        self,
        batch: Arguments,
        mode: Mode,
        *,
        state: SavedBuffers | None = None,
        gradients: bool = False,
        as_converted: bool = False,
        runner: Callable[..., object] | None = None,
    ) -> Outputs:
        """Run one batch, with the gates doing what `mode` says.

        The pass starts from the float model's buffers, or from `state`, which it then updates. A
        pass `as_converted` quantizes in loop bodies too, and draws its own random numbers.
        """
        self.restorer.restore(self.float_state if state is None else state)
        self.mode = mode
        self.rounds_bodies = as_converted
        try:
            with torch.set_grad_enabled(gradients):
                outputs = outputs_by_path(self.call(runner or self.model, batch, as_converted))
        finally:
            self.mode = in_float
        if state is not None:
            state[:] = self.restorer.save()
        if self.float_state and not gradients:  # An output may be a buffer, and be overwritten.
            return {path: x.clone() for path, x in outputs.items()}
        return outputs
