"""Follow each piece of memory that the model writes to through the graph.

A write is harmless if everything after it reads its result, as with `relu_` or a residual `+=`.
It matters if it lands in an input or a buffer, or if a tensor made before it is read after it.
Then a quantized copy in the wrong place would take the write, or miss it.

Only the tensors that are connected to a write are visited, each once.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

import torch
from torch.fx import GraphModule, Node

from ..compat.tensors import memory_of
from ..sites import Edge
from . import ops


@dataclass(eq=False)
class Storage:
    """The tensors that share one piece of memory, which the model writes to."""

    tensors: list[Node] = field(default_factory=list)  # in graph order
    views: dict[Node, Edge] = field(default_factory=dict)  # the edge that makes each view
    writes: list[Edge] = field(default_factory=list)  # the destination and the op, in order
    reads: list[Edge] = field(default_factory=list)  # the edges into ops that make no view
    late_reads: dict[Edge, Node] = field(default_factory=dict)  # with the write that they follow

    @property
    def base(self) -> Node:
        return self.tensors[0]

    @property
    def first_write(self) -> Node:
        _, op = self.writes[0]
        return op

    @property
    def last_write(self) -> Node:
        _, op = self.writes[-1]
        return op

    def is_written_only_by(self, target: object) -> bool:
        return all(op.target == target for _, op in self.writes)

    @property
    def is_state(self) -> bool:
        """Whether it outlives the call, as an input or a buffer does."""
        return self.base.op in ("placeholder", "get_attr")

    @property
    def matters(self) -> bool:
        """Whether a write can be seen other than through its own result."""
        return self.is_state or bool(self.late_reads)

    @property
    def is_batch_counter(self) -> bool:
        return self.base.op == "get_attr" and str(self.base.target).endswith("num_batches_tracked")

    @functools.cached_property
    def ends(self) -> dict[Node, None]:
        """The tensors that are written, or read after a write."""
        return {tensor: None for tensor, _ in (*self.writes, *self.late_reads)}

    @functools.cached_property
    def root(self) -> Node:
        """The last tensor from which all the ends descend."""
        on_the_way = {*self.ends, *(tensor for tensor, _ in self.views_behind(self.ends))}
        return self.common_ancestor(filter(on_the_way.__contains__, self.views), stops=self.ends)

    def common_ancestor(self, views: Iterable[Node], stops: Container[Node]) -> Node:
        """Go down from the base through `views`, until they branch or one of `stops` comes."""
        children = defaultdict(list)
        for view in views:
            children[self.views[view][0]].append(view)
        tensor = self.base
        while tensor not in stops and len(children[tensor]) == 1:
            (child,) = children[tensor]
            if ops.may_overlap(child):  # Its copy would have more memory than it has.
                break
            tensor = child
        return tensor

    @functools.cached_property
    def edges_from_root(self) -> list[Edge]:
        """The edges that lead from the root to the ends."""
        above = set(self.views_behind([self.root]))
        return [edge for edge in self.views_behind(self.ends) if edge not in above]

    def views_behind(self, tensors: Iterable[Node]) -> Iterator[Edge]:
        """The edges that lead from the base to any of `tensors`, each once."""
        unvisited = dict(self.views)
        for tensor in tensors:
            while edge := unvisited.pop(tensor, None):
                yield edge
                tensor = edge[0]


class _Tracer:
    """Finds the written tensors, then their aliases, and then the order of the reads and writes."""

    def __init__(self, model: GraphModule, behind: Mapping[Node, Node]) -> None:
        self.model = model
        self.behind = behind
        self.nodes = [node for node in model.graph.nodes if node not in behind]
        self.storage_of: dict[Node, Storage] = {}
        self.edges: dict[Node, Edge | None] = {}

    def run(self) -> list[Storage]:
        written = {node: found for node in self.nodes if (found := self._written(node))}
        for tensors in written.values():
            for tensor in tensors:
                if tensor not in self.storage_of:
                    self._collect_aliases(tensor, Storage())
        if written:
            self._record_uses(written)
        return list(dict.fromkeys(self.storage_of.values()))

    def _tensor(self, node: Node) -> Node:
        return self.behind.get(node, node)

    def _written(self, node: Node) -> list[Node]:
        if node.op != "call_function":
            return []
        if block := ops.block_of(node):
            # A `no_grad` or autocast block writes to those operands that its body writes to.
            inner = [storage.base for storage in find_storages(block.body)]
            return [self._tensor(block.operands[x]) for x in inner if x in block.operands]
        return list(map(self._tensor, ops.written_operands(node)))

    def view_edge(self, node: Node) -> Edge | None:
        if node not in self.edges:
            op, index = ops.producer_of(node)
            block = ops.block_of(op)
            edge = _through_block(block, op, index) if block else ops.view_edge(node)
            self.edges[node] = edge and (self._tensor(edge[0]), edge[1])
        return self.edges[node]

    @functools.cached_property
    def _attributes(self) -> dict[Node, list[Node]]:
        """For the first node that fetches a piece of memory, the others, and the reverse."""
        by_memory: dict[Hashable, list[Node]] = defaultdict(list)
        for node in self.model.graph.find_nodes(op="get_attr"):
            by_memory[attribute_memory(node)].append(node)
        return {x: same if x is same[0] else same[:1] for same in by_memory.values() for x in same}

    def _neighbours(self, tensor: Node) -> Iterator[Node]:
        """Yield the tensors that share memory with this one directly: its parent and its views."""
        if tensor.op == "get_attr":
            yield from self._attributes[tensor]
        elif edge := self.view_edge(tensor):
            yield edge[0]
        users = list(tensor.users)
        for user in users:
            if user in self.behind:
                users += user.users
                continue
            for result in (user, *(x for x in user.users if x.target is operator.getitem)):
                if (edge := self.view_edge(result)) and edge[0] is tensor:
                    yield result

    def _collect_aliases(self, start: Node, storage: Storage) -> None:
        self.storage_of[start] = storage
        worklist = [start]
        while worklist:
            for tensor in self._neighbours(worklist.pop()):
                if tensor not in self.storage_of:
                    self.storage_of[tensor] = storage
                    worklist.append(tensor)

    def _record_uses(self, written: dict[Node, list[Node]]) -> None:
        """Fill in each storage's tensors, reads and writes, in graph order.

        A read is *late* if the storage was written to between the making of its tensor and the
        read.
        """
        making_views = {edge for edge in self.edges.values() if edge}
        made_after: dict[Node, int] = {}  # how many writes its storage had seen
        for node in self.nodes:
            # An op first reads its operands, then writes, and then makes its result.
            for tensor in map(self._tensor, node.all_input_nodes):
                if (storage := self.storage_of.get(tensor)) and ops.reads_values(node):
                    if made_after[tensor] < len(storage.writes):
                        storage.late_reads[tensor, node] = storage.last_write
                    if (tensor, node) not in making_views:
                        storage.reads.append((tensor, node))
            for tensor in written.get(node, ()):
                self.storage_of[tensor].writes.append((tensor, node))
            if storage := self.storage_of.get(node):
                storage.tensors.append(node)
                made_after[node] = len(storage.writes)
                if edge := self.edges.get(node):
                    storage.views[node] = edge


def _through_block(block: ops.Block, op: Node, index: int | None) -> Edge | None:
    """The edge into a block whose tensor the block's result shares memory with."""
    results = ops.nodes_in(block.body.graph.output_node().args)
    if index is None or index >= len(results):
        return None
    tracer = _Tracer(block.body, {})
    tensor = results[index]
    while edge := tracer.view_edge(tensor):
        tensor = edge[0]
    return (block.operands[tensor], op) if tensor in block.operands else None


