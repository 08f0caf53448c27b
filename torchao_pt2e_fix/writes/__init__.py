"""In-place writes. An observer's result is a copy, so one in the wrong place loses a write.

With `*` for an observer, `h = fc(x); h[:, :2] = y; fc(h)` may be annotated as on the left, where
the write lands on a copy of `v` that nothing reads:

    h = fc(*x)*                      h = fc(*x)*
    v = slice(h)*                    v = slice(h)
    copy_(v, y)                      copy_(v, y)
    fc(*h)*                          fc(*alias(h))*

    protect    before the quantizer sees the model      out_of_place.py, assignments.py,
                                                        constraints.py
    check      once it has annotated                    lost.py, casts.py
    clear      likewise                                 clearing.py
               while `prepare` inserts observers        observing/write_edges.py
    hide       around convert's `constant_fold`         buffers.py
"""

from dataclasses import dataclass, field

from torch.fx import GraphModule

from ..compat.names import Quantizer
from ..graph import ops
from ..graph.editing import SetAside
from ..graph.storages import Storage, StorageCache
from ..options import Options
from ..problems import Problem, warn_of
from ..sharing.layout import Flag, Flags
from . import lost
from .assignments import assign_results, bypass_copies, can_be_assigned, keep_writing_blocks
from .casts import write_back
from .constraints import Constrained, apply_constraints
from .lost import BUFFER, INTERMEDIATE, WriteCount, count_writes
from .views import can_be_traced


def is_rewritable_state(storage: Storage) -> bool:
    """Whether it is a buffer or an input, with a write that can be expressed as a `copy_`."""
    has_such_a_write = any(can_be_assigned(op) or ops.block_of(op) for _, op in storage.writes)
    return storage.is_state and not storage.is_batch_counter and has_such_a_write


def _kinds_to_protect(storages: list[Storage], options: Options) -> set[str]:
    """Return the kinds of written tensor that we rewrite if the quantizer would lose a write."""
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
    storages: StorageCache = field(default_factory=StorageCache)
    counters: SetAside | None = None
    constrained: Constrained = Constrained(frozenset(), ())

    def protect(
        self, model: GraphModule, quantizer: Quantizer, options: Options, flags: Flags
    ) -> None:
        """Rewrite the writes that need it, anchor those in blocks, and count them all."""
        if not (storages := self.storages.of(model)):
            return
        from .out_of_place import write_out_of_place  # Most models have no write.

        if options.writes == "rewrite":
            write_out_of_place(model, storages, joins_in_float=False)
        if at_risk := _kinds_to_protect(storages, options):
            at_risk &= lost.kinds_at_risk(model, quantizer)  # Only if need be: it copies the model.
        if INTERMEDIATE in at_risk:
            write_out_of_place(model, storages, joins_in_float=True)
        if BUFFER in at_risk and Flag.SETTLED_BUFFERS in flags:
            if counters := lost.find_counters(model, self.storages.of(model)):
                self.counters = SetAside(model, counters)
            self.constrained = apply_constraints(model, self.storages.of(model))
        if Flag.ASSIGNED_WRITES in flags:
            self._assign(model, at_risk, flags)
        keep_writing_blocks(model)
        self.counts = count_writes(model, self.storages.of(model))
        self.has_any = True

    def _assign(self, model: GraphModule, at_risk: set[str], flags: Flags) -> None:
        """Turn the writes to inputs and buffers that are at risk into an op and a `copy_`."""
        state = [
            x for x in self.storages.of(model) if is_rewritable_state(x) and x.base.op in at_risk
        ]
        if not state:
            return
        assign_results(state)
        if Flag.BYPASSED_COPIES in flags:
            for storage in self.storages.of(model):
                if storage.is_state and can_be_traced(storage):
                    bypass_copies(storage)
        model.recompile()

    def check(self, model: GraphModule, flags: Flags, is_qat: bool) -> list[Problem]:
        """Raise or warn if the quantizer's own passes have lost a write all the same."""
        if not self.has_any:
            return []
        storages = self.storages.of(model)
        before = self.counts
        now = count_writes(model, storages, before)
        found = write_back(model, storages, lost.written_keys(before))
        # Training moves a constrained weight again, so in QAT its write is needed.
        if not is_qat:
            before = [x for x in before if self.constrained.names.isdisjoint(x.keys)]
            now = [x for x in now if self.constrained.names.isdisjoint(x.keys)]
            found += self.constrained.problems
        found += lost.find_lost_writes(before, now, Flag.ASSIGNED_WRITES in flags)
        warn_of(found)
        return found

    def clear(self, model: GraphModule, options: Options, flags: Flags) -> list[Problem]:
        """Take the annotations out of the way of the writes."""
        if not self.has_any or options.writes != "in-place":
            return []
        from .clearing import clear_observers

        return clear_observers(model, self.storages.of(model), options, flags)
