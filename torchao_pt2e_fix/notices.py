"""Where `prepare` guesses, corrects stock's result or ignores an annotation.

`prepare` turns these into warnings, and `explain` finds them again as findings.
"""

from __future__ import annotations

import functools
import inspect
import operator
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from torch.fx import Node

from ._compat import EdgeOrNode, is_erased
from .errors import AnnotationWarning, describe
from .observers import axis_is_ours_to_set, stock_drops_axis
from .sharing import _asks_to_link, _distinct, _get_buckets, _get_sources, _Resolution, _tensor_of
from .wiring import Wiring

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
    for bucket in _get_buckets({site: keys[site] for site in _get_sources(specs) if site in keys}):
        if any(map(_asks_to_link, bucket)):
            first = observers.get(bucket[0])
            yield from (site for site in bucket if observers.get(site) is not first)


def _reaches_elements(node: Node, observers: dict[EdgeOrNode, Any]) -> bool:
    """Whether a tuple's spec takes effect after all, because its elements share its observer."""
    return all(
        user.target is operator.getitem and observers.get(user) is observers.get(node)
        for user in node.users
        if user.users or user.op == "output"
    )


def _ignored_outputs(
    specs: dict[EdgeOrNode, Any], wiring: Wiring, observers: dict[EdgeOrNode, Any]
) -> Iterator[EdgeOrNode]:
    for node in filter(specs.__contains__, wiring.nodes):
        if specs[node] is None or not (
            node in wiring.observable
            or (node in wiring.not_tensors and _reaches_elements(node, observers))
        ):
            yield node


def _ignored_edges(
    resolution: _Resolution, wiring: Wiring, observers: dict[EdgeOrNode, Any]
) -> Iterator[EdgeOrNode]:
    @functools.cache
    def inputs(user: Node) -> set[Node]:
        return set(map(wiring.tensor, user.all_input_nodes))

    @functools.cache
    def covered(user: Node) -> bool:
        return all(item in observers or (item, user) in observers for item in inputs(user))

    for edge, spec in resolution.specs.items():
        if spec is None or not isinstance(edge, tuple):
            continue
        tensor, user = edge
        if user in tensor.users or tensor in inputs(user):
            if tensor in wiring.not_tensors and observers.get(user) is not observers.get(edge):
                yield edge
        elif resolution.shared.get(edge) is tensor:
            continue  # It asks for no observer but the one that its key already has.
        # QAT's conv and batch norm fusion leaves erased keys behind, at no cost in observers.
        elif not (is_erased(tensor) and covered(user)):
            yield edge


def _channel_axes(
    specs: dict[EdgeOrNode, Any], observers: dict[EdgeOrNode, Any]
) -> Iterator[tuple[str, EdgeOrNode]]:
    dropped = {id(spec) for _, spec in _distinct(specs) if stock_drops_axis(spec)}
    seen = {id(None)}
    for site, spec in specs.items() if dropped else ():
        observer = observers.get(site)
        if id(spec) in dropped and id(observer) not in seen:
            seen.add(id(observer))
            if getattr(observer, "ch_axis", spec.ch_axis) != spec.ch_axis:
                yield "axis-ignored", site
            elif spec.ch_axis != 0 and axis_is_ours_to_set(spec):
                yield "axis-corrected", site


def _not_float(
    specs: dict[EdgeOrNode, Any], wiring: Wiring, observers: dict[EdgeOrNode, Any]
) -> Iterator[EdgeOrNode]:
    tensors, writes = set(wiring.not_float), wiring.writes
    for site in specs if tensors else ():
        if _tensor_of(site) in tensors and observers.get(site) is not None:
            if site not in writes.direct and site not in writes.skipped:
                tensors.remove(_tensor_of(site))
                yield site


def _blocked_writes(wiring: Wiring, specs: dict[EdgeOrNode, Any]) -> Iterator[EdgeOrNode]:
    writes = wiring.writes
    for edge in (*writes.direct, *writes.late):
        on_output = specs.get(edge[0]) is not None and edge[0] in wiring.observable
        on_edge = specs.get(edge) is not None and edge[0] not in wiring.not_tensors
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
    found["output-ignored"] += _ignored_outputs(specs, wiring, observers)
    found["edge-ignored"] += _ignored_edges(resolution, wiring, observers)
    found["not-float"] += _not_float(specs, wiring, observers)
    for kind, site in _channel_axes(specs, observers):
        found[kind].append(site)
    return {kind: found[kind] for kind in MESSAGES if found[kind]}


def _caller_level() -> int:
    """The `stacklevel` of the first frame outside this package and torchao."""
    frame, level = inspect.currentframe(), 0
    inside = (__package__, "torchao", "contextlib")
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in inside:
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
