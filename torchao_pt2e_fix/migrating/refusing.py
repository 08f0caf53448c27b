"""Refuse a state with no record that had its observers in other places, and say what it needs.

Such a state is loaded by the numbers in its keys, so it can fit the wrong tensors. Two checks
prevent that, as far as it can be told:

- The graph shows which rewrites this model got. The state must be from a release that made them
  too, and from the same `Options.writes` if that matters to this model.
- A state from another release must have the model's numbered keys, and equal values wherever the
  model calls one observer twice. That is how the rules for fused clips are told apart, since each
  link that they leave out adds a call.
"""

import functools
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..compat.backends import Backend
from ..compat.names import former_observer
from ..compat.tensors import memory_of
from ..graph import ops
from ..graph.index import GraphIndex
from ..observing.keep_float import KEPT_FLOAT, WIDENED
from ..observing.records import recorded_problems
from ..options import WRITES, Options
from ..sharing.annotations import read_specs
from ..writes.assignments import is_our_copy
from ..writes.views import is_copy_by_strides
from .layouts import ReleaseLayout
from .scales import State

# In the metadata that torch keeps beside a state_dict. Only release 0.5 wrote `_IS_EARLIER`.
_LAYOUT = "torchao_pt2e_fix_layout"
_ALIKE = "torchao_pt2e_fix_alike"  # the layouts and values of `writes` that give the same observers
_IS_EARLIER = "torchao_pt2e_fix_is_earlier"
_WRITES = "torchao_pt2e_fix_writes"
_NUMBERED = re.compile(r"activation_post_process_\d+|_frozen_param\d+")


def _aliases(state: State) -> dict[str, str]:
    """For each observer's key, the first with the same tensor. A shared observer has several."""
    first: dict[Hashable, str] = {}
    aliases = {}
    for key in sorted(state):
        tensor = state[key]
        if key.startswith("activation_post_process") and tensor.numel():
            aliases[key] = first.setdefault((memory_of(tensor), tensor.storage_offset()), key)
    return aliases


def _numbered(state: State) -> set[str]:
    """Return the names of the state's observers and frozen tensors, which go by position."""
    return {match[0] for match in map(_NUMBERED.match, state) if match}


def _looks_alike(own: State, state: State) -> bool:
    """Whether `state` has the model's numbered keys, and equal values for each shared observer."""
    for key, first in _aliases(own).items():
        if key in state and first in state:
            if not torch.equal(state[key].nan_to_num(), state[first].nan_to_num()):
                return False
    return _numbered(state) == _numbered(own)


def _saved_releases(metadata: Mapping[str, Any]) -> list[str]:
    """Return the layout that a state names, or all that a state which names none may have."""
    if _LAYOUT in metadata:
        return [metadata[_LAYOUT] or "0.6"]  # Release 0.6 wrote None for itself.
    if _WRITES in metadata:
        return ["0.4" if metadata.get(_IS_EARLIER, True) else "0.5"]
    return ["0.4", "0.5", "0.6", "0.7"]


def _rules_for_writes(layout: object) -> object:
    """Return a key that is equal for the layouts that rewrite the same writes."""
    return layout if layout in ("0.4", "0.5") else None


def _error(releases: list[str], writes: list[str]) -> RuntimeError:
    needs = []
    for option, values in (("layout", releases), ("writes", writes)):
        if values:
            needs.append(f"{option}={' or '.join(map(repr, values))}")
    return RuntimeError(
        "This state was saved with its observers in other places, so nothing was loaded. "
        f"Prepare the model as it was prepared then, with Options({', '.join(needs)}), and "
        "load it again. CHANGELOG.md says which values stock and each release need."
    )


