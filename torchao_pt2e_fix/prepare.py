"""The counterpart of `torchao.quantization.pt2e.prepare`, under stock's names."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import GraphModule

from . import _compat, notices
from ._compat import EdgeOrNode
from .errors import AnnotationError
from .insertion import device_of, insert_observers
from .linking import link_keys, record_options
from .observers import _get_obs_or_fq_map, make_observers
from .options import Options, check_options
from .reading import _get_edge_or_node_to_qspec, check_keywords, check_specs
from .sharing import _get_edge_or_node_to_group_id, _get_groups, _resolve, _union
from .wiring import Wiring, _is_activation_post_process_node

__all__ = [
    "_get_edge_or_node_to_group_id",
    "_get_edge_or_node_to_qspec",
    "_get_obs_or_fq_map",
    "_is_activation_post_process_node",
    "_union",
    "prepare",
]

_Callback = Callable[[GraphModule, dict[EdgeOrNode, Any]], None]
# The pytest plugin counts calls, and the runner reports on results, through these.
_on_call: list[Callable[[], None]] = []
_on_result: list[Callable[[GraphModule], None]] = []


@contextmanager
def _collector_paused() -> Iterator[None]:
    """What `prepare` allocates stays alive, so searching it for garbage only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _add_observers(
    model: GraphModule, is_qat: bool, obs_or_fq_callback: _Callback | None, options: Options
) -> None:
    nodes = list(model.graph.nodes)
    written = _get_edge_or_node_to_qspec(model)
    check_specs(written, model.graph)
    check_keywords(nodes)

    try:
        resolution = _resolve(written, options.fallback_spec)
    except AnnotationError as error:
        raise AnnotationError(f"{error} Or pass Options(fallback_spec=...).") from None
    keys = link_keys(model, resolution.specs, options)
    observers = make_observers(_get_groups(resolution, keys), resolution, is_qat)
    if obs_or_fq_callback:
        obs_or_fq_callback(model, observers)
    device, wiring = device_of(model), Wiring(model, nodes)
    notices.warn(notices.find_notices(resolution, keys, observers, wiring))

    insert_observers(model, wiring, observers, device)


@_collector_paused()
def prepare(
    model: GraphModule,
    node_name_to_scope: dict[str, tuple[str, type]],
    is_qat: bool,
    obs_or_fq_callback: _Callback | None = None,
    *,
    options: Options | None = None,
) -> GraphModule:
    """Insert the observers that the annotations on `model` ask for.

    As in stock, the graph is changed in place and moves to the returned module. Every error
    and warning comes before the first change.
    """
    for count in _on_call:
        count()
    check_options(options)
    options = options or Options()
    # The tables of sites are freed before the code is generated, where memory peaks.
    _add_observers(model, is_qat, obs_or_fq_callback, options)
    prepared = GraphModule(model, model.graph)
    _compat.mark_prepared(prepared, node_name_to_scope, is_qat)
    record_options(prepared, options)
    for report in _on_result:
        report(prepared)
    return prepared
