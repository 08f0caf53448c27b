"""Work out what a state gives each tensor of a model, from the state's record.

Nothing here changes the model. The result is a `Plan`, or a `MismatchError` that says where the two
differ.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from ..compat.names import PER_TENSOR
from .matching import Matching, MismatchError, Paths
from .record import Entry, Record, Role, Sketch

# torch, torchao and the quantizers' passes number the tensors that they make, as `_frozen_param3`.
_NUMBERED = re.compile(r"(^|\.)(_\w*|lifted_tensor_)\d+$")

State = Mapping[str, Any]


def numbered_keys(entry: Entry) -> list[str]:
    """Return those of the entry's keys that depend on its place in the graph.

    A tensor that the user named is loaded by that name, as torch does it.
    """
    if entry.role is Role.STORED:
        return list(filter(_NUMBERED.search, entry.keys))
    return entry.keys


@dataclass
class Plan:
    """How a state is to be loaded. A key may be that of a module, and then covers all its own."""

    sources: dict[str, str] = field(default_factory=dict)  # the saved key for each numbered one
    qparams: dict[Node, list[float]] = field(default_factory=dict)
    kept: dict[str, None] = field(default_factory=dict)  # keys that the other graph has no twin for
    kept_tensors: dict[str, None] = field(default_factory=dict)  # the same, named for a message
    # The saved numbered keys. Each has its layer's address, if the model lacks that layer.
    saved_keys: dict[str, str] = field(default_factory=dict)


def _stored_on_no_path(graph: Paths) -> set[int]:
    read: set[int] = set()
    for paths in graph.into.values():
        read.update(path.source for path in paths.values())
    return {at for at, entry in enumerate(graph.entries) if entry.role is Role.STORED} - read


class _Planner:
    """Adds one graph to a plan."""

    def __init__(self, plan: Plan, matching: Matching, own_state: State, state: State) -> None:
        self.plan = plan
        self.matching = matching
        self.own = matching.own.entries
        self.saved = matching.saved.entries
        self.own_state = own_state
        self.state = state
        self.twins = dict(matching.twins)
        self.missing: set[int] = set()  # the operands of the layers that the state lacks
        self.unread = _stored_on_no_path(matching.own)
        self.saved_unread = {self.saved[at].keys[0] for at in _stored_on_no_path(matching.saved)}

    def run(self, place_of: Mapping[Node, int]) -> None:
        self._note_lone_layers()
        self._drop_constants_of_other_shapes()
        twins_of_group: dict[int | None, list[int]] = defaultdict(list)
        for at, twins in self.twins.items():
            if self.own[at].role is Role.OBSERVER:
                twins_of_group[self.own[at].group] += twins
        # The calls of a prepared model's observer have one state. A converted model's ops each
        # have their own scale, and need their group's only if they have no twin.
        group_twin = {}
        qparams = {}
        for at, entry in enumerate(self.own):
            if entry.role is Role.STORED or (self.matching.is_converted and at in self.twins):
                twin = self._only_twin(at, self.twins.get(at, []))
            elif entry.role is Role.OBSERVER:
                if entry.group not in group_twin:
                    group_twin[entry.group] = self._only_twin(at, twins_of_group[entry.group])
                twin = group_twin[entry.group]
            else:
                continue
            if twin is None:
                self._keep(at)
                continue
            self.plan.sources.update(zip(numbered_keys(entry), twin.keys, strict=False))
            if twin.qparams:
                qparams[at] = twin.qparams
        for node, at in place_of.items():
            if node.target in PER_TENSOR and at in qparams:
                self.plan.qparams[node] = qparams[at]

    def _only_twin(self, at: int, twins: list[int]) -> Entry | None:
        """Return the saved entry that this one takes, and raise if its twins disagree."""
        if self.own[at].role is Role.STORED and not numbered_keys(self.own[at]):
            return None
        distinct = {self._content(self.saved[twin]): twin for twin in twins}
        if len(distinct) > 1:
            first, second, *_ = map(self.matching.saved.name, distinct.values())
            which = (
                f"{first} and {second} share" if first != second else f"all uses of {first} share"
            )
            raise MismatchError(f"{which} a scale here, and not in the state")
        return self.saved[twins[0]] if twins else None

    def _content(self, entry: Entry) -> Hashable:
        """Return a key that is equal for saved entries that would load the same."""
        if entry.role is Role.OBSERVER and not self.matching.is_converted:
            return entry.group
        if entry.qparams:
            return tuple(entry.qparams)
        return entry.group if entry.role is Role.OBSERVER else tuple(entry.keys)

    def _keep(self, at: int) -> None:
        entry = self.own[at]
        if at in self.missing or (entry.role is Role.STORED and not numbered_keys(entry)):
            return
        # No path leads to a tensor of integers. If both sides have it, its name is all there is.
        if at in self.unread and entry.keys[0] in self.saved_unread:
            self.plan.sources[entry.keys[0]] = entry.keys[0]
            return
        self.plan.kept.update(dict.fromkeys(numbered_keys(entry)))
        if entry.role is Role.OBSERVER and (entry.keys or entry.qparams):
            self.plan.kept_tensors[self.matching.own.name(at)] = None

    def _note_lone_layers(self) -> None:
        """Find the layers that only one side has. Unlike a mask, these make it another model."""
        own = self.matching.own
        saved = self.matching.saved
        for op in own.ops:
            if self.own[op].role is Role.LAYER and op not in self.matching.ops:
                if self.matching.is_converted:
                    raise MismatchError(f"the state has no layer {self.own[op].address}")
                for source, observers in own.into[op].values():
                    self.missing.update([source, *observers])
        for entry in self.saved:
            self.plan.saved_keys.update(dict.fromkeys(numbered_keys(entry), ""))
        for op in set(saved.ops) - set(self.matching.ops.values()):
            if self.saved[op].role is Role.LAYER:
                for source, observers in saved.into[op].values():
                    if self.saved[source].role is Role.STORED:
                        for at in (source, *observers):
                            keys = numbered_keys(self.saved[at])
                            self.plan.saved_keys.update(dict.fromkeys(keys, self.saved[op].address))

    def _drop_constants_of_other_shapes(self) -> None:
        """Let a frozen constant that depends on the export's shapes stay, such as a causal mask."""
        for op, paths in self.matching.own.into.items():
            for source, observers in paths.values():
                if self.own[op].role is Role.OP and self._has_another_shape(source):
                    self.twins.pop(source)
                    self._keep_scales(observers)

    def _has_another_shape(self, at: int) -> bool:
        if at not in self.twins or not numbered_keys(self.own[at]):
            return False
        own = self.own_state.get(self.own[at].keys[0])
        saved = self.state.get(self.saved[self.twins[at][0]].keys[0])
        return own is not None and saved is not None and own.shape != saved.shape

    def _keep_scales(self, observers: list[int]) -> None:
        """Leave a frozen constant the scale that its integers have."""
        if not self.matching.is_converted:
            return
        for at in observers:
            self.twins.pop(at, None)
        groups = {self.own[at].group for at in observers}
        for at in self.twins:
            if self.own[at].group in groups:
                raise MismatchError(
                    f"{self.matching.own.name(at)} shares its scale with a frozen constant that "
                    "has another shape in the state. The prepared model's state would load"
                )


