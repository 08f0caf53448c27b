"""Where observers must keep out of the way of in-place writes.

After `convert_pt2e`, and during QAT, an observer's result is a copy. A write to that copy is lost,
and a copy made before a write is out of date after it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from torch.fx import GraphModule, Node

from .. import _compat
from ..aliasing import ops
from ..aliasing.storages import Storage
from ..sharing.sites import Edge
from .exposure import HasSpec, is_exposed


@dataclass
class WriteEdges:
    """The edges that writes make special."""

    direct: dict[Edge, None] = field(default_factory=dict)  # must carry the memory itself
    late: dict[Edge, Node] = field(default_factory=dict)  # must be observed after this write
    skipped: set[Edge] = field(default_factory=set)  # stock puts no edge observer here


def destinations_from_buffers(model: GraphModule) -> set[Edge]:
    """The destinations of in-place ops that come from a buffer and from no model input.

    These are the writes that torchao 0.18 recognizes. It does not look inside lists.
    """
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    from_input = set(model.graph.find_nodes(op="placeholder"))
    from_buffer = {x for x in model.graph.find_nodes(op="get_attr") if x.target in buffers}
    edges = set()
    for node in model.graph.nodes:
        for value in (*node.args, *node.kwargs.values()):
            if isinstance(value, Node) and value.target is not getattr:
                if value in from_input:
                    from_input.add(node)
                if value in from_buffer:
                    from_buffer.add(node)
        first = node.args[0] if node.args else None
        if isinstance(first, Node) and first in from_buffer and first not in from_input:
            if ops.writes_first_argument(node):
                edges.add((first, node))
    return edges


def _needs_care(storage: Storage, writes: str, has_spec: HasSpec) -> bool:
    if writes == "buffers":
        return storage.base.op == "get_attr"
    if writes == "rewrite" or storage.is_state:
        return storage.matters
    return storage.matters and is_exposed(storage, has_spec)


def find_write_edges(
    model: GraphModule, storages: list[Storage], writes: str, has_spec: HasSpec
) -> WriteEdges:
    """`writes` is the option of that name."""
    edges = WriteEdges()
    if storages and _compat.STOCK_TRACES_BUFFER_WRITES:
        edges.skipped = destinations_from_buffers(model)
    for storage in storages:
        if not _needs_care(storage, writes, has_spec):
            continue
        edges.direct |= dict.fromkeys(storage.writes)
        # What is written, or read after a write, must be the memory itself all the way back.
        tensors = [tensor for tensor, _ in (*storage.writes, *storage.late_reads)]
        edges.direct |= dict.fromkeys(storage.views_behind(tensors))
        if writes == "in-place":  # The reader behind such an alias has its own observer.
            edges.direct |= {e: None for e in storage.late_reads if ops.name_of(e[1]) == "alias"}
        edges.late |= {e: op for e, op in storage.late_reads.items() if e not in edges.direct}
    return edges
