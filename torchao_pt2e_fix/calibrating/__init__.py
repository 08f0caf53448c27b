"""`calibrate`: run batches through a prepared model, as a plain loop does, but with more care.

A gate stands in for each observer meanwhile. It raises masked scores to a floor, looks at a
constant only once, and refuses a NaN or an inf before the observer has seen it.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Container, Iterable

import torch
from torch.fx import GraphModule, Node

from ..compat.flow import prepared_for_qat
from ..compat.fx import example_arguments
from ..compat.names import is_observer
from ..compat.tensors import tree_leaves, tree_map_only
from ..graph import ops
from ..graph.constants import Constants
from ..graph.index import GraphIndex
from ..sites import describe
from .batches import Arguments, Batches
from .floors import Floors
from .gates import NotFinite, ObserverGate, Turn, one_look_is_enough
from .masks import find_regions
from .origins import origin_of
from .progress import progress


def require_prepared(model: object, function: str) -> None:
    if not isinstance(model, GraphModule):
        raise TypeError(
            f"{function} takes the result of prepare_pt2e, not a {type(model).__name__}."
        )
    called = (str(node.target) for node in model.graph.find_nodes(op="call_module"))
    if not any(is_observer(model.get_submodule(name)) for name in called):
        namespaces = {getattr(node.target, "namespace", None) for node in model.graph.nodes}
        if "quantized_decomposed" in namespaces:
            raise ValueError(
                "This model has been converted, which removes its observers in place. "
                f"Call {function} before convert_pt2e."
            )
        if prepared_for_qat(model) is None:
            raise ValueError("This model is not prepared. Pass the result of prepare_pt2e.")


class Calibration:
    """It calibrates `only` these observers, or all."""

    def __init__(self, model: GraphModule, only: Container[torch.nn.Module] | None = None) -> None:
        self.model, self.index = model, GraphIndex(model)
        self.regions = find_regions(self.index)
        self.gates: dict[tuple[GraphModule, str], ObserverGate] = {}
        bodies = [
            GraphIndex(x) for x in model.modules() if isinstance(x, GraphModule) and x is not model
        ]
        for index in (self.index, *bodies):
            constants = Constants(index.model, index.storages)
            looks = Counter(index.observer_at.values())
            for node, observer in index.observer_at.items():
                is_constant = node.all_input_nodes[0] in constants
                once = is_constant and one_look_is_enough(observer, looks[observer] == 1)
                chosen = observer if only is None or observer in only else None
                gate = ObserverGate(index.tensor(node), chosen, is_constant, once)
                self.gates[index.model, str(node.target)] = gate

    @torch.no_grad()
    def run(self, batches: Batches) -> None:
        written = (x.base for x in self.index.storages if x.base.op == "get_attr")
        with (
            contextlib.ExitStack() as undo,
            progress("Calibrating", batches.expected, "batch") as tick,
        ):
            for buffer in map(ops.attribute, written):
                undo.callback(buffer.copy_, buffer.clone())
            for (owner, name), gate in self.gates.items():
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, gate)
            for number, arguments in enumerate(batches, start=1):
                try:
                    self._feed(arguments)
                except NotFinite as error:
                    raise ValueError(self._blame(error.tensor, arguments, number)) from None
                except Exception as error:
                    batches.explain_failure(error, arguments, number)
                    raise
                tick()

    def _start(self, arguments: Arguments, observes: bool) -> tuple[Turn, Arguments]:
        if any(storage.base.op == "placeholder" for storage in self.index.storages):
            arguments = tree_map_only(torch.Tensor, torch.clone, arguments)
        placeholders = (
            tree_leaves(list(example_arguments(self.model).values())) if self.regions else ()
        )
        inputs = dict(zip(placeholders, tree_leaves(arguments), strict=False))
        turn = Turn(Floors(self.regions, inputs), observes)
        for gate in self.gates.values():
            gate.turn = turn
        return turn, arguments

    def _feed(self, arguments: Arguments) -> None:
        turn, arguments = self._start(arguments, observes=True)
        try:
            self.model(*arguments)
            for look in turn.waiting:
                look()
        except BaseException:
            for restore in turn.undo.values():
                restore()
            raise

    def _blame(self, tensor: Node, arguments: Arguments, number: int) -> str:
        origin = origin_of(tensor, self.index, self._start(arguments, False)[1], self.regions)
        remedy = "Leave that batch out, or mend the op"
        if origin.op == "placeholder":
            remedy = "Leave that batch out, or mend that input"
        return (
            f"Batch {number} gives a NaN or an inf, first at {describe(origin)}, and the observer "
            f"of {describe(tensor)} would get it. The observers are as they were before that "
            f"batch. {remedy}."
        )


def calibrate(prepared: GraphModule, batches: Iterable[object]) -> GraphModule:
    """Show the observers of `prepared` each batch, without gradients, and return the model.

    Only the observers' statistics change: buffers that the model writes to get their values back.
    """
    require_prepared(prepared, "calibrate")
    Calibration(prepared).run(Batches(prepared, batches, once=True, name="batches"))
    return prepared