@dataclass
class Loader:
    """The model that a state is loaded into."""

    model: GraphModule
    options: Options
    backend: Backend
    observer_names: Mapping[str, str] | None  # only for a converted model

    @functools.cached_property
    def _index(self) -> GraphIndex:
        return GraphIndex(self.model)

    @functools.cached_property
    def _has_assigned_writes(self) -> bool:
        return any(map(is_our_copy, self._index.nodes))

    def _widens_other_ops_than(self, release: str) -> bool:
        wide = {node for node in self._index.nodes if WIDENED in node.meta}
        if not wide or self.observer_names is not None:
            return False
        specs = read_specs(self.model)
        return not wide.issuperset(ReleaseLayout(release).wide_ops(self._index, wide, specs))

    def _requantizes_at_a_clip(self) -> bool:
        """Whether a converted model has kept a fused clip's scale apart, as 0.4 never did."""

        def observer(op: Node) -> str | None:
            return (self.observer_names or {}).get(former_observer(op))

        quantize_ops = list(filter(ops.is_quantize, self._index.nodes))
        of_clips = set()
        requantized: set[str | None] = set()
        for op in quantize_ops:
            operand = op.all_input_nodes[0]
            if ops.plain_name(operand) in self.backend.deleted_clips:
                of_clips.add(observer(op))
            elif ops.is_dequantize(operand):
                requantized.update((observer(op), observer(operand)))
        return not of_clips.isdisjoint(requantized)

    def _is_unlike(self, release: str) -> bool:
        """Whether the graph shows a step that one of the two layouts has, and the other lacks."""
        if _rules_for_writes(release) == _rules_for_writes(self.options.layout):
            return False
        if self._has_assigned_writes or self._widens_other_ops_than(release):
            return True
        return release == "0.4" and self._requantizes_at_a_clip()

    @functools.cached_property
    def _writes_alike(self) -> set[str]:
        """The values of `Options.writes` that give this model the observers that it has."""
        storages = self._index.storages
        has_floated = any(x.kind == "write-in-float" for x in recorded_problems(self.model))
        has_floated |= any(KEPT_FLOAT in op.meta for x in storages for _, op in x.writes)
        can_differ = any(
            x.base.op == "placeholder" or x.late_reads or is_copy_by_strides(x) for x in storages
        )
        if self.options.writes != "in-place" or has_floated:
            return {self.options.writes}
        if not can_differ:
            return set(WRITES)
        # We observe a read after a write through an alias, and keep observers off a written input.
        has_alias = any(ops.name_of(op) == "alias" for x in storages for _, op in x.views.values())
        writes_an_input = any(x.base.op == "placeholder" for x in storages)
        return {"in-place"} if has_alias or writes_an_input else {"in-place", "buffers"}

    def _may_differ(self) -> bool:
        """Whether any release or option may have given this model other observers."""
        has_remedy = any(KEPT_FLOAT in x.meta or WIDENED in x.meta for x in self._index.nodes)
        has_writes = self._has_assigned_writes or self._writes_alike != set(WRITES)
        return bool(self.options.layout or self.backend.deleted_clips or has_remedy or has_writes)

    def _check_names(self, metadata: Mapping[str, Any], has_scales: bool) -> None:
        """Raise if the release or the `writes` that the state names does not fit this model."""
        releases = _saved_releases(metadata)
        own_rules = _rules_for_writes(self.options.layout)
        if _ALIKE in metadata:
            has_layout = own_rules in metadata[_ALIKE]
        else:
            has_layout = not self._is_unlike(releases[0])
        writes = [metadata[_WRITES]] if _WRITES in metadata else ["buffers", "rewrite"]
        has_writes = not self._writes_alike.isdisjoint(writes)
        has_writes |= self.options.writes in metadata.get(_ALIKE, ())
        # A converted state is checked by its scales instead, if it has them. Writes seldom change
        # its integers.
        if self.observer_names is not None:
            has_layout |= has_scales
            has_writes = True
        if not has_layout or not has_writes:
            raise _error([] if has_layout else releases, [] if has_writes else writes)

    def refuse_other_layouts(
        self, state: State, metadata: Mapping[str, Any], has_scales: bool
    ) -> None:
        """Raise if the state's observers were in other places than the model's."""
        if not _numbered(state) or not self._may_differ():
            return
        # A state that names nothing is one on which that release's layouts and options agreed, or
        # else is from stock or an early release.
        if metadata:
            self._check_names(metadata, has_scales)
        releases = _saved_releases(metadata)
        if releases != [self.options.layout] and not _looks_alike(self.model.state_dict(), state):
            writes = [] if _WRITES in metadata else sorted(set(WRITES) - self._writes_alike)
            raise _error([x for x in releases if x != self.options.layout], writes)
