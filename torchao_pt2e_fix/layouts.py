"""Refuse a `state_dict` that was saved with its observers in other places, and say what it needs.

That happens with another `Options.writes`, and where a release has fixed a wrong result. Observers
are numbered in graph order, so such a state can have the right keys and fit the wrong tensors. Two
checks prevent that:

- While a model is prepared, each step notes the layouts that are known to give it other observers.
  The rest are *alike*. A state records its layout, and must be from one that is alike.
- A state from another layout must also have the model's numbered keys, and equal values wherever
  the model calls one observer twice. That is how the rules for fused clips are told apart, since
  each link that they leave out adds a call.
"""

import dataclasses
import re
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule

from .compat.backends import Backend
from .compat.flow import prepare_record
from .compat.fx import add_state_hooks
from .compat.tensors import memory_of
from .converting.saved_scales import State, lacks_scales
from .observing.records import record_alike
from .options import BASE_LAYOUTS, WRITES, Options

# In the metadata that torch keeps beside a state_dict. Only release 0.5 wrote `_IS_EARLIER`.
_LAYOUT, _ALIKE = "torchao_pt2e_fix_layout", "torchao_pt2e_fix_alike"
_IS_EARLIER, _WRITES = "torchao_pt2e_fix_is_earlier", "torchao_pt2e_fix_writes"
_PRESENT = "0.7"  # how a state records `layout=None`. Release 0.6 wrote None for itself.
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
    """Return the names of the state's observers and frozen tensors, which go by position."""
    return {match[0] for match in map(_NUMBERED.match, state) if match}


def _looks_alike(own: State, state: State) -> bool:
    """Whether `state` has the model's numbered keys, and equal values for each shared observer."""
    twins = [(state.get(key), state.get(first)) for key, first in _aliases(own).items()]
    return _numbered(state) == _numbered(own) and all(
        a is b or a is None or b is None or torch.equal(a.nan_to_num(), b.nan_to_num())
        for a, b in twins
    )


def _saved_layouts(metadata: Mapping[str, Any]) -> list[str | None]:
    """Return the layout that a state records, or all that a state with no record may have."""
    if _LAYOUT in metadata:
        return [{None: "0.6", _PRESENT: None}.get(metadata[_LAYOUT], metadata[_LAYOUT])]
    if _WRITES in metadata:
        return ["0.4" if metadata.get(_IS_EARLIER, True) else "0.5"]
    return ["0.4", "0.5", "0.6"]


@dataclasses.dataclass
class _Hooks:
    """The `state_dict` hooks of one prepared or converted model."""

    options: Options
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
        """Return the error for a state whose recorded layout does not fit this model, if any.

        A state with no record is from stock or from an early release.
        """
        layouts = _saved_layouts(metadata)
        writes = [metadata[_WRITES]] if _WRITES in metadata else ["buffers", "rewrite"]
        theirs = metadata.get(_ALIKE, self.alike)
        saved = Options(layout=layouts[0]).base_layout
        has_layout = saved in self.alike and self.options.base_layout in theirs
        has_writes = not self.alike.isdisjoint(writes)
        has_writes |= self.options.writes in metadata.get(_ALIKE, ())
        # A converted state is checked by its scales instead, if it has them. Writes seldom change
        # its integers.
        if self.is_converted:
            has_layout, has_writes = has_layout or not lacks_scales, True
        if has_layout and has_writes:
            return None
        return self._error([] if has_layout else layouts, [] if has_writes else writes)

    def saving(
        self, model: GraphModule, state: State, prefix: str, metadata: dict[str, object]
    ) -> None:
        metadata[_LAYOUT], metadata[_WRITES] = self.options.layout or _PRESENT, self.options.writes
        metadata[_ALIKE] = sorted(self.alike, key=str)

    def loading(
        self, model: GraphModule, state: State, prefix: str, metadata: Mapping[str, Any], *_: object
    ) -> None:
        state = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
        if not _numbered(state):  # It brings other tensors, such as the float model's.
            return
        if metadata and (error := self._unlike(metadata, lacks_scales(model, state, metadata))):
            raise error
        others = _saved_layouts(metadata)
        if others != [self.options.layout] and not _looks_alike(model.state_dict(), state):
            writes = [] if _WRITES in metadata else [x for x in WRITES if x not in self.alike]
            raise self._error([x for x in others if x != self.options.layout], writes)


def add_layout_hooks(model: GraphModule, options: Options, backend: Backend, alike: Alike) -> None:
    """Add the hooks that save and check the layout, unless all layouts agree on this model."""
    if options.layout or backend.deleted_clips or not alike.issuperset({*BASE_LAYOUTS, *WRITES}):
        options = Options(writes=options.writes, layout=options.layout)  # A spec may not pickle.
        hooks = _Hooks(options, alike, prepare_record(model) is None)
        add_state_hooks(model, hooks.saving, hooks.loading)
        if not hooks.is_converted:
            record_alike(model, alike)
