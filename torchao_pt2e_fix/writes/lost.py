"""Notice when a quantizer's own passes lose an in-place write, or a read that follows one."""

import traceback
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import networkx as nx
import torch
from torch.fx import GraphModule, Interpreter, Node

from ..compat.names import Quantizer
from ..graph.editing import with_ancestors
from ..graph.ops import UPDATES_STATISTICS, attribute, name_of, written_operands
from ..graph.storages import Storage, find_storages
from ..observing.copying import copy_model
from ..problems import Problem
from ..sites import Site
from .casts import cast_state, keys_of

_LOST = (
    "The quantizer's own transform_for_annotation dropped this in-place write or froze its tensor, "
    "so the prepared model no longer computes what the float one does. If the tensor is no buffer "
    "in the export, as transformers' cache is not in a non-strict one, export with strict=True. "
    "Otherwise write it out of place, and pass the state in and out of the model."
)
INPUT, BUFFER, INTERMEDIATE = "placeholder", "get_attr", "call_function"  # what is written to
STATISTICS = "statistics"  # a buffer that only a norm in training updates


class WriteCount(NamedTuple):
    """How one written input, attribute or intermediate is used."""

    kind: str  # INPUT, BUFFER, INTERMEDIATE or STATISTICS
    keys: tuple[Hashable, ...]  # to know it again after a pass has renamed or copied it
    writes: list[Site]
    reads: int
    is_checked: bool
    reaches_an_output: bool  # of this call or of a later one
    attribute: Any  # kept alive, so that no other tensor gets its key


def _kind(storage: Storage) -> str:
    if all(name_of(op) in UPDATES_STATISTICS for _, op in storage.writes):
        return STATISTICS
    return storage.base.op if storage.is_state else INTERMEDIATE


def _behind_the_outputs(model: GraphModule, storages: list[Storage]) -> set[Node]:
    """Return all that an output or a written input depends on, even through earlier calls."""
    storage_of = {tensor: storage for storage in storages for tensor in storage.tensors}
    worklist = [model.graph.output_node(), *(x.base for x in storages if x.base.op == INPUT)]
    found: set[Node] = set()
    while worklist:
        if (node := worklist.pop()) not in found:
            found.add(node)
            worklist += node.all_input_nodes
            if storage := storage_of.get(node):
                worklist.append(storage.base)
                if node is storage.base:
                    worklist += (op for _, op in storage.writes)
    return found


def find_counters(model: GraphModule, storages: list[Storage]) -> set[Node]:
    """Find the ops that only update buffers which nothing else depends on, as `self.n += 1`."""
    needed = _behind_the_outputs(model, storages)
    buffers = [x for x in storages if x.base.op == BUFFER]
    storage_of = {tensor: storage for storage in buffers for tensor in storage.tensors}
    # A counter is a connected part of the graph that holds a written buffer, and that is joined to
    # nothing which an output needs.
    links = nx.Graph((x, node) for node in model.graph.nodes for x in node.all_input_nodes)
    links.add_edges_from((tensor, storage.base) for tensor, storage in storage_of.items())
    counters: set[Node] = set()
    for part in nx.connected_components(links):
        written = [storage_of[node] for node in part if node in storage_of]
        if not written or not needed.isdisjoint(part):
            continue
        has_only_plain_ops = all(node.op == BUFFER or name_of(node) for node in part)
        if has_only_plain_ops and not any(storage.is_batch_counter for storage in written):
            counters |= part
    return counters


def written_keys(counts: list[WriteCount]) -> set[Hashable]:
    """Return the keys of the inputs and buffers whose writes must survive a cast.

    A buffer that no output depends on is left out. Writing its cast back would only keep Arm from
    lowering the model, so its write is lost as with stock, and that warns.
    """
    needed = [count for count in counts if count.reaches_an_output]
    return {key for count in needed for key in count.keys} - {None}


