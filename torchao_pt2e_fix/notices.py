"""Where `prepare` guesses, corrects stock's result or ignores an annotation.

`prepare` turns these into warnings, and `explain` finds them again as findings.
"""

from __future__ import annotations

import inspect
import operator
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.fx import Node

from ._compat import DerivedQuantizationSpec, EdgeOrNode, is_erased
from .errors import AnnotationWarning, describe
from .observers import axis_is_ours_to_set, stock_drops_axis
from .sharing import _asks_to_link, _get_buckets, _Resolution, _tensor_of
from .wiring import Wiring, may_be_tensor, takes_output_observer

MESSAGES = {
    "ring": (
        "A ring of shared specs has no owner, so it adopts a nearby spec. Quantizers write such "
        "rings when an operand repeats. To choose, give one of its sites a spec of its own."
    ),
    "derived-split": (
        "Derived specs on one tensor have different sources, as when a layer is called twice. "
        "Stock gives all of them the first one's scale; torchao_pt2e_fix gives each its own."
    ),
    "written-state": (
        "The model writes to this buffer, and stock's observer would make the op use a copy. "
        "torchao_pt2e_fix lets writes reach the buffer, and observes later reads after them."
    ),
    "axis-corrected": (
        "Stock drops this spec's ch_axis and quantizes along axis 0. torchao_pt2e_fix passes it on."
    ),
    "axis-ignored": (
        "The observer's channel axis is not the spec's ch_axis. Set the same axis in both, or "
        "set none in the observer's constructor."
    ),
    "output-ignored": (
        "This output spec gets no observer: the node gives no single tensor, has no "
        "meta['val'], or shares with a None spec. Annotate a tensor, such as the getitem after it."
    ),
    "edge-ignored": (
        "This input spec gets no observer: its key is not a tensor input of the op. Use the "
        "op's current arguments as the keys of input_qspec_map."
    ),
    "not-float": (
        "This integer or bool tensor has a spec, and the converted model will fail on it. Have "
        "the quantizer skip tensors that are not floating point."
    ),
}
_SHOWN = 3


def _split_derived(
    specs: dict[EdgeOrNode, Any], keys: dict[EdgeOrNode, Hashable], observers: dict[EdgeOrNode, Any]
) -> Iterator[EdgeOrNode]:
    derived = {s: key for s, key in keys.items() if isinstance(specs[s], DerivedQuantizationSpec)}
    for bucket in _get_buckets(derived):
        if any(map(_asks_to_link, bucket)):
            first = observers.get(bucket[0])
            yield from (site for site in bucket if observers.get(site) is not first)


def _reaches_elements(node: Node, observers: dict[EdgeOrNode, Any]) -> bool:
    """Whether a tuple's spec takes effect after all, because its elements share its observer."""
    return not may_be_tensor(node) and all(
        user.target is operator.getitem and observers.get(user) is observers.get(node)
        for user in node.users
        if user.users or user.op == "output"
    )


def _unused_edges(
    edges: list[tuple[Node, Node]], wiring: Wiring, observers: dict[EdgeOrNode, Any]
) -> Iterator[EdgeOrNode]:
    inputs: dict[Node, set[Node]] = {}
    covered: dict[Node, bool] = {}
    for edge in edges:
        tensor, user = edge
        if user not in tensor.users and user not in inputs:
            inputs[user] = set(map(wiring.tensor, user.all_input_nodes))
            covered[user] = all(i in observers or (i, user) in observers for i in inputs[user])
        if user in tensor.users or tensor in inputs[user]:
            if not may_be_tensor(tensor) and observers.get(user) is not observers.get(edge):
                yield edge
        # QAT's conv and batch norm fusion leaves erased keys behind, and costs no observer.
        elif not (is_erased(tensor) and covered[user]):
            yield edge


def _blocked_writes(wiring: Wiring, specs: dict[EdgeOrNode, Any]) -> Iterator[EdgeOrNode]:
    writes = wiring.writes
    for edge in (*writes.direct, *writes.late):
        on_output = specs.get(edge[0]) is not None and takes_output_observer(edge[0])
        on_edge = specs.get(edge) is not None and may_be_tensor(edge[0])
        if on_output or (on_edge and edge not in writes.skipped):
            yield edge


def find_notices(
    resolution: _Resolution,
    keys: dict[EdgeOrNode, Hashable],
    observers: dict[EdgeOrNode, Any],
    wiring: Wiring,
) -> dict[str, list[EdgeOrNode]]:
    """The sites concerned, for each kind in `MESSAGES` that has any."""
    specs = resolution.specs
    found: dict[str, list[EdgeOrNode]] = defaultdict(list)
    found["ring"] += resolution.donors
    found["derived-split"] += _split_derived(specs, keys, observers)
    found["written-state"] += _blocked_writes(wiring, specs)
    edges = [site for site, spec in specs.items() if isinstance(site, tuple) and spec is not None]
    found["edge-ignored"] += _unused_edges(edges, wiring, observers)
    seen_observers: set[int] = set()
    seen_tensors: set[Node] = set()
    for site, spec in specs.items():
        observer, tensor = observers.get(site), _tensor_of(site)
        if site is tensor and (spec is None or not takes_output_observer(tensor)):
            if spec is None or not _reaches_elements(tensor, observers):
                found["output-ignored"].append(site)
        if observer is None:
            continue
        if id(observer) not in seen_observers:
            seen_observers.add(id(observer))
            if stock_drops_axis(spec):
                if getattr(observer, "ch_axis", spec.ch_axis) != spec.ch_axis:
                    found["axis-ignored"].append(site)
                elif spec.ch_axis != 0 and axis_is_ours_to_set(spec):
                    found["axis-corrected"].append(site)
        value = tensor.meta.get("val")
        if isinstance(value, torch.Tensor) and not value.dtype.is_floating_point:
            unobserved = site in wiring.writes.direct or site in wiring.writes.skipped
            if tensor not in seen_tensors and not unobserved:
                seen_tensors.add(tensor)
                found["not-float"].append(site)
    return {kind: found[kind] for kind in MESSAGES if found[kind]}


def _caller_level() -> int:
    """The `stacklevel` of the first frame outside this package and torchao."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("torchao", __package__):
        frame, level = frame.f_back, level + 1
    return level


def warn(notices: dict[str, list[EdgeOrNode]]) -> None:
    """Emit one `AnnotationWarning` a kind, with a count and the first few places."""
    for kind, sites in notices.items():
        places = [describe(site) for site in sites[:_SHOWN]]
        if len(sites) > _SHOWN:
            places.append(f"and {len(sites) - _SHOWN} more")
        count = f"{len(sites)} place{'s' * (len(sites) > 1)}:"
        message = "\n  ".join([f"{kind}: {MESSAGES[kind]} {count}", *places])
        warnings.warn(message, AnnotationWarning, stacklevel=_caller_level())
