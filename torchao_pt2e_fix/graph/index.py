"""An index of one graph: which tensors can be observed, and which observers it has already."""

import functools
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule, Node

from ..compat.names import is_observer
from ..compat.tensors import is_fake
from ..sites import Edge
from .ops import is_size
from .storages import Storage, StorageCache, find_storages


@dataclass
class WriteEdges:
    """The edges on which an in-place write limits where an observer may go."""

    direct: dict[Edge, None] = field(default_factory=dict)  # must carry the memory itself
    late: dict[Edge, Node] = field(default_factory=dict)  # must be observed after this write
    skipped: set[Edge] = field(default_factory=set)  # stock puts no edge observer here
    blocked: list[Edge] = field(default_factory=list)  # direct or late, where stock would observe


class GraphIndex:
    """Holds facts about one graph, such as its observers and the memory that it writes to.

    The graph may or may not be prepared. The index does not follow later edits.
    """

    def __init__(self, model: GraphModule, cache: StorageCache | None = None) -> None:
        self.model = model
        self._cache = cache
        self.nodes: list[Node] = list(model.graph.nodes)
        self.observer_at: dict[Node, torch.nn.Module] = {}
        self.behind: dict[Node, Node] = {}  # for an observer's node, the tensor that it observes
        self.observable: set[Node] = set()  # can take an output observer
        self.not_tensors: set[Node] = set()  # known to give something else, such as a tuple
        self.not_float: set[Node] = set()
        self.writes = WriteEdges()  # for `prepare` to fill in, once it knows the specs
        for node in self.nodes:
            if isinstance(value := node.meta.get("val"), torch.Tensor):
                if is_fake(value) and node.op != "output":
                    self.observable.add(node)
                if not value.dtype.is_floating_point:
                    self.not_float.add(node)
            elif value is not None:
                self.not_tensors.add(node)
            if node.op == "call_module":
                if is_observer(module := model.get_submodule(str(node.target))):
                    self.observer_at[node] = module
                    self.behind[node] = self.tensor(node.all_input_nodes[0])

    @functools.cached_property
    def storages(self) -> list[Storage]:
        """The pieces of memory that the model writes to."""
        if self._cache and not self.behind:
            return self._cache.of(self.model)
        return find_storages(self.model, self.behind)

    def tensor(self, node: Node) -> Node:
        """`node`, or what it observes if it is an observer."""
        return self.behind.get(node, node)

    def edges(self) -> dict[Edge, Node]:
        """Each edge between the model's own nodes, with the argument that carries it."""
        edges = {}
        for node in self.nodes:
            if node not in self.behind:
                for argument in node.all_input_nodes:
                    edges[self.tensor(argument), node] = argument
        return edges

    def carries_floats(self, node: Node) -> bool:
        """False for a condition, an index or a size."""
        is_a_size = node in self.not_tensors and is_size(node.meta["val"])
        return node not in self.not_float and not is_a_size

    def float_edges(self) -> list[Edge]:
        return [edge for edge in self.edges() if self.carries_floats(edge[0])]
