"""`fit_ranges`: choose the activations' ranges by the error at the model's outputs.

An observer chooses its range by its own tensor. But a tensor's largest values often matter little
to the output, and clipping them leaves finer steps for the rest. The fit has three steps:

1. Hold out some of the samples.                                        holding_out.py
2. Learn a factor for each end of each range on the other samples.      learned_ranges.py
3. Convert the model with the old and with the new ranges, and compare the two on those held out.
"""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..calibrating import require_prepared
from ..calibrating.batches import Arguments, Batches
from ..calibrating.runs import SavedBuffers, StateRestorer, progress, random_state_restored
from ..compat.flow import prepared_for_qat
from ..compat.observers import cache_qparams, set_range
from ..compat.tensors import tree_leaves, tree_map_only
from ..graph.index import GraphIndex
from ..hosting.copies import converted_copy
from ..judging.entries import Expected, Part
from ..judging.reference import Outputs, Reference, count_samples, outputs_by_path
from ..judging.scoring import Score, with_a_figure
from ..judging.signal import Signal
from ..observing.copying import copy_model
from ..observing.records import record_fitted_ranges
from ..observing.rounding import has_one_static_range
from ..observing.statistics import Range, calibrated_range, limits_of
from ..problems import Problem
from .holding_out import hold_out, sketch
from .learned_ranges import LearnedRange, QuantizedRun, find_ranges

_STEPS, _LEARNING_RATE = 200, 0.05  # of Adam, with a cosine decay
_LEAST_GAIN = 0.5  # dB
_NOTHING_TO_FIT = (
    "No activation has a static range that torchao's own observers calibrate, so there is nothing "
    "to fit. Dynamic and weight-only models gain from convert_pt2e(fit_weights=...) instead."
)
_TOO_FEW = (
    "The calibrated ranges stay, because the batches have too few different samples to judge a "
    "fit on. Give at least 4, and better 16 or more."
)

# The new ranges, by what an observer has seen. Another preparation of the model may have the same.
FittedRanges: TypeAlias = dict[Hashable, Range]


class RangeFit(NamedTuple):
    ranges: FittedRanges  # empty if the calibrated ones are to stay
    outcome: str  # a sentence for the user


class _Batch(NamedTuple):
    arguments: Arguments
    state: SavedBuffers  # of the float model, before this batch
    expected: dict[str, Expected]


def _call(model: Callable[..., object], arguments: Arguments) -> Outputs:
    return outputs_by_path(model(*tree_map_only(Tensor, torch.clone, arguments)))


class _Data:
    """The batches with their float outputs, and the error of other outputs against those.

    If an output has no axis for the samples, each batch counts as one sample.
    """

    @torch.no_grad()
    def __init__(self, index: GraphIndex, batches: Batches) -> None:
        reference, restorer, self.batches = Reference(index), StateRestorer(index), list[_Batch]()
        with restorer.buffers_restored():
            for number, arguments in enumerate(batches, start=1):
                with batches.failure_explained(arguments, number):
                    state = restorer.save()
                    outputs = reference.expected(functools.partial(_call, arguments=arguments))
                kept = {k: x._replace(value=x.value.clone()) for k, x in outputs.items()}
                self.batches.append(_Batch(arguments, state, dict(with_a_figure(kept))))
        signal = Signal(reference.sample_axes(batches))
        for batch in self.batches:
            signal.add(batch.expected)
        score = Score(signal.finish(), map(Part, self.batches[0].expected))
        self.weights = {part.output: score.weight_of(part) for part in score.parts}
        self.axes = signal.sample_axes if signal.sample_axes.keys() >= self.weights.keys() else {}
        sketches = [self._sketch(batch.arguments) for batch in self.batches]
        self.unseen = hold_out(torch.cat(sketches)).split(list(map(len, sketches)))

    def _count(self, arguments: Arguments) -> int:
        return count_samples(arguments) if self.axes else 1

    def _sketch(self, arguments: Arguments) -> Tensor:
        count, tensors = self._count(arguments), tree_leaves(arguments)
        own = [
            x for x in tensors if isinstance(x, Tensor) and (count == 1 or x.shape[:1] == (count,))
        ]
        return sketch(torch.cat([x.reshape(count, -1).float().cpu() for x in own], 1))

    def errors(self, batch: _Batch, outputs: Outputs) -> Tensor:
        """Return each sample's squared error, with each output counted on its own scale."""
        total = torch.zeros(self._count(batch.arguments))
        for path, weight in self.weights.items():
            expected, given = batch.expected[path], outputs[path]
            if given.shape != expected.value.shape:  # Its size depends on the data.
                continue
            error = given.float() - expected.value.float()
            error = error if expected.matters is None else error.where(expected.matters, 0)
            by_sample = error.movedim(self.axes[path], 0) if self.axes else error
            total = total + by_sample.reshape(len(total), -1).square().sum(1).cpu() * weight
        return total

    @torch.no_grad()
    def unseen_errors(self, prepared: GraphModule) -> Tensor:
        """Convert a copy of the model, and return its error on each sample that is held out."""
        model = converted_copy(prepared)
        errors = [self.errors(batch, _call(model, batch.arguments)) for batch in self.batches]
        return torch.cat(errors)[torch.cat(self.unseen)].nan_to_num(math.inf, math.inf)


