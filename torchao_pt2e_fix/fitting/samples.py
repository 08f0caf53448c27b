"""The batches of `fit_ranges`, with their float outputs and the samples that are held out."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..compat.tensors import tree_leaves
from ..graph.index import GraphIndex
from ..judging.entries import Expected, Part
from ..judging.reference import Outputs, Reference, count_samples, outputs_by_path
from ..judging.scoring import Score, with_a_figure
from ..judging.signal import Signal, squared_error
from ..running.batches import Arguments, Batches
from ..running.passes import Passes
from ..running.state import SavedBuffers
from .holding_out import hold_out, sets_of_copies, sketch


class Batch(NamedTuple):
    number: int
    arguments: Arguments
    state: SavedBuffers  # of the float model, before this batch
    expected: dict[str, Expected]


class Samples:
    """Runs the float model once, and then gives any model's error on each sample.

    If no output has an axis for the samples, each batch counts as one sample.

    Attributes:
        unseen: For each batch, which of its samples are held out.
        copies: For each sample, the number of its set of near-copies.
    """

    @torch.no_grad()
    def __init__(self, index: GraphIndex, batches: Batches) -> None:
        self.passes = Passes(index, batches)
        reference = Reference(index)
        signal = Signal(reference.sample_axes(batches))
        self.batches: list[Batch] = []
        for arguments in self.passes.each_batch("Running the float model"):
            state = self.passes.restorer.save()
            outputs = reference.expected(functools.partial(self._call, arguments=arguments))
            expected = {}
            for path, output in with_a_figure(outputs).items():
                expected[path] = output._replace(value=output.value.clone())  # It may be a buffer.
            signal.add(expected)
            self.batches.append(Batch(self.passes.number, arguments, state, expected))
        self.score = Score(signal.finish(), map(Part, self.batches[0].expected))
        self.has_sample_axis = any(x.output in signal.sample_axes for x in self.score.parts)
        if self.has_sample_axis:
            self._count_summaries_by_their_size(signal)
        sketches = [self._sketch(batch.arguments) for batch in self.batches]
        self.sizes = list(map(len, sketches))
        self.unseen = hold_out(torch.cat(sketches)).split(self.sizes)
        self.copies = sets_of_copies(torch.cat(sketches))
        self.loudness = torch.stack([x.square().sum() for x in sketches])  # of each batch

    def _count_summaries_by_their_size(self, signal: Signal) -> None:
        """A loss or a mean hardly varies between batches, and so would outweigh all the samples."""
        for part in self.score.parts:
            if part.output not in signal.sample_axes:
                outputs = [batch.expected[part.output] for batch in self.batches]
                signal.by_part[part] = sum(squared_error(x.value, None, x.matters) for x in outputs)

    @property
    def has_float_output(self) -> bool:
        return any(x.value.is_floating_point() for x in self.batches[0].expected.values())

    def _call(self, model: Callable[..., object], arguments: Arguments) -> Outputs:
        return outputs_by_path(self.passes.call(model, arguments))

    def _count(self, arguments: Arguments) -> int:
        return count_samples(arguments) if self.has_sample_axis else 1

    def _sketch(self, arguments: Arguments) -> Tensor:
        count = self._count(arguments)
        rows = []
        for value in tree_leaves(arguments):
            if isinstance(value, Tensor) and (count == 1 or value.shape[:1] == (count,)):
                rows.append(value.reshape(count, -1).float().cpu())
        return sketch(torch.cat(rows, 1))

    def errors(self, model: Callable[..., object], batch: Batch) -> Tensor:
        """Return each sample's squared error, with each output counted on its own scale."""
        self.passes.number = batch.number
        outputs = self._call(model, batch.arguments)
        return self.score.errors_by_sample(batch.expected, outputs, self._count(batch.arguments))

    @torch.no_grad()
    def all_errors(self, converted: Callable[..., object]) -> Tensor:
        """Return a converted model's error on each sample. It goes on from its own state."""
        errors = [self.errors(converted, batch) for batch in self.batches]
        return torch.cat(errors).nan_to_num(math.inf, math.inf)


class Turns:
    """Gives each step of the fit a batch, so that the steps follow the error on all of them.

    A step follows the log of one batch's error. Those logs add up to the log of the total only if
    each batch gets its turn in proportion to its error. Otherwise the quiet ones outvote a loud
    one. Half of the turns go by loudness instead, since loud batches are the first to be clipped,
    and their known errors do not show that yet.
    """

    def __init__(self, samples: Samples, errors: Tensor) -> None:
        self.samples = samples
        is_seen = ~torch.cat(samples.unseen)
        seen_errors = errors.where(is_seen, 0).split(samples.sizes)
        self.errors = torch.stack([x.sum() for x in seen_errors]).nan_to_num(0, 0)
        self.loudness = samples.loudness * torch.stack(
            [(~x).float().mean() for x in samples.unseen]
        )
        # A batch earns its share at each step, and pays one for a turn. The random start shuffles.
        self.credit = torch.rand(len(self.errors), generator=torch.Generator().manual_seed(0))

    def __iter__(self) -> Iterator[tuple[Batch, Tensor]]:
        """Yield a batch for each step, with a mask of the samples that the fit may see."""
        all_unseen = torch.tensor([bool(x.all()) for x in self.samples.unseen])
        self.credit[all_unseen] = -math.inf
        while True:
            for weights in (self.errors, self.loudness):
                self.credit += (weights / weights.sum()).nan_to_num(0) / 2
            at = int(self.credit.argmax())
            self.credit[at] -= 1
            yield self.samples.batches[at], ~self.samples.unseen[at]

    def note(self, batch: Batch, error: float) -> None:
        self.errors[batch.number - 1] = error
