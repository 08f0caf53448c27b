"""Notice when a quantizer's own passes lose an in-place write, or a read that follows one."""

from __future__ import annotations

import copy
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from torch.fx import GraphModule

from ..compat.names import Quantizer
from ..graph.ops import attribute
from ..graph.storages import Storage, attribute_memory, find_storages
from ..problems import Problem
from ..sites import Site

MESSAGE = (
    "The quantizer's own transform_for_annotation dropped this in-place write or froze its tensor, "
    "so the prepared model no longer computes what the float one does. Write it out of place, and "
    "pass the state in and out of the model."
)


class Tally(NamedTuple):
    """How one written input, attribute or intermediate is used."""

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


def tally_writes(model: GraphModule, storages: list[Storage]) -> list[Tally]:
    """One tally for each input and attribute, and one for all the intermediates."""
    inputs = {node: at for at, node in enumerate(model.graph.find_nodes(op="placeholder"))}
    tallies: dict[tuple[Hashable, ...], Tally] = {}
    for storage in storages:
        if storage.matters:
            keys = _keys(storage, inputs)
            value = attribute(storage.base) if storage.base.op == "get_attr" else None
            tally = tallies.get(keys) or Tally(keys, [], 0, not storage.is_batch_counter, value)
            tally.writes.extend(Site.of(op) for _, op in storage.writes)
            readers = {op for _, op in storage.reads}
            tallies[keys] = tally._replace(reads=tally.reads + len(readers))
    return list(tallies.values())


def _lost(before: Tally, after: Tally | None) -> list[Site]:
    if after is None or len(after.writes) < len(before.writes):
        kept = Counter(site.source for site in after.writes) if after else Counter()
        missing = Counter(site.source for site in before.writes) - kept
        return [site for site in before.writes if site.source in missing]
    return before.writes[:1] if after.reads < before.reads else []


def _losses(before: list[Tally], after: list[Tally]) -> Iterator[tuple[bool, list[Site]]]:
    """The lost writes of each tally, and whether they are to intermediates."""
    by_key = {key: tally for tally in after for key in tally.keys}
    for tally in before:
        if tally.is_checked:
            same = next(filter(None, map(by_key.get, tally.keys)), None)
            yield None in tally.keys, _lost(tally, same)
    # A pass that freezes a fresh tensor turns its writes into state.
    old_keys = {key for tally in before for key in tally.keys} | {None}
    for tally in after:
        if tally.is_checked and old_keys.isdisjoint(tally.keys):
            yield True, tally.writes


def find_lost_writes(before: list[Tally], after: list[Tally]) -> list[Problem]:
    sites = dict.fromkeys(site for _, sites in _losses(before, after) for site in sites)
    return [Problem("write-lost", MESSAGE, tuple(sites))] if sites else []


def is_refusal(error: Exception) -> bool:
    """Whether torch refused an op, as it does a write to a tensor that a pass has frozen.

    torch.fx's pass manager wraps that in a bare `Exception`.
    """
    cause = error.__cause__ if type(error) is Exception else error
    return isinstance(cause, RuntimeError)


def would_lose_writes(model: GraphModule, quantizer: Quantizer) -> bool:
    """Whether the quantizer's passes lose a write to an intermediate, or fail on one, in a copy."""
    own_passes = getattr(type(quantizer), "transform_for_annotation", None)
    if own_passes is Quantizer.transform_for_annotation:
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real run will say it all again.
        trial = copy.deepcopy(model)
        before = tally_writes(trial, find_storages(trial))
        try:
            trial = quantizer.transform_for_annotation(trial)
        except Exception as error:
            if not is_refusal(error):
                raise
            return True  # If the cause is not a write, the real run raises it again.
    losses = _losses(before, tally_writes(trial, find_storages(trial)))
    return any(is_intermediate and sites for is_intermediate, sites in losses)
