"""Notice when a quantizer's own passes lose an in-place write, or a read that follows one."""

from __future__ import annotations

import copy
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from torch.fx import GraphModule, Node

from ..compat.names import Quantizer
from ..graph.editing import with_ancestors
from ..graph.ops import UPDATES_STATISTICS, attribute, name_of
from ..graph.storages import Storage, attribute_memory, find_storages
from ..problems import Problem
from ..sites import Site

_LOST = (
    "The quantizer's own transform_for_annotation dropped this in-place write or froze its tensor, "
    "so the prepared model no longer computes what the float one does. Write it out of place, and "
    "pass the state in and out of the model."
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
    attribute: object  # kept alive, so that no other tensor gets its key


def _keys(storage: Storage, inputs: dict[object, int]) -> tuple[Hashable, ...]:
    base = storage.base
    if base.op == "get_attr":
        return attribute_memory(base), base.target
    return (inputs[base],) if base.op == "placeholder" else (None,)


def _kind(storage: Storage) -> str:
    if all(name_of(op) in UPDATES_STATISTICS for _, op in storage.writes):
        return STATISTICS
    return storage.base.op if storage.is_state else INTERMEDIATE


def count_writes(model: GraphModule, storages: list[Storage]) -> list[WriteCount]:
    """One count for each input and attribute, and one for all the intermediates."""
    inputs = {node: at for at, node in enumerate(model.graph.find_nodes(op="placeholder"))}
    # A pass may well remove a read that is dead code.
    live = with_ancestors(filter(Node.is_impure, model.graph.nodes))
    live |= with_ancestors(op for storage in storages for _, op in storage.writes)
    counts: dict[tuple[Hashable, ...], WriteCount] = {}
    for storage in storages:
        if storage.matters:
            keys = _keys(storage, inputs)
            value = attribute(storage.base) if storage.base.op == "get_attr" else None
            kind = _kind(storage)
            count = counts.get(keys) or WriteCount(
                kind, keys, [], 0, not storage.is_batch_counter, value
            )
            count.writes.extend(Site.of(op) for _, op in storage.writes)
            readers = {op for _, op in storage.reads} & live
            counts[keys] = count._replace(reads=count.reads + len(readers))
    return list(counts.values())


def _lost(before: WriteCount, after: WriteCount | None) -> list[Site]:
    if after is None or len(after.writes) < len(before.writes):
        kept = Counter(site.source for site in after.writes) if after else Counter()
        missing = Counter(site.source for site in before.writes) - kept
        return [site for site in before.writes if site.source in missing]
    return before.writes[:1] if after.reads < before.reads else []


def _losses(before: list[WriteCount], after: list[WriteCount]) -> Iterator[tuple[str, list[Site]]]:
    """The kind of each count, with its lost writes."""
    by_key = {key: count for count in after for key in count.keys}
    for count in before:
        if count.is_checked:
            same = next(filter(None, map(by_key.get, count.keys)), None)
            yield count.kind, _lost(count, same)
    # A pass that freezes a fresh tensor turns its writes into state.
    old_keys = {key for count in before for key in count.keys} | {None}
    for count in after:
        if count.is_checked and old_keys.isdisjoint(count.keys):
            yield INTERMEDIATE, count.writes


def find_lost_writes(
    before: list[WriteCount], after: list[WriteCount], is_strict: bool
) -> list[Problem]:
    """If `is_strict`, a write that was to reach a buffer is fatal."""
    return [
        Problem("write-lost", _LOST, tuple(sites), is_fatal=is_strict and kind == BUFFER)
        for kind, sites in _losses(before, after)
        if sites
    ]


def is_refusal(error: Exception) -> bool:
    """Whether torch refused an op, as it does a write to a tensor that a pass has frozen.

    torch.fx's pass manager wraps that in a bare `Exception`.
    """
    cause = error.__cause__ if type(error) is Exception else error
    return isinstance(cause, RuntimeError)


def kinds_at_risk(model: GraphModule, quantizer: Quantizer) -> set[str]:
    """The kinds of tensor whose writes the quantizer's passes lose, or fail on, in a copy."""
    own_passes = getattr(type(quantizer), "transform_for_annotation", None)
    if own_passes is Quantizer.transform_for_annotation:
        return set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real run will say it all again.
        trial = copy.deepcopy(model)
        before = count_writes(trial, find_storages(trial))
        try:
            trial = quantizer.transform_for_annotation(trial)
        except Exception as error:
            if not is_refusal(error):
                raise
            # If the cause is not a write, the real run raises it again.
            return {INPUT, BUFFER, INTERMEDIATE}
    losses = _losses(before, count_writes(trial, find_storages(trial)))
    return {kind for kind, sites in losses if sites}