def _learn(index: GraphIndex, ranges: dict[torch.nn.Module, LearnedRange], data: _Data) -> None:
    """Minimize the log of the outputs' error, so that the step size suits any level of noise."""
    distinct = list(dict.fromkeys(ranges.values()))
    optimizer = torch.optim.Adam([x.log_factors for x in distinct], _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    run, restorer = QuantizedRun(index, ranges), StateRestorer(index)
    seen = [(x, ~held) for x, held in zip(data.batches, data.unseen, strict=True) if not held.all()]
    # A write may change a tensor that the backward pass needs. torch then keeps a copy.
    has_writes = bool(index.storages)
    guard = (
        torch.autograd.graph.allow_mutation_on_saved_tensors
        if has_writes
        else contextlib.nullcontext
    )
    with restorer.buffers_restored(), progress("Fitting the ranges", _STEPS, "step") as tick:
        # Held-out samples may share a batch with the others. They are run, but their errors are
        # left out.
        for batch, samples in itertools.islice(itertools.cycle(seen), _STEPS):
            restorer.restore(batch.state)
            optimizer.zero_grad()
            with guard():
                error = data.errors(batch, _call(run.run, batch.arguments))[samples].sum()
                if error.requires_grad and 0 < error < math.inf:
                    error.log().backward()
            optimizer.step()
            schedule.step()
            for each in distinct:
                each.constrain()
            tick()


def _gain(before: Tensor, after: Tensor) -> tuple[float, bool]:
    """Return the gain in dB over all samples, and whether it is too large to be chance.

    The samples' own gains must pass a t-test, at about 95%. Copies of a sample count once.
    """
    tiny = torch.finfo(before.dtype).tiny
    total = float(10 * ((before.sum() + tiny) / (after.sum() + tiny)).log10())
    gains = ((before + tiny) / (after + tiny)).log10().mul(10).unique()
    if len(gains) < 2:
        return total, False
    freedom = len(gains) - 1
    quantile = 1.65 + 1.6 / freedom + 3 / freedom**3  # of Student's t, to within a few percent
    is_significant = gains.mean() > quantile * gains.std() / math.sqrt(len(gains))
    return total, total > _LEAST_GAIN and bool(is_significant)


def _keys(index: GraphIndex) -> Iterator[tuple[Hashable, torch.nn.Module]]:
    for call, observer in index.observer_at.items():
        seen = index.tensor(call).name, calibrated_range(observer), limits_of(observer)
        yield (type(observer).__name__, *seen), observer


def apply_ranges(prepared: GraphModule, ranges: FittedRanges) -> None:
    """Give the fitted ranges to those observers that have seen the same as the fitted ones had."""
    found = {
        observer: ranges[key] for key, observer in _keys(GraphIndex(prepared)) if key in ranges
    }
    for observer, (low, high) in found.items():
        set_range(observer, low, high)


@torch.inference_mode(False)
@torch.enable_grad()
def find_better_ranges(prepared: GraphModule, given: Iterable[object]) -> RangeFit:
    """Fit the ranges on a copy of the model, and judge them. `prepared` is only read."""
    batches = Batches(prepared, given, once=False, name="batches")
    model = copy_model(prepared, shares_weights=True).requires_grad_(False)
    index = GraphIndex(model)
    for observer in index.observer_at.values():
        cache_qparams(observer)
    if not (ranges := find_ranges(index)):
        return RangeFit({}, _NOTHING_TO_FIT)
    with random_state_restored(seed=0):
        data = _Data(index, batches)
        if (count := int(torch.cat(data.unseen).sum())) < 2:
            return RangeFit({}, _TOO_FEW)
        before = data.unseen_errors(model)
        _learn(index, ranges, data)
        fitted = {key: ranges[x].final() for key, x in _keys(index) if x in ranges}
        apply_ranges(model, fitted)
        gain, is_clear = _gain(before, data.unseen_errors(model))
    verb = "gain" if gain > 0 else "lose"
    change = f"{verb} {abs(gain):.1f} dB on {count} samples that they did not see"
    if is_clear:
        return RangeFit(fitted, f"The fitted ranges {change}, and are kept.")
    return RangeFit(
        {}, f"The calibrated ranges stay. The fitted ones {change}, which is no clear gain."
    )


def fit_ranges(prepared: GraphModule, batches: Iterable[object]) -> GraphModule:
    """Choose the activations' ranges that keep the model's outputs closest to float.

    Call it after calibration. Only scales and zero points change, so the graph and the size of the
    file stay the same. The new ranges are kept only if they clearly gain on samples that the fit
    did not see. A line on stderr then says so. Otherwise the model stays as it is, with a warning.

    The ranges are stored in the observers, and so in the model's `state_dict`. Calibrating again
    widens them to whatever it sees, which undoes the fit.

    Args:
        prepared: A calibrated model from `prepare_pt2e`. It is changed in place.
        batches: Batches as `calibrate` takes them, with at least 4 different samples in all, and
            better 16 or more. It takes 200 forward and backward passes over one batch each.

    Returns:
        `prepared`.

    Raises:
        TypeError: If `prepared` is no `GraphModule`, or `batches` is not an iterable of batches.
        ValueError: If the model is not prepared, not calibrated, converted or prepared for QAT,
            or if a batch does not fit it.

    Example::

        prepared = calibrate(prepare_pt2e(exported, quantizer), batches)
        converted = convert_pt2e(fit_ranges(prepared, batches))
    """
    require_prepared(prepared, "fit_ranges")
    if prepared_for_qat(prepared):
        raise ValueError(
            "fit_ranges is for a model from prepare_pt2e. QAT has trained this one's weights for "
            "the ranges that it has, so convert it as it is."
        )
    static = list(filter(has_one_static_range, GraphIndex(prepared).observer_at.values()))
    if static and not any(map(calibrated_range, static)):
        raise ValueError("This model has seen no data. Call calibrate before fit_ranges.")
    ranges, outcome = find_better_ranges(prepared, batches)
    apply_ranges(prepared, ranges)
    record_fitted_ranges(prepared, True)
    if ranges:
        print(f"fit_ranges: {outcome}", file=sys.stderr)
    else:
        Problem("not-fitted", outcome).warn(UserWarning)
    return prepared
