"""`fit_ranges`: choose the activations' ranges by the error at the model's outputs.

An observer chooses its range by its own tensor. But a tensor's largest values often matter little
to the output, and clipping them leaves finer steps for the rest. The fit has three steps:

1. Hold out some of the samples.                                        samples.py, holding_out.py
2. Learn a factor for each end of each range on the other samples.      learned_ranges.py
3. Convert the model with the old and with the new ranges, and compare the two on those held out,
   and on all.
"""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..calibrating import require_prepared
from ..compat.flow import prepared_for_qat
from ..compat.observers import cache_qparams, restorer, set_range
from ..converting.clip_ranges import widest_ranges
from ..graph.index import GraphIndex
from ..hosting.copies import converted_copy
from ..observing.copying import copy_model
from ..observing.lost_clips import saturates_at
from ..observing.records import record_fitted_ranges
from ..observing.rounding import has_one_static_range
from ..observing.statistics import Range, calibrated_range, limits_of
from ..problems import Problem
from ..running.batches import Batches
from ..running.passes import progress
from .learned_ranges import LearnedRange, QuantizedRun, find_ranges
from .samples import Samples, Turns

_STEPS = 200
_LEARNING_RATE = 0.05  # of Adam, with a cosine decay
_LEAST_GAIN = 0.5  # dB
_RUIN = 100  # dB. An infinite error counts as so much more than a finite one.
_NOTHING_TO_FIT = (
    "No activation has a static range that torchao's own observers calibrate, so there is nothing "
    "to fit. Dynamic and weight-only models gain from convert_pt2e(fit_weights=...) instead."
)
_TOO_FEW = (
    "The calibrated ranges stay, because the batches have too few different samples to judge a "
    "fit on. Give at least 4, and better 16 or more."
)
_BY_BATCH = " Each batch counts as one sample here, since no output has an axis for the samples."
_ONLY_INTEGERS = (
    "The calibrated ranges stay, because the model has only integer outputs, which have no "
    "gradient. Fit a model that returns the logits or the scores, before any argmax."
)

# The new ranges, by what an observer has seen. Another preparation of the model may have the same.
FittedRanges: TypeAlias = dict[Hashable, Range]


class RangeFit(NamedTuple):
    ranges: FittedRanges  # empty if the calibrated ones are to stay
    outcome: str  # a sentence for the user


def _learn(index: GraphIndex, ranges: dict[torch.nn.Module, LearnedRange], turns: Turns) -> None:
    """Minimize the log of the outputs' error, so that the step size suits any level of noise."""
    distinct = list(dict.fromkeys(ranges.values()))
    optimizer = torch.optim.Adam([x.log_factors for x in distinct], _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    run = QuantizedRun(index, ranges)
    buffers = turns.samples.passes.restorer
    guard: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    if index.storages:  # A write may change a tensor that the backward pass needs.
        guard = torch.autograd.graph.allow_mutation_on_saved_tensors
    with buffers.buffers_restored(), progress("Fitting the ranges", _STEPS, "step") as tick:
        for batch, is_seen in itertools.islice(turns, _STEPS):
            buffers.restore(batch.state)
            optimizer.zero_grad()
            with guard():
                # Held-out samples may share the batch. They are run, but their errors are left out.
                error = turns.samples.errors(run.run, batch)[is_seen].sum()
                if error.requires_grad and 0 < error < math.inf:
                    error.log().backward()
                    turns.note(batch, float(error.detach()))
            optimizer.step()
            schedule.step()
            for each in distinct:
                each.constrain()
            tick()


def _gain(before: Tensor, after: Tensor) -> Tensor:
    """Return the gain in dB from one squared error to another."""
    tiny = torch.finfo(before.dtype).tiny
    return 10 * ((before + tiny) / (after + tiny)).log10()


def _is_no_chance(before: Tensor, after: Tensor, copies: Tensor) -> bool:
    """Whether the samples' own gains pass a t-test, at about 95%. Copies of a sample count once."""
    sets = copies.unique(return_inverse=True)[1]
    gains = _gain(sets.bincount(before), sets.bincount(after)).clamp(-_RUIN, _RUIN)
    if len(gains) < 2:
        return False
    freedom = len(gains) - 1
    quantile = 1.65 + 1.6 / freedom + 3 / freedom**3  # of Student's t, to within a few percent
    return bool(gains.mean() > quantile * gains.std() / math.sqrt(len(gains)))


def _judged(fitted: FittedRanges, samples: Samples, before: Tensor, after: Tensor) -> RangeFit:
    """Keep the ranges if they clearly gain on the samples held out, and do not lose on all."""
    counts = before.isfinite() | after.isfinite()  # A sample that both ruin tells nothing.
    unseen = torch.cat(samples.unseen) & counts
    gain = float(_gain(before[unseen].sum(), after[unseen].sum()))
    overall = float(_gain(before[counts].sum(), after[counts].sum()))
    verb = "gain" if gain > 0 else "lose"
    change = f"{verb} {abs(gain):.1f} dB on {int(unseen.sum())} samples that they did not see"
    stay = "The calibrated ranges stay. The fitted ones"
    is_clear = _is_no_chance(before[unseen], after[unseen], samples.copies[unseen])
    if not gain > _LEAST_GAIN or not is_clear:
        return RangeFit({}, f"{stay} {change}, which is no clear gain.")
    if not overall >= 0:
        return RangeFit({}, f"{stay} {change}, but lose {-overall:.1f} dB on all samples together.")
    return RangeFit(fitted, f"The fitted ranges {change}, and are kept.")


def _keys(index: GraphIndex) -> Iterator[tuple[Hashable, torch.nn.Module]]:
    for call, observer in index.observer_at.items():
        seen = index.tensor(call).name, calibrated_range(observer), limits_of(observer)
        yield (type(observer).__name__, *seen), observer


def apply_ranges(prepared: GraphModule, ranges: FittedRanges) -> None:
    """Give the fitted ranges to those observers that have seen the same as the fitted ones had."""
    index = GraphIndex(prepared)
    found = {observer: ranges[key] for key, observer in _keys(index) if key in ranges}
    widest = widest_ranges(index) if found else {}
    for observer, (low, high) in found.items():
        undo = restorer(observer)
        bounds = widest.get(observer)
        did_saturate = bounds and saturates_at(observer, bounds)
        set_range(observer, low, high)
        # The observer makes its own grid of a range, which must still stand in for a fused clip.
        if bounds and did_saturate and not saturates_at(observer, bounds):
            undo()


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
    batches.refuse_nans()
    samples = Samples(index, batches)
    if not samples.has_float_output:
        return RangeFit({}, _ONLY_INTEGERS)
    if len(samples.copies[torch.cat(samples.unseen)].unique()) < 2:
        return RangeFit({}, _TOO_FEW + ("" if samples.has_sample_axis else _BY_BATCH))
    before = samples.all_errors(converted_copy(model))
    _learn(index, ranges, Turns(samples, before))
    fitted = {key: ranges[x].final() for key, x in _keys(index) if x in ranges}
    apply_ranges(model, fitted)
    return _judged(fitted, samples, before, samples.all_errors(converted_copy(model)))


def fit_ranges(prepared: GraphModule, batches: Iterable[object]) -> GraphModule:
    """Choose the activations' ranges that keep the model's outputs closest to float.

    Call it after calibration. Only scales and zero points change, so the graph and the size of the
    file stay the same. The new ranges are kept only if they clearly gain on samples that the fit
    did not see, and lose nothing on all samples together. A line on stderr then says so. Otherwise
    the model stays as it is, with a warning.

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
            or if a batch does not fit it or holds a NaN.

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