def plan_loading(
    sketches: list[Sketch], is_converted: bool, record: Record, own_state: State, state: State
) -> Plan:
    """Match a model's graphs with those of a record."""
    if record.is_converted != is_converted:
        stages = ("prepared", "converted")
        raise MismatchError(
            f"this model is {stages[is_converted]}, and that one was {stages[record.is_converted]}"
        )
    if len(sketches) != len(record.graphs):
        raise MismatchError("the two have different numbers of quantized subgraphs")
    plan = Plan()
    for sketch, saved in zip(sketches, record.graphs, strict=True):
        matching = Matching(sketch.entries, saved, is_converted)
        _Planner(plan, matching, own_state, state).run(sketch.place_of)
    return plan


def _owner(key: str, owners: Mapping[str, object]) -> str | None:
    """Return `key` or the path of a module above it, whichever is among `owners`."""
    while key and key not in owners:
        key = key.rpartition(".")[0]
    return key or None


def has_numbered_keys(state: State, record: Record) -> bool:
    """Whether the state still holds any of the numbered tensors that its record tells of."""
    owners = {}
    for entries in record.graphs:
        for entry in entries:
            owners.update(dict.fromkeys(numbered_keys(entry)))
    return any(_owner(key, owners) for key in state)


def renumbered(state: State, own_state: State, plan: Plan) -> dict[str, Any]:
    """Return the state with each numbered entry under the key of its own tensor."""
    targets = defaultdict(list)
    for own, saved in plan.sources.items():
        targets[saved].append(own)
    result = {}
    for key, value in state.items():
        if _owner(key, plan.saved_keys) is None:
            result[key] = value
    for key, value in state.items():
        if owner := _owner(key, targets):
            for own in targets[owner]:
                result[own + key.removeprefix(owner)] = value
        elif (owner := _owner(key, plan.saved_keys)) and plan.saved_keys[owner]:
            result[f"{key} of {plan.saved_keys[owner]}"] = value  # torch reports it as unexpected.
    for key, value in own_state.items():
        if _owner(key, plan.kept):
            result[key] = value
    return result
