"""Load a prepared model's `state_dict` that was saved with another treatment of writes.

Observers are numbered in graph order, so such a state does not fit, or fits the wrong observers.
The model then prepares itself again in the way that the state was saved, and goes on as that did.
"""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from ..compat.flow import switched_to_train
from ..compat.fx import add_state_hooks, take_over
from ..observing.checks import device_of
from ..options import WRITES
from ..pipeline import Call, Watcher
from ..problems import Problem

_KEY = "torchao_pt2e_fix_writes"  # in the metadata that torch keeps beside a state_dict


Prepare = Callable[[GraphModule, str], GraphModule]  # the given model afresh, with these `writes`


def _fits(model: GraphModule, state: Mapping[str, Any]) -> bool:
    """Whether the keys are the model's, with equal values wherever it has one observer twice."""
    if state.keys() != model.state_dict().keys():
        return False
    first: dict[int, str] = {}
    return all(
        torch.equal(state[key], state[first.setdefault(id(buffer), key)])
        for key, buffer in model.named_buffers(remove_duplicate=False)
        if key in state and not state[key].isnan().any()
    )


class Layout:
    """The hooks of one prepared model. `is_stocks` if its observers are where stock has them."""

    def __init__(self, writes: str, is_stocks: bool, prepare: Prepare | None) -> None:
        self.writes, self.is_stocks, self.prepare = writes, is_stocks, prepare

    def __deepcopy__(self, memo: dict[int, Any]) -> Layout:
        return copy.copy(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"prepare": None}  # Pickle may not take the quantizer.

    def __copy__(self) -> Layout:
        return Layout(self.writes, self.is_stocks, self.prepare)

    def saving(
        self, model: GraphModule, state: object, prefix: str, metadata: dict[str, object]
    ) -> None:
        metadata[_KEY] = self.writes

    def loading(
        self, model: GraphModule, state: Mapping[str, object], prefix: str, metadata: Any, *_: Any
    ) -> None:
        state = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
        is_older = metadata and self.writes == WRITES[0] and not self.is_stocks
        if metadata.get(_KEY, None if is_older else self.writes) == self.writes and _fits(
            model, state
        ):
            return
        candidates = {
            writes: model if writes == self.writes else self._prepared(model, writes)
            for writes in ([metadata[_KEY]] if _KEY in metadata else (*WRITES[1:], WRITES[0]))
        }
        fitting = {writes: x for writes, x in candidates.items() if x and _fits(x, state)}
        # Two observers hardly ever hold the same numbers, unless they are one.
        writes = min(fitting, key=lambda x: len(list(fitting[x].children())), default=self.writes)
        if writes != self.writes:
            message = (
                f"This state was saved with Options(writes={writes!r}), so the model now has that "
                "graph. To get the present one, prepare and calibrate again."
            )
            Problem("older-layout", message).warn()
            take_over(model, fitting[writes])
            self.writes = writes

    def _prepared(self, model: GraphModule, writes: str) -> GraphModule | None:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            try:
                return self.prepare(model, writes) if self.prepare else None
            except Exception:  # Then no state was saved in that way.
                return None


class LayoutKeeper(Watcher):
    """Gives a `Layout` to each prepared model on which `Options.writes` has a bearing."""

    def __init__(self, run_flow: Callable[..., GraphModule]) -> None:
        self.run_flow = run_flow

    def prepared(self, call: Call) -> None:
        if (source := call.writes.float_graph) is None:
            return
        name = "prepare_qat_pt2e" if call.is_qat else "prepare_pt2e"
        quantizer, options = call.quantizer, call.options  # The call holds more than we may keep.

        def prepare(like: GraphModule, writes: str) -> GraphModule:
            fresh = copy.deepcopy(source).to(device_of(like))
            chosen = dataclasses.replace(options, writes=writes)
            model = self.run_flow(name, fresh, quantizer, options=chosen)
            if (is_training := switched_to_train(like)) is not None:
                self.run_flow(
                    f"_move_exported_model_to_{'train' if is_training else 'eval'}", model
                )
            return model

        layout = Layout(options.writes, call.writes.is_stocks, prepare)
        add_state_hooks(call.model, layout.saving, layout.loading)
