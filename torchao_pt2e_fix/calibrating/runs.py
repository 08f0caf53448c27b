"""Run a prepared model node by node, and undo what that does to its buffers and its inputs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch.fx import GraphModule, Interpreter, Node

from ..compat.names import is_observer
from ..compat.tensors import tree_map_only
from ..graph import ops
from ..graph.index import GraphIndex
from .batches import Arguments

AtObserver = Callable[[Node, torch.Tensor], torch.Tensor]
SavedBuffers: TypeAlias = list[torch.Tensor]  # copies of the buffers that a model writes to


class Run(Interpreter):
    """Runs a prepared model node by node, and calls `at_observer` in the place of each observer.

    That holds in loop bodies too. By default the observers are skipped, so the pass is in float.
    """

    def __init__(self, model: GraphModule, at_observer: AtObserver = lambda _, x: x) -> None:
        super().__init__(model)
        self.at_observer, self.extra_traceback = at_observer, False

    def run_node(self, node: Node) -> object:
        if node.op == "call_module" and is_observer(self.fetch_attr(str(node.target))):
            return self.at_observer(node, self.env[node.all_input_nodes[0]])
        result = super().run_node(node)
        if isinstance(result, GraphModule) and any(map(is_observer, result.modules())):
            return lambda *operands: Run(result, self.at_observer).run(*operands)
        return result


@contextlib.contextmanager
def random_state_restored(seed: int | None = None) -> Iterator[None]:
    """Restore the random generators after the block, and seed them for it if a seed is given."""
    with torch.random.fork_rng(range(len(torch.cuda.default_generators))):
        if seed is not None:
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                generator.manual_seed(seed)
        yield


class StateRestorer:
    """Lets a pass leave no trace, so that a batch can be run more than once."""

    def __init__(self, index: GraphIndex) -> None:
        self.index = index
        written = (x for storage in index.storages for x in storage.tensors if x.op == "get_attr")
        self.buffers: list[torch.Tensor] = list(map(ops.attribute, written))
        self.writes_inputs = any(storage.base.op == "placeholder" for storage in index.storages)

    def save(self) -> SavedBuffers:
        return [buffer.detach().clone() for buffer in self.buffers]

    @torch.no_grad()
    def restore(self, state: SavedBuffers) -> None:
        for buffer, saved in zip(self.buffers, state, strict=True):
            if buffer.grad_fn:  # A pass with gradients has written to it.
                buffer.detach_()
            buffer.copy_(saved)

    def own_inputs(self, arguments: Arguments) -> Arguments:
        """Return the arguments, as copies if the model writes to its inputs."""
        if self.writes_inputs:
            return tree_map_only(torch.Tensor, torch.clone, arguments)
        return arguments

    def buffers_restored(self) -> contextlib.ExitStack:
        undo = contextlib.ExitStack()
        undo.callback(self.restore, self.save())
        return undo

    @contextlib.contextmanager
    def undone(self, arguments: Arguments) -> Iterator[Arguments]:
        """Give the arguments to run on, and undo all effects of the run after the block."""
        with self.buffers_restored(), random_state_restored():
            yield self.own_inputs(arguments)

    @contextlib.contextmanager
    def undone_on_error(self, arguments: Arguments) -> Iterator[Arguments]:
        """Like `undone`, but keep the effects if the block succeeds."""
        with self.buffers_restored() as undo:
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            yield self.own_inputs(arguments)
            undo.pop_all()


@contextlib.contextmanager
def progress(title: str, total: int | None, unit: str) -> Iterator[Callable[[], object]]:
    """Show a progress bar, and give the function that advances it. It needs tqdm and a terminal."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        yield lambda: None
    else:
        with tqdm(desc=title, total=total, unit=unit, leave=False, disable=None) as bar:
            yield bar.update
