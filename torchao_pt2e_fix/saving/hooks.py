"""The hooks that add a record to a `state_dict`, and that load one by its record."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..compat.backends import Backend
from ..compat.fx import recompile_with_copies
from ..compat.names import is_observer
from ..compat.observers import load_as_current_version
from ..graph import ops
from ..options import RECORD_KEY, Options
from ..problems import Problem
from ..sharing.layout import Flag
from .loading import Plan, State, has_numbered_keys, plan_loading, renumbered
from .matching import MismatchError
from .record import Record, Sketch, sketches_of

_SHOWN = 3
_SCALES_MISSING = (
    "This state has no per-tensor scales, so the model keeps its own. That is right only if both "
    "were calibrated alike. Stock torchao and our releases before 0.5 do not save them, nor does "
    "safetensors, nor use_reference_representation. Load the prepared model's state instead, and "
    "convert that."
)
_OTHER_GRAPH = (
    "This state does not fit the model: {where}. Nothing was loaded. It was saved with "
    "Options({options}). To take its groups, prepare the same model with the same quantizer and "
    "Options(layout=state)."
)
_PART = (
    "This state has the scales of another calibration, but not all the weights that they belong "
    "to: {} is missing, has another shape, or comes from a third model. Nothing was loaded. Load "
    "all of this module's quantized weights, or none."
)
_KEPT = (
    "The graph that saved this state lacks {count} of this model's quantized tensors, such as "
    "{names}. They keep their own ranges, so this model must have a calibration of its own too."
)

QParams = dict[Node, list[Any]]  # a scale and a zero point for each per-tensor op


def _below(prefix: str, state: State) -> dict[str, Any]:
    """Return the part of a state that belongs to the module at `prefix`."""
    return {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}


def _observers(model: GraphModule) -> dict[str, torch.nn.Module]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if is_observer(module)}


def _observers_keys(model: GraphModule, keys: Iterable[str]) -> list[str]:
    observers = _observers(model)
    return [key for key in keys if key.rpartition(".")[0] in observers]


def _weights_keys(model: GraphModule, keys: Iterable[str]) -> list[str]:
    """Return the keys that belong with the scales: the quantized tensors', or else all."""
    quantized = set()
    for node in model.graph.find_nodes(op="get_attr"):
        if any(ops.is_quantize(user) or ops.is_dequantize(user) for user in node.users):
            quantized.add(node.target)
    return [key for key in keys if key in quantized] or list(keys)


