"""The loop over the batches, which leaves the model as it found it."""

import contextlib
from collections.abc import Callable, Generator, Iterator

import torch

from ..compat.tensors import tree_map_only
from ..graph.index import GraphIndex
from .batches import Arguments, Batches
from .state import StateRestorer, random_state_restored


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


class Passes:
    """Takes a model, or several versions of it, through the batches.

    Example::

        for batch in passes.each_batch("Comparing", passes=2):
            expected, given = passes.call(in_float, batch), passes.call(quantized, batch)
    """

    def __init__(self, index: GraphIndex, batches: Batches) -> None:
        self.batches = batches
        self.restorer = StateRestorer(index)
        self.number = 0  # of the batch that is running, from 1
        self.tick: Callable[[], object] = lambda: None

    def each_batch(self, title: str, passes: int = 1) -> Generator[Arguments, None, None]:
        """Yield each batch. In the end the buffers are as at first.

        `title` and the number of `passes` over each batch are for the progress bar.
        """
        total = passes * (self.batches.count or self.batches.expected or 0)
        with self.restorer.buffers_restored(), progress(title, total or None, "pass") as tick:
            self.tick = tick
            for number, batch in enumerate(self.batches, start=1):
                self.number = number
                yield batch

    def run_each(self, title: str, function: Callable[[Arguments], object]) -> None:
        """Call `function` on each batch, and restore the buffers at once if that raises."""
        with contextlib.closing(self.each_batch(title)) as batches:
            for batch in batches:
                function(batch)

    def call_unseeded(self, model: Callable[..., object], arguments: Arguments) -> object:
        """Call a model as a plain loop would, and name the batch in any error."""
        with self.batches.failure_explained(arguments, self.number):
            result = model(*arguments)
        self.tick()
        return result

    def call(
        self, model: Callable[..., object], batch: Arguments, own_random: bool = False
    ) -> object:
        """Call a model on copies of the batch's tensors.

        All passes over a batch draw the same random numbers, but for those with their own.
        """
        with random_state_restored(seed=2 * self.number + own_random):
            return self.call_unseeded(model, tree_map_only(torch.Tensor, torch.clone, batch))
