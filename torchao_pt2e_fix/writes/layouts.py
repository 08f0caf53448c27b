"""Load a prepared model's `state_dict` that was saved with another treatment of writes.

Observers are numbered in graph order, so such a state does not fit, or fits the wrong observers.
The model then prepares itself again in the way that the state was saved, and goes on as that did.
For that it keeps the float graph, but not its weights: the state brings those.
"""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping

import torch
from torch.fx import GraphModule

from ..compat.flow import switched_to_train
from ..compat.fx import add_state_hooks, copy_graph, take_over
from ..compat.names import Quantizer
from ..graph.devices import device_of
from ..graph.editing import Attributes, in_the_role_of, tensors_of
from ..options import WRITES, Options
from ..problems import Problem
from .lost import is_refusal

_KEY = "torchao_pt2e_fix_writes"  # in the metadata that torch keeps beside a state_dict
_SAVED_BY = {
    "buffers": "stock torchao, or version 0.1 of torchao_pt2e_fix",
    "rewrite": "version 0.2 of torchao_pt2e_fix",
}

Prepare = Callable[[GraphModule, str], GraphModule]  # the given model afresh, with these `writes`


def skeleton_of(model: GraphModule) -> GraphModule:
    """Its graph, with tensors that hold no memory. Scalars stay: a pass may read their values."""
    skeleton = GraphModule(model, copy_graph(model.graph, {}))
    for name, tensor in tensors_of(skeleton).items():
        if tensor.numel() > 1:
            Attributes(skeleton).set(
                name, in_the_role_of(tensor, torch.empty_like(tensor, device="meta"))
            )
    return skeleton


def _filled(skeleton: GraphModule, like: GraphModule) -> GraphModule:
    """A model with copies of the tensors of `like`. Ones stand for those that were folded away."""
    model, device = GraphModule(skeleton, copy_graph(skeleton.graph, {})), device_of(like) or "cpu"
    own = tensors_of(like)
    for name, empty in tensors_of(model).items():
        value = own.get(name, empty)
        if value is empty and empty.is_meta or value.shape != empty.shape:
            value = torch.ones_like(empty, device=device)
        Attributes(model).set(name, in_the_role_of(empty, value.detach().to(device)))
    return copy.deepcopy(model)


def _fits(model: GraphModule, state: Mapping[str, torch.Tensor]) -> bool:
    """Whether the keys are the model's, with equal values wherever it has one observer twice."""
    if state.keys() != model.state_dict().keys():
        return False
    first: dict[int, str] = {}
    return all(
        torch.equal(state[key], state[first.setdefault(id(buffer), key)])
        for key, buffer in model.named_buffers(remove_duplicate=False)
        if key in state and not state[key].isnan().any()
    )


def _warn_of_layout(writes: str, is_recorded: bool) -> None:
    if is_recorded or writes not in _SAVED_BY:
        origin = f"comes from a model that treated in-place writes as writes={writes!r} does"
    else:
        origin = f"was saved by {_SAVED_BY[writes]}, which put the observers elsewhere"
    risk = " Its writes can be lost, as with stock." if writes == "buffers" else ""
    message = (
        f"This state {origin}. So that it fits, the model now has that graph.{risk} To get the "
        "present graph, prepare and calibrate again."
    )
    Problem("older-layout", message).warn()


class Layout:
    """The hooks of one prepared model. `is_stocks` if its observers are where stock has them."""

    def __init__(self, writes: str, is_stocks: bool, prepare: Prepare | None) -> None:
        self.writes, self.is_stocks, self.prepare = writes, is_stocks, prepare

    def __deepcopy__(self, memo: dict[int, object]) -> Layout:
        return copy.copy(self)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"prepare": None}  # Pickle may not take the quantizer.

    def __copy__(self) -> Layout:
        return Layout(self.writes, self.is_stocks, self.prepare)

    def saving(
        self, model: GraphModule, state: object, prefix: str, metadata: dict[str, object]
    ) -> None:
        metadata[_KEY] = self.writes

    def loading(
        self,
        model: GraphModule,
        state: Mapping[str, torch.Tensor],
        prefix: str,
        metadata: Mapping[str, str],
        *_: object,
    ) -> None:
        state = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
        may_be_older = metadata and self.writes == WRITES[0] and not self.is_stocks
        saved_as = metadata.get(_KEY, None if may_be_older else self.writes)
        if saved_as == self.writes and _fits(model, state):
            return
        candidates = {
            writes: model if writes == self.writes else self._prepared(model, writes)
            for writes in ([metadata[_KEY]] if _KEY in metadata else (*WRITES[1:], WRITES[0]))
        }
        fitting = {writes: x for writes, x in candidates.items() if x and _fits(x, state)}
        # Two observers hardly ever hold the same numbers, unless they are one.
        writes = min(fitting, key=lambda x: len(list(fitting[x].children())), default=self.writes)
        if writes != self.writes:
            _warn_of_layout(writes, is_recorded=_KEY in metadata)
            take_over(model, fitting[writes])
            self.writes = writes

    def _prepared(self, model: GraphModule, writes: str) -> GraphModule | None:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            try:
                return self.prepare(model, writes) if self.prepare else None
            except Exception as error:
                if not is_refusal(error):
                    raise
                return None  # The quantizer fails on writes that are treated so. No state has them.


@dataclasses.dataclass(frozen=True)
class Preparation:
    """How a model was prepared. `run_flow` runs one of torchao's entry points with our steps."""

    run_flow: Callable[..., GraphModule]
    skeleton: GraphModule
    quantizer: Quantizer
    options: Options
    is_qat: bool

    def again(self, like: GraphModule, writes: str) -> GraphModule:
        name = "prepare_qat_pt2e" if self.is_qat else "prepare_pt2e"
        options = dataclasses.replace(self.options, writes=writes)
        model = self.run_flow(name, _filled(self.skeleton, like), self.quantizer, options=options)
        if (is_training := switched_to_train(like)) is not None:
            self.run_flow(f"_move_exported_model_to_{'train' if is_training else 'eval'}", model)
        return model


def accept_older_layouts(model: GraphModule, preparation: Preparation, is_stocks: bool) -> None:
    layout = Layout(preparation.options.writes, is_stocks, preparation.again)
    add_state_hooks(model, layout.saving, layout.loading)