def attribute_memory(node: Node) -> Hashable:
    value = ops.attribute(node)
    return memory_of(value) if isinstance(value, torch.Tensor) else id(value)


def find_storages(
    model: GraphModule, behind: Mapping[Node, Node] = MappingProxyType({})
) -> list[Storage]:
    """Each piece of memory that `model` writes to. `behind` sees through existing observers."""
    return _Tracer(model, behind).run()


class StorageCache:
    """Keeps the result of `find_storages` for as long as the graph is unchanged.

    Prepare asks for it six times. On a model with many in-place ops, that would take a third of the
    whole call.
    """

    def __init__(self) -> None:
        self._graph: list[object] = []
        self._storages: list[Storage] = []

    def of(self, model: GraphModule) -> list[Storage]:
        graph = [part for node in model.graph.nodes for part in _snapshot_of(node)]
        if len(graph) != len(self._graph) or not all(map(operator.is_, graph, self._graph)):
            self._graph = graph
            self._storages = find_storages(model)
        return self._storages


def _snapshot_of(node: Node) -> tuple[object, ...]:
    """Return objects of which any edit of the node replaces one. Its arguments are immutable."""
    held = ops.attribute(node) if node.op == "get_attr" else None
    return node, node.target, node.args, node.kwargs, node.meta.get("val"), held
