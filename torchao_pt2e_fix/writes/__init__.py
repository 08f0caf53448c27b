"""In-place writes. An observer's result is a copy, so one in the wrong place loses a write.

With `*` for an observer, `h = fc(x); h[:, :2] = y; fc(h)` may be annotated as on the left, where
the write lands on a copy of `v` that nothing reads:

    h = fc(*x)*                      h = fc(*x)*
    v = slice(h)*                    v = slice(h)
    copy_(v, y)                      copy_(v, y)
    fc(*h)*                          fc(*alias(h))*

    protect    before the quantizer sees the model      out_of_place.py, regions.py
    check      once it has annotated                    lost.py
    clear      likewise                                 clearing.py
               while `prepare` inserts observers        edges.py
               when an older state is loaded            layouts.py
    hide       around convert's constant folder         buffers.py
"""

from __future__ import annotations

from dataclasses import dataclass, field

from torch.fx import GraphModule, Node

from ..compat.names import Quantizer
from ..graph.storages import StorageCache
from ..options import Options
from ..problems import Problem, warn_of
from .buffers import hide_written_tensors, reveal_written_tensors
from .clearing import clear_the_way
from .layouts import skeleton_of
from .lost import Tally, find_lost_writes, tally_writes, would_lose_writes
from .out_of_place import write_out_of_place
from .regions import keep_writing_regions
from .strides import is_fragile


@dataclass
class Writes:
    """What one call knows about the writes of its model."""

    has_any: bool = False
    tallies: list[Tally] = field(default_factory=list)  # before the quantizer's own passes
    skeleton: GraphModule | None = None  # of the float model, if `Options.writes` bears on it
    is_stocks: bool = True  # whether the observers go where stock would put them
    storages: StorageCache = field(default_factory=StorageCache)
    hiding_views: list[Node] = field(default_factory=list)

    def protect(self, model: GraphModule, quantizer: Quantizer, option: str) -> None:
        """Rewrite the writes that need it, anchor those in blocks, and count them all."""
        if not (storages := self.storages.of(model)):
            return
        self.is_stocks = not any(storage.base.op == "placeholder" for storage in storages)
        if not self.is_stocks or any(x.late_reads or is_fragile(x) for x in storages):
            self.skeleton = skeleton_of(model)
        if option == "rewrite":
            write_out_of_place(model, storages, joins_in_float=False)
        elif option == "in-place" and any(x.late_reads and not x.is_state for x in storages):
            if would_lose_writes(model, quantizer):
                write_out_of_place(model, storages, joins_in_float=True)
        keep_writing_regions(model)
        self.tallies = self._tallies(model)
        self.has_any = True

    def _tallies(self, model: GraphModule) -> list[Tally]:
        return tally_writes(model, self.storages.of(model))

    def check(self, model: GraphModule) -> list[Problem]:
        """Warn of the writes that the quantizer's own passes have lost all the same."""
        lost = find_lost_writes(self.tallies, self._tallies(model)) if self.has_any else []
        warn_of(lost)
        return lost

    def clear(self, model: GraphModule, options: Options) -> list[Problem]:
        """Take the annotations out of the way of the writes."""
        if not self.has_any or options.writes != "in-place":
            return []
        in_float = clear_the_way(model, self.storages.of(model), options.fallback_spec)
        self.is_stocks &= in_float is None
        return in_float or []

    def hide(self, model: GraphModule) -> None:
        self.hiding_views = hide_written_tensors(model)

    def reveal(self, model: GraphModule) -> None:
        reveal_written_tensors(model, self.hiding_views)
