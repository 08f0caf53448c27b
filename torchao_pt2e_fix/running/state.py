"""Undo what a pass does to a model's buffers, to its inputs and to the random generators."""

import contextlib
from collections.abc import Iterator
from typing import TypeAlias

import torch

from ..compat.tensors import tree_map_only
from ..graph import ops
from ..graph.index import GraphIndex
from .batches import Arguments

SavedBuffers: TypeAlias = list[torch.Tensor]  # copies of the buffers that a model writes to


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
