"""In-place writes. An observer's result is a copy, so one in the wrong place loses a write.

With `*` for an observer, `h = fc(x); h[:, :2] = y; fc(h)` may be annotated as on the left, where
the write lands on a copy of `v` that nothing reads:

    h = fc(*x)*                      h = fc(*x)*
    v = slice(h)*                    v = slice(h)
    copy_(v, y)                      copy_(v, y)
    fc(*h)*                          fc(*alias(h))*

    protect    before the quantizer sees the model      out_of_place.py, assignments.py, regions.py
    check      once it has annotated                    lost.py
    clear      likewise                                 clearing.py
               while `prepare` inserts observers        edges.py
    hide       around convert's `constant_fold`         buffers.py
"""

from __future__ import annotations

from dataclasses import dataclass, field

from torch.fx import GraphModule, Node

from ..compat.names import Quantizer
from ..graph import ops
from ..graph.storages import Storage, StorageCache
from ..options import EarlierOptions, Options
from ..problems import Problem, warn_of
from .assignments import assign_results, can_be_assigned
from .buffers import hide_written_tensors, reveal_written_tensors
from .clearing import clear_observers
from .lost import (
    BUFFER,
    INPUT,
    INTERMEDIATE,
    WriteCount,
    count_writes,
    find_lost_writes,
    kinds_at_risk,
)
from .out_of_place import write_out_of_place
from .regions import keep_writing_regions
from .strides import is_copy_by_strides


def depend_on_the_option(storages: list[Storage]) -> bool:
    """Whether `Options.writes` can change where the observers go."""
    return any(x.base.op == INPUT or x.late_reads or is_copy_by_strides(x) for x in storages)


def is_rewritable_state(storage: Storage) -> bool:
    """Whether it is a buffer or an input, with a write that can be spelt as a `copy_`."""
    has_such_a_write = any(can_be_assigned(op) or ops.region_of(op) for _, op in storage.writes)
    return storage.is_state and not storage.is_batch_counter and has_such_a_write


def _kinds_to_protect(storages: list[Storage], options: Options) -> set[str]:
    """Those of the model's written tensors that we rewrite if the quantizer would lose a write."""
    kinds = set()
    if not isinstance(options, EarlierOptions):
        kinds = {x.base.op for x in storages if is_rewritable_state(x)}
    if options.writes == "buffers":
        return kinds & {BUFFER}
    if options.writes == "in-place" and any(x.late_reads and not x.is_state for x in storages):
        kinds.add(INTERMEDIATE)
    return kinds


@dataclass
class Writes:
    """What one call knows about the writes of its model."""

    has_any: bool = False
    counts: list[WriteCount] = field(default_factory=list)  # before the quantizer's own passes
    state_is_rewritten: bool = False  # whether a write to a buffer or an input became a `copy_`
    storages: StorageCache = field(default_factory=StorageCache)
    hiding_views: list[Node] = field(default_factory=list)

    def protect(self, model: GraphModule, quantizer: Quantizer, options: Options) -> None:
        """Rewrite the writes that need it, anchor those in blocks, and count them all."""
        if not (storages := self.storages.of(model)):
            return
        if options.writes == "rewrite":
            write_out_of_place(model, storages, joins_in_float=False)
        if at_risk := _kinds_to_protect(storages, options):
            at_risk &= kinds_at_risk(model, quantizer)  # It copies the model, so only if need be.
        if INTERMEDIATE in at_risk:
            write_out_of_place(model, storages, joins_in_float=True)
        rewritable = filter(is_rewritable_state, self.storages.of(model))
        if state := [storage for storage in rewritable if storage.base.op in at_risk]:
            assign_results(state)
            model.recompile()
            self.state_is_rewritten = True
        keep_writing_regions(model)
        self.counts = self._count(model)
        self.has_any = True

    def _count(self, model: GraphModule) -> list[WriteCount]:
        return count_writes(model, self.storages.of(model))

    def check(self, model: GraphModule, options: Options) -> list[Problem]:
        """Raise or warn if the quantizer's own passes have lost a write all the same."""
        if not self.has_any:
            return []
        is_strict = not isinstance(options, EarlierOptions)
        warn_of(lost := find_lost_writes(self.counts, self._count(model), is_strict))
        return lost

    def clear(self, model: GraphModule, options: Options) -> list[Problem]:
        """Take the annotations out of the way of the writes."""
        if not self.has_any or options.writes != "in-place":
            return []
        return clear_observers(model, self.storages.of(model), options.fallback_spec)

    def hide(self, model: GraphModule) -> None:
        self.hiding_views = hide_written_tensors(model)

    def reveal(self, model: GraphModule) -> None:
        reveal_written_tensors(model, self.hiding_views)