def count_writes(
    model: GraphModule, storages: list[Storage], before: list[WriteCount] | None = None
) -> list[WriteCount]:
    """Count the writes and reads of each input and attribute, and of all intermediates as one.

    A cast of a tensor that was written `before` counts as that tensor. See `casts.py`.
    """
    written = written_keys(before or [])
    # A pass may well remove a read that is dead code.
    live = with_ancestors(filter(Node.is_impure, model.graph.nodes))
    live |= with_ancestors(op for storage in storages for _, op in storage.writes)
    counts: dict[tuple[Hashable, ...], WriteCount] = {}
    needed = _behind_the_outputs(model, storages)
    for storage in storages:
        if (state := cast_state(storage, written)) or storage.matters:
            keys = keys_of(state or storage.base)
            value = attribute(storage.base) if storage.base.op == "get_attr" else None
            kind = _kind(storage)
            count = counts.get(keys) or WriteCount(
                kind, keys, [], 0, not storage.is_batch_counter, storage.base in needed, value
            )
            count.writes.extend(Site.of(op) for _, op in storage.writes)
            readers = {op for _, op in storage.reads} & live
            counts[keys] = count._replace(reads=count.reads + len(readers))
    return list(counts.values())


def _lost(before: WriteCount, after: WriteCount | None) -> list[Site]:
    """Return the writes that a pass has dropped, or the first one if it has dropped a read."""
    if after is None or len(after.writes) < len(before.writes):
        kept = Counter(site.source for site in after.writes) if after else Counter()
        missing = Counter(site.source for site in before.writes) - kept
        return [site for site in before.writes if site.source in missing]
    return before.writes[:1] if after.reads < before.reads else []


def _losses(
    before: list[WriteCount], after: list[WriteCount]
) -> Iterator[tuple[WriteCount, list[Site]]]:
    """Yield each count with the writes that were lost between `before` and `after`."""
    by_key = {key: count for count in after for key in count.keys}
    for count in before:
        if count.is_checked:
            same = next(filter(None, map(by_key.get, count.keys)), None)
            yield count, _lost(count, same)
    # A pass that freezes a fresh tensor turns its writes into state.
    old_keys = {key for count in before for key in count.keys} | {None}
    for count in after:
        if count.is_checked and old_keys.isdisjoint(count.keys):
            yield count._replace(kind=INTERMEDIATE), count.writes


def find_lost_writes(
    before: list[WriteCount], after: list[WriteCount], is_strict: bool
) -> list[Problem]:
    """Return a problem for each tensor that has lost a write.

    If `is_strict`, that is fatal for a buffer that an output depends on.
    """
    return [
        Problem(
            "write-lost",
            _LOST,
            tuple(sites),
            is_fatal=is_strict and count.kind == BUFFER and count.reaches_an_output,
        )
        for count, sites in _losses(before, after)
        if sites
    ]


def _failed_on_a_write(error: BaseException) -> bool:
    """Whether the error arose while torch.fx ran an op that writes, as to a frozen tensor.

    The pass manager wraps such an error in another. Running out of memory is not the write's fault.
    """
    cause = error.__cause__ or error
    running: list[object] = []  # the local variables of torch.fx's interpreter
    for frame, _ in traceback.walk_tb(cause.__traceback__):
        if isinstance(frame.f_locals.get("self"), Interpreter):
            running += frame.f_locals.values()
    is_at_a_write = any(isinstance(x, Node) and written_operands(x) for x in running)
    return is_at_a_write and not isinstance(cause, MemoryError | torch.OutOfMemoryError)


def kinds_at_risk(model: GraphModule, quantizer: Quantizer) -> set[str]:
    """Run the quantizer's passes on a copy, and return the kinds of tensor whose writes they lose.

    If the passes fail on a write, all kinds are at risk.
    """
    own_passes = getattr(type(quantizer), "transform_for_annotation", None)
    if own_passes is Quantizer.transform_for_annotation:
        return set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real run will say it all again.
        trial = copy_model(model)
        before = count_writes(trial, find_storages(trial))
        values = [x.attribute.clone() if x.kind == BUFFER else None for x in before]
        try:
            trial = quantizer.transform_for_annotation(trial)
        except Exception as error:
            if not _failed_on_a_write(error):
                raise
            return {INPUT, BUFFER, INTERMEDIATE}
    losses = _losses(before, count_writes(trial, find_storages(trial)))
    kinds = {count.kind for count, sites in losses if sites}
    # Folding constants may keep a write, and yet run it once.
    for count, value in zip(before, values, strict=True):
        if value is not None and not value.is_meta and not _are_equal(value, count.attribute):
            kinds.add(BUFFER)
    return kinds


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool((first == second).logical_or(first.isnan()).all())
