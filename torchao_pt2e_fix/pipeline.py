"""Our steps at the start and the end of torchao's prepare and convert. `patch.py` puts them in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from . import _compat
from ._compat import is_legacy_observer
from .aliasing.storages import find_storages
from .errors import warn
from .observing.records import Remark, record_remarks
from .options import Options
from .prepare import PATTERNS_CHECKED, prepare
from .sharing.sites import Site
from .steps import lost_writes, without_install
from .steps.barriers import fence_float_ops
from .steps.clearing import IN_FLOAT, Cleared, clear_the_way
from .steps.notes import Scopes, notes_of, take_notes
from .steps.older_layouts import Layout
from .steps.out_of_place import is_fragile, write_out_of_place
from .steps.regions import keep_writing_regions
from .steps.rehearsal import would_lose_writes


class Watcher:
    """Follows the models that go through the pipeline, as the runner and the pytest plugin do."""

    def preparing(self, model: GraphModule, options: Options) -> Options:
        """Return the options to use for this model."""
        return options

    def prepared(self, model: GraphModule) -> None:
        pass

    def converting(self, model: GraphModule) -> None:
        pass


def begin(
    find_scopes: Callable[[GraphModule], Any], model: GraphModule, options: Options, quantizer: Any
) -> Scopes:
    """Before the quantizer sees the model, make its in-place writes safe and count them."""
    if storages := find_storages(model):
        if any(x.late_reads or x.base.op == "placeholder" or is_fragile(x) for x in storages):
            notes_of(model).source = GraphModule(model, _compat.copy_graph(model.graph, {}))
        if options.writes == "rewrite":
            write_out_of_place(model, storages, joins_in_float=False)
        elif options.writes == "in-place" and would_lose_writes(model, storages, quantizer):
            write_out_of_place(model, storages, joins_in_float=True)
        keep_writing_regions(model)
        notes_of(model).writes = lost_writes.tally_writes(model)
    scopes = Scopes(find_scopes(model))
    scopes.original_meta = model.meta
    return scopes


def observe(
    model: GraphModule,
    node_name_to_scope: dict[str, tuple[str, type]],
    is_qat: bool,
    obs_or_fq_callback: Any = None,
    *,
    options: Options,
    watchers: Sequence[Watcher],
    again: Callable[..., GraphModule],
) -> GraphModule:
    """`prepare`, with what the earlier steps noted."""
    notes = take_notes(model, node_name_to_scope)
    if isinstance(node_name_to_scope, Scopes):
        if node_name_to_scope.original_meta.pop(PATTERNS_CHECKED, False):
            model.meta[PATTERNS_CHECKED] = True
    if notes.writes is not None:
        if lost := list(lost_writes.find_lost_writes(notes.writes, model)):
            warn(lost[0].kind, lost[0].message, [remark.site for remark in lost])
            notes.remarks += lost
    for watcher in watchers:
        options = watcher.preparing(model, options)
    cleared = Cleared()
    if notes.writes is not None and options.writes == "in-place":
        cleared = clear_the_way(model, options.fallback_spec)
        notes.remarks += [
            Remark("write-in-float", IN_FLOAT, Site.of(op)) for op in cleared.writes_in_float
        ]
    prepared = prepare(model, dict(node_name_to_scope), is_qat, obs_or_fq_callback, options=options)
    record_remarks(prepared, notes.remarks)
    if notes.source is not None:
        has_written_input = any(isinstance(tally.keys[0], int) for tally in notes.writes or ())
        afresh = functools.partial(again, notes.source, options)
        Layout(options.writes, cleared.is_stocks and not has_written_input, afresh).attach(prepared)
    without_install.guard_prepared(prepared, has_writes=bool(notes.writes))
    for watcher in watchers:
        watcher.prepared(prepared)
    return prepared


def stays_with_torchao(stock: Callable[[GraphModule], bool], model: GraphModule) -> bool:
    """Before 0.16, torchao hands a model with no observer to torch's older convert. Keep it."""
    return stock(model) or not any(map(is_legacy_observer, model.modules()))


def replace_observers(
    stock: Callable[..., GraphModule], model: GraphModule, *, watchers: Sequence[Watcher]
) -> GraphModule:
    """Run `stock`, which is torchao's step from observers to quantize ops."""
    for watcher in watchers:
        watcher.converting(model)
    without_install.release(model)
    fence_float_ops(model)
    # torchao takes a subgraph inside another for unused, and deletes it.
    subgraphs = {x for x in model.modules() if isinstance(x, GraphModule) and x is not model}
    nested = [(x, *item) for x in subgraphs for item in x.named_children() if item[1] in subgraphs]
    converted = stock(model)
    for parent, name, child in nested:
        setattr(parent, name, child)
    without_install.guard_settings(converted)
    return converted
