"""Refuse a `state_dict` that was saved with its observers in other places, and say what it needs.

That happens with another `Options.writes`, and where a release has mended a wrong result. Observers
are numbered in graph order, so such a state can have the right keys and fit the wrong tensors. So
while a model is prepared, we note which other layouts would give it the same observers. A model
for which that matters also saves its layout with its state.
"""

import dataclasses
import re
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule

from .compat.backends import Backend, backend_by_marks
from .compat.flow import prepare_record
from .compat.fx import add_state_hooks
from .compat.tensors import memory_of
from .converting.saved_scales import State, lacks_scales
from .graph.index import GraphIndex
from .observing.planner import make_plan
from .observing.records import record_alike
from .observing.write_edges import find_write_edges
from .options import LAYOUTS, WRITES, Options
from .sharing.annotations import checked_specs
from .sharing.groups import group_sites
from .sharing.resolution import resolve

# In the metadata that torch keeps beside a state_dict. Only release 0.5 wrote `_IS_EARLIER`.
_LAYOUT, _ALIKE = "torchao_pt2e_fix_layout", "torchao_pt2e_fix_alike"
_IS_EARLIER, _WRITES = "torchao_pt2e_fix_is_earlier", "torchao_pt2e_fix_writes"
_NUMBERED = re.compile(r"activation_post_process_\d+|_frozen_param\d+")

# The values of `Options.layout` and of `Options.writes` that give a model the same observers.
Alike: TypeAlias = set[str | None]


def _aliases(state: State) -> dict[str, str]:
    """For each observer's key, the first with the same tensor. A shared observer has several."""
    first: dict[Hashable, str] = {}
    return {
        key: first.setdefault((memory_of(x), x.storage_offset()), key)
        for key, x in sorted(state.items(), key=lambda item: item[0])
        if key.startswith("activation_post_process") and isinstance(x, torch.Tensor) and x.numel()
    }


def _numbered(state: State) -> set[str]:
    return {match[0] for match in map(_NUMBERED.match, state) if match}


def _looks_alike(own: State, state: State) -> bool:
    """Whether it has the model's observers, with equal values wherever the model has one twice."""
    twins = [(state.get(key), state.get(first)) for key, first in _aliases(own).items()]
    return _numbered(state) == _numbered(own) and all(
        a is b or a is None or b is None or torch.equal(a.nan_to_num(), b.nan_to_num())
        for a, b in twins
    )


def alike_in_grouping(
    index: GraphIndex, options: Options, backend: Backend | None, alike: Alike
) -> Alike:
    """`alike`, without the values with which this annotated graph would get other observers."""
    backend, has_writes = backend or backend_by_marks(index.model), not alike.issuperset(WRITES)
    if not (options.keep_float or backend.deleted_clips or has_writes):
        return alike
    resolution, groups = resolve(checked_specs(index.model), options.fallback_spec), {}
    for layout in LAYOUTS if options.keep_float or backend.deleted_clips else ():
        plan = make_plan(index, resolution, dataclasses.replace(options, layout=layout), backend)
        groups[layout] = group_sites(plan.resolution, plan.rule).group_of
    unlike = {layout for layout in groups if groups[layout] != groups[options.layout]}
    if has_writes and options.writes == "in-place":
        ours, stocks = (
            find_write_edges(index, x, resolution.specs) for x in ("in-place", "buffers")
        )
        if set(ours.blocked) != set(stocks.blocked):
            unlike.add("buffers")
    return alike - unlike


@dataclasses.dataclass
class _Hooks:
    """Those of one prepared or converted model."""

    layout: str | None
    writes: str
    alike: Alike
    is_converted: bool

    def _error(self, layouts: list[str | None], writes: list[str]) -> RuntimeError:
        needs = [
            f"{option}={' or '.join(map(repr, values))}"
            for option, values in (("layout", layouts), ("writes", writes))
            if values
        ]
        return RuntimeError(
            "This state was saved with its observers in other places, so nothing was loaded. "
            f"Prepare the model as it was prepared then, with Options({', '.join(needs)}), and "
            "load it again. CHANGELOG.md says which values stock and each release need."
        )

    def _unlike(self, metadata: Mapping[str, Any], lacks_scales: bool) -> RuntimeError | None:
        """What the state's record says. One with no record is from stock or an early release."""
        layouts: list[str | None] = ["0.4", "0.5"]
        if _LAYOUT in metadata:
            layouts = [metadata[_LAYOUT]]
        elif _WRITES in metadata:
            layouts = ["0.4" if metadata.get(_IS_EARLIER, True) else "0.5"]
        writes = [metadata[_WRITES]] if _WRITES in metadata else ["buffers", "rewrite"]
        theirs = metadata.get(_ALIKE, self.alike)
        has_layout = layouts[0] in self.alike and self.layout in theirs
        has_writes = not self.alike.isdisjoint(writes) or self.writes in metadata.get(_ALIKE, ())
        if self.is_converted:  # Its scales tell more, and writes seldom change its integers.
            has_layout, has_writes = has_layout or not lacks_scales, True
        if has_layout and has_writes:
            return None
        return self._error([] if has_layout else layouts, [] if has_writes else writes)

    def saving(
        self, model: GraphModule, state: State, prefix: str, metadata: dict[str, object]
    ) -> None:
        metadata[_LAYOUT], metadata[_WRITES] = self.layout, self.writes
        metadata[_ALIKE] = sorted(self.alike, key=str)

    def loading(
        self, model: GraphModule, state: State, prefix: str, metadata: Mapping[str, Any], *_: object
    ) -> None:
        state = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
        if not _numbered(state):  # It brings other tensors, such as the float model's.
            return
        if metadata and (error := self._unlike(metadata, lacks_scales(model, state, metadata))):
            raise error
        if _LAYOUT not in metadata and not _looks_alike(model.state_dict(), state):
            layouts = [x for x in LAYOUTS if x not in self.alike]
            if (writes := [x for x in WRITES if x not in self.alike]) or layouts:
                raise self._error(layouts, writes)


def add_layout_hooks(model: GraphModule, options: Options, alike: Alike) -> None:
    if options.layout or not alike.issuperset({*LAYOUTS, *WRITES}):
        hooks = _Hooks(options.layout, options.writes, alike, prepare_record(model) is None)
        add_state_hooks(model, hooks.saving, hooks.loading)
        if not hooks.is_converted:
            record_alike(model, alike)
