"""Load a prepared model's `state_dict` that was saved with its observers in other places.

That happens with another `Options.writes`, and where we have since mended a wrong result. Observers
are numbered in graph order, so such a state does not fit, or fits the wrong observers. The model
then prepares itself again in the way that the state was saved, and goes on as that did. For that it
keeps the float graph, but not its weights: the state brings those.
"""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx import GraphModule

from .compat.flow import switched_to_train
from .compat.fx import add_state_hooks, copy_graph, take_over
from .compat.names import Quantizer
from .compat.tensors import memory_of
from .graph.devices import device_of
from .graph.editing import Attributes, as_parameter_like, tensors_of
from .options import WRITES, EarlierOptions, Options
from .problems import Problem
from .writes.lost import is_refusal

# In the metadata that torch keeps beside a state_dict.
_WRITES_KEY, _EARLIER_KEY = "torchao_pt2e_fix_writes", "torchao_pt2e_fix_is_earlier"

State: TypeAlias = Mapping[str, torch.Tensor]


class Layout(NamedTuple):
    """What decides where the observers of a model go, beside its quantizer and its patterns."""

    writes: str
    is_earlier: bool  # see `EarlierOptions`


def skeleton_of(model: GraphModule) -> GraphModule:
    """Its graph, with tensors that hold no memory. Scalars stay: a pass may read their values."""
    skeleton = GraphModule(model, copy_graph(model.graph, {}))
    for name, tensor in tensors_of(skeleton).items():
        if tensor.numel() > 1:
            Attributes(skeleton).set(
                name, as_parameter_like(tensor, torch.empty_like(tensor, device="meta"))
            )
    return skeleton


def _with_weights(skeleton: GraphModule, like: GraphModule) -> GraphModule:
    """A model with copies of the tensors of `like`. Ones stand for those that were folded away."""
    model, device = GraphModule(skeleton, copy_graph(skeleton.graph, {})), device_of(like) or "cpu"
    own = tensors_of(like)
    for name, empty in tensors_of(model).items():
        value = own.get(name, empty)
        if value is empty and empty.is_meta or value.shape != empty.shape:
            value = torch.ones_like(empty, device=device)
        Attributes(model).set(name, as_parameter_like(empty, value.detach().to(device)))
    return copy.deepcopy(model)


def _aliases(state: State) -> dict[str, str]:
    """For each key, the first one that has the same tensor. A shared observer has several keys."""
    first: dict[Hashable, str] = {}
    return {
        key: first.setdefault((memory_of(x), x.storage_offset()), key)
        for key, x in sorted(state.items(), key=lambda item: item[0])
        if isinstance(x, torch.Tensor)
    }


def _fits(model: GraphModule, state: State) -> bool:
    """Whether the keys are the model's, with equal values wherever it has one observer twice."""
    own = model.state_dict()
    return state.keys() == own.keys() and all(
        torch.equal(state[key], state[first])
        for key, first in _aliases(own).items()
        if key != first and not state[key].isnan().any()
    )


def _is_same_graph(first: GraphModule, second: GraphModule) -> bool:
    """The names of the nodes do not count, since each switch of mode changes some."""

    def outline(model: GraphModule) -> object:
        return [node.target for node in model.graph.nodes], _aliases(model.state_dict())

    return outline(first) == outline(second)


def _distinct_layouts(
    fitting: dict[Layout, GraphModule], state: State
) -> dict[Layout, GraphModule]:
    """One layout for each graph. If the state shows which observers were one, those that agree."""
    distinct: dict[Layout, GraphModule] = {}
    for layout, model in fitting.items():
        if not any(_is_same_graph(model, other) for other in distinct.values()):
            distinct[layout] = model
    aliases = _aliases(state)
    if all(key == first for key, first in aliases.items()):  # Its format may have copied them.
        return distinct
    return {k: x for k, x in distinct.items() if _aliases(x.state_dict()) == aliases} or distinct


def _warn_of_layout(layout: Layout, own: Layout) -> None:
    cause = f"treat in-place writes as writes={layout.writes!r} does"
    if layout.writes == own.writes:
        cause = "are where stock and earlier releases put them"
    message = (
        f"The observers in this state {cause}. So that it fits, the model now has that graph, "
        "with any fault that it had. To get the present graph, prepare and calibrate again."
    )
    Problem("older-layout", message).warn()