@dataclass
class StateHooks:
    """The `state_dict` hooks of one prepared or converted model. They are copied with it."""

    options: Options
    flags: frozenset[Flag]
    backend: Backend
    observer_names: Mapping[str, str] | None  # for a converted model, from `observer_names`

    @property
    def is_converted(self) -> bool:
        return self.observer_names is not None

    def _sketches(self, model: GraphModule) -> list[Sketch]:
        return sketches_of(model, self.observer_names or {})

    def _carriers(self, model: GraphModule, state: State) -> list[str]:
        """Return the keys of the tensors that carry the record."""
        return (_weights_keys if self.is_converted else _observers_keys)(model, state)

    def saving(
        self, model: GraphModule, state: State, prefix: str, metadata: dict[str, object]
    ) -> None:
        graphs = [sketch.entries for sketch in self._sketches(model)]
        record = Record(graphs, self.is_converted, self.options.chosen(), self.flags).to_json()
        metadata[RECORD_KEY] = record
        own = _below(prefix, state)
        live = set(map(id, (*model.parameters(), *model.buffers())))  # as with `keep_vars`
        for tensor in map(own.get, self._carriers(model, own)):
            if isinstance(tensor, torch.Tensor) and id(tensor) not in live:
                setattr(tensor, RECORD_KEY, record)

    def loading(
        self,
        model: GraphModule,
        whole: dict[str, Any],
        prefix: str,
        metadata: Mapping[str, Any],
        *_: object,
    ) -> None:
        """Edit torch's copy of a state that is about to be loaded. It raises before any change."""
        given = _below(prefix, whole)
        if text := _record_in(given, metadata):
            state = self._load_by_record(model, given, text)
        else:
            state = self._load_without_record(model, given, metadata)
        for key in given:
            del whole[prefix + key]
        # A histogram keeps the very tensors that it is given, and would later write to them.
        for key in _observers_keys(model, state):
            if isinstance(state[key], torch.Tensor):
                state[key] = state[key].clone()
        whole.update({prefix + key: value for key, value in state.items()})

    def _load_by_record(self, model: GraphModule, given: State, text: str) -> dict[str, Any]:
        record = Record.from_json(text)
        own = model.state_dict(keep_vars=True)
        carriers = self._carriers(model, own)
        is_relevant = has_numbered_keys(given, record) or not given.keys().isdisjoint(carriers)
        if not is_relevant and (carriers or not self.is_converted):
            return dict(given)  # It brings only other tensors.
        try:
            plan = plan_loading(self._sketches(model), self.is_converted, record, own, given)
        except MismatchError as error:
            options = ", ".join(f"{name}={value!r}" for name, value in record.options.items())
            raise RuntimeError(_OTHER_GRAPH.format(where=error, options=options)) from None
        state = renumbered(given, own, plan)
        if self.is_converted:
            loaded = {key: state[key] for key in own if key in state and key not in plan.kept}
            records = {key: getattr(x, RECORD_KEY, None) for key, x in loaded.items()}
            foreign = [key for key in carriers if records.get(key) not in (None, text)]
            # After `own = model.state_dict(); own.update(other)`, the metadata is still the
            # model's.
            is_bare = any(key in loaded and records[key] is None for key in carriers)
            if is_bare and plan.qparams and _has_already(plan.qparams):
                Problem("scales-missing", _SCALES_MISSING).warn()
            _set_scales(model, own, state, plan.qparams, foreign)
        else:
            load_as_current_version(_observers(model).values())
        _warn_of_kept_tensors(plan)
        return state

    def _load_without_record(
        self, model: GraphModule, given: State, metadata: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Load by the keys' numbers, as far as the rules of the earlier releases allow."""
        from ..migrating import refusing, scales

        has_scales = self.is_converted and not scales.lacks_scales(model, given, metadata)
        checked = refusing.Loader(model, self.options, self.backend, self.observer_names)
        checked.refuse_other_layouts(given, metadata, has_scales)
        if self.observer_names is not None:
            own = model.state_dict(keep_vars=True)
            weights = _weights_keys(model, own)
            if not weights or not given.keys().isdisjoint(weights):
                saved = scales.saved_scales(model, given, metadata, weights, self.observer_names)
                if saved.may_be_missing:
                    Problem("scales-missing", _SCALES_MISSING).warn()
                _set_scales(model, own, given, saved.qparams, saved.foreign)
        return dict(given)


def _record_in(state: State, metadata: Mapping[str, Any]) -> str | None:
    """Return a state's record: that on its tensors, or else that in its metadata."""
    for tensor in state.values():
        if text := getattr(tensor, RECORD_KEY, None):
            return text
    # Release 0.7's tensors may have been put into a newer dict. They carry their scales.
    if any(hasattr(tensor, "torchao_pt2e_fix_qparams") for tensor in state.values()):
        return None
    return metadata.get(RECORD_KEY)


def _has_already(qparams: QParams) -> bool:
    return all(list(node.args[1:3]) == values for node, values in qparams.items())


def _set_scales(
    model: GraphModule, own: State, state: State, qparams: QParams, foreign: list[str]
) -> None:
    """Give the ops their saved scales, unless those would end up with other weights than their own.

    `foreign` has the keys of the weights that come from yet another model.
    """
    # If the scales are the model's own already, any part of the weights may be loaded.
    if _has_already(qparams) and not foreign:
        return
    # torch would load the tensors that it can, and only then complain of the others.
    unfit = foreign + [key for key in _weights_keys(model, own) if key not in state]
    for key in own.keys() & state.keys():
        if getattr(state[key], "shape", None) != own[key].shape:
            unfit.append(key)
    if unfit:
        raise RuntimeError(_PART.format(min(unfit)))
    for node, values in qparams.items():
        node.args = (node.args[0], *values, *node.args[3:])
    for graph in ops.graphs_of(model):
        recompile_with_copies(graph)


def _warn_of_kept_tensors(plan: Plan) -> None:
    if names := list(plan.kept_tensors):
        message = _KEPT.format(count=len(names), names=", ".join(names[:_SHOWN]))
        Problem("not-in-state", message).warn()
