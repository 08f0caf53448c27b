"""Find the edges on which observers must keep out of the way of in-place writes.

After `convert_pt2e`, and during QAT, an observer's result is a copy. A write to that copy is lost,
and a copy made before a write is out of date after it.
"""

from torch.fx import GraphModule, Node

from ..compat.flow import STOCK_TRACES_BUFFER_WRITES
from ..graph import ops
from ..graph.index import GraphIndex, WriteEdges
from ..graph.storages import Storage
from ..sharing.annotations import SpecBySite
from ..sites import Edge


def destinations_from_buffers(model: GraphModule) -> set[Edge]:
    """The destinations of in-place ops that come from a buffer and from no model input.

    These are the writes that torchao 0.18 recognizes. It does not look inside lists.
    """
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    from_input = set(model.graph.find_nodes(op="placeholder"))
    from_buffer = {x for x in model.graph.find_nodes(op="get_attr") if x.target in buffers}
    edges = set()
    # One pass in graph order marks what descends from an input, and what from a buffer.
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


def is_exposed(storage: Storage, specs: SpecBySite) -> bool:
    """Whether stock would lose a write to an intermediate, or read a value from before it.

    A copy does no harm at the storage's root: it then simply takes the root's place.
    """
    for tensor, user in (*storage.writes, *storage.late_reads, *storage.edges_from_root):
        if specs.get((tensor, user)):
            return True
        # Convert gives each annotated user of an observer a dequantized copy of its own.
        if specs.get(tensor) and (tensor is not storage.root or is_quantized(user, specs)):
            return True
    return False


def is_quantized(op: Node, specs: SpecBySite) -> bool:
    return bool(specs.get(op)) or any(specs.get((tensor, op)) for tensor in op.all_input_nodes)


def _must_be_protected(storage: Storage, writes: str, specs: SpecBySite) -> bool:
    """Whether observers must keep out of the way of this memory's writes, under the option."""
    if writes == "buffers":
        return storage.base.op == "get_attr"
    return storage.matters and (
        writes == "rewrite" or storage.is_state or is_exposed(storage, specs)
    )


def find_write_edges(index: GraphIndex, writes: str, specs: SpecBySite) -> WriteEdges:
    """Find the edges that must have no observer, and those whose observer must follow a write.

    `writes` is the option of that name, and `specs` have no shared spec left.
    """
    edges = WriteEdges()
    if index.storages and STOCK_TRACES_BUFFER_WRITES:
        edges.skipped = destinations_from_buffers(index.model)
    for storage in index.storages:
        if not _must_be_protected(storage, writes, specs):
            continue
        edges.direct |= dict.fromkeys(storage.writes)
        # What is written, or read after a write, must be the memory itself all the way back.
        edges.direct |= dict.fromkeys(storage.views_behind(storage.ends))
        if writes == "in-place":  # The reader behind such an alias has its own observer.
            edges.direct |= {e: None for e in storage.late_reads if ops.name_of(e[1]) == "alias"}
        edges.late |= {e: op for e, op in storage.late_reads.items() if e not in edges.direct}
    # Note where stock would have put an observer, for the warning `written-state`.
    for edge in (*edges.direct, *edges.late):
        on_output = specs.get(edge[0]) is not None and edge[0] in index.observable
        on_edge = specs.get(edge) is not None and edge[0] not in index.not_tensors
        if on_output or (on_edge and edge not in edges.skipped):
            edges.blocked.append(edge)
    return edges