def _ambiguity_error(layouts: list[Layout]) -> ValueError:
    choices = " or ".join(f"Options(writes={layout.writes!r})" for layout in layouts)
    return ValueError(
        "This state does not say how its model treated in-place writes, and it fits more than one "
        f"graph. Nothing was loaded. Prepare the model with {choices}, and load it again. Stock "
        "torchao needs 'buffers', and CHANGELOG.md says what each of our releases needs."
    )


@dataclasses.dataclass(frozen=True)
class Preparation:
    """How a model was prepared. `run_flow` runs one of torchao's entry points with our steps."""

    run_flow: Callable[..., GraphModule]
    skeleton: GraphModule
    quantizer: Quantizer
    options: Options
    is_qat: bool
    writes_matter: bool  # whether `Options.writes` can change this graph

    def possible_layouts(self, metadata: Mapping[str, Any]) -> list[Layout]:
        """Those that a state with this metadata can have."""
        if _WRITES_KEY in metadata:
            return [Layout(metadata[_WRITES_KEY], metadata.get(_EARLIER_KEY, True))]
        if not self.writes_matter:
            return [Layout(self.options.writes, is_earlier=True)]
        # Each release that has the default, "in-place", also records it.
        return [Layout(writes, is_earlier=True) for writes in (WRITES[1:] if metadata else WRITES)]

    def prepare_again(self, like: GraphModule, layout: Layout) -> GraphModule | None:
        """None if the quantizer fails with that layout. No state can have it then."""
        kind = EarlierOptions if layout.is_earlier else Options
        options = dataclasses.replace(kind(**vars(self.options)), writes=layout.writes)
        name = "prepare_qat_pt2e" if self.is_qat else "prepare_pt2e"
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            try:
                model = _with_weights(self.skeleton, like)
                model = self.run_flow(name, model, self.quantizer, options=options)
            except Exception as error:
                if not is_refusal(error):
                    raise
                return None
            if (is_training := switched_to_train(like)) is not None:
                mode = "train" if is_training else "eval"
                self.run_flow(f"_move_exported_model_to_{mode}", model)
        return model


@dataclasses.dataclass
class _Hooks:
    """Those of one prepared model."""

    layout: Layout
    preparation: Preparation | None

    def __deepcopy__(self, memo: dict[int, object]) -> _Hooks:
        return _Hooks(self.layout, self.preparation)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"preparation": None}  # Pickle may not take the quantizer.

    def saving(
        self, model: GraphModule, state: State, prefix: str, metadata: dict[str, object]
    ) -> None:
        metadata[_WRITES_KEY], metadata[_EARLIER_KEY] = self.layout

    def loading(
        self, model: GraphModule, state: State, prefix: str, metadata: Mapping[str, Any], *_: object
    ) -> None:
        if (preparation := self.preparation) is None:
            return
        state = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
        layouts = preparation.possible_layouts(metadata)
        if (layouts == [self.layout] or not metadata) and _fits(model, state):
            return
        candidates = {layout: preparation.prepare_again(model, layout) for layout in layouts}
        fitting = {layout: x for layout, x in candidates.items() if x and _fits(x, state)}
        named = Layout(self.layout.writes, is_earlier=True)
        if named.writes != WRITES[0] and named in fitting:  # The user has said which it is.
            fitting = {named: fitting[named]}
        fitting = _distinct_layouts(fitting, state)
        if not fitting or any(_is_same_graph(model, other) for other in fitting.values()):
            return
        if len(fitting) > 1:
            raise _ambiguity_error(list(fitting))
        ((layout, other),) = fitting.items()
        _warn_of_layout(layout, self.layout)
        take_over(model, other)
        self.layout = layout


def accept_other_layouts(model: GraphModule, preparation: Preparation) -> None:
    layout = Layout(preparation.options.writes, isinstance(preparation.options, EarlierOptions))
    hooks = _Hooks(layout, preparation)
    add_state_hooks(model, hooks.saving, hooks.loading)
