"""Run a prepared model node by node, and more than once on the same batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.fx import GraphModule, Interpreter, Node

from ..compat.names import is_observer
from ..compat.tensors import tree_map_only
from ..graph import ops
from ..graph.index import GraphIndex
from .batches import Arguments

AtObserver = Callable[[Node, torch.Tensor], torch.Tensor]


class Run(Interpreter):
    """`at_observer` takes the place of each call of an observer, in loop bodies too."""

    def __init__(self, model: GraphModule, at_observer: AtObserver) -> None:
        super().__init__(model)
        self.at_observer, self.extra_traceback = at_observer, False

    def run_node(self, node: Node) -> object:
        if node.op == "call_module" and is_observer(self.fetch_attr(str(node.target))):
            return self.at_observer(node, self.env[node.all_input_nodes[0]])
        result = super().run_node(node)
        if isinstance(result, GraphModule) and any(map(is_observer, result.modules())):
            return lambda *operands: Run(result, self.at_observer).run(*operands)
        return result


def gpus_in_use() -> range:
    return range(len(torch.cuda.default_generators))


class Rehearsals:
    """Lets a pass leave no trace: in the model's buffers, the inputs or the random numbers."""

    def __init__(self, index: GraphIndex) -> None:
        self.index, bases = index, [storage.base for storage in index.storages]
        self.buffers: list[torch.Tensor] = [ops.attribute(x) for x in bases if x.op == "get_attr"]
        self.writes_inputs = any(base.op == "placeholder" for base in bases)

    def own_inputs(self, arguments: Arguments) -> Arguments:
        if self.writes_inputs:
            return tree_map_only(torch.Tensor, torch.clone, arguments)
        return arguments

    def buffers_restored(self) -> contextlib.ExitStack:
        undo = contextlib.ExitStack()
        for buffer in self.buffers:
            undo.callback(buffer.copy_, buffer.clone())
        return undo

    @contextlib.contextmanager
    def undone(self, arguments: Arguments) -> Iterator[Arguments]:
        """Gives the arguments to run on."""
        with self.buffers_restored(), torch.random.fork_rng(gpus_in_use()):
            yield self.own_inputs(arguments)

    @contextlib.contextmanager
    def undone_on_error(self, arguments: Arguments) -> Iterator[Arguments]:
        with self.buffers_restored() as undo:
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            yield self.own_inputs(arguments)
            undo.pop_all()
