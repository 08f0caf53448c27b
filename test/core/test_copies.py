"""Observers that are copied from a spec's first one must be what stock constructs."""

import itertools

import pytest
import torch
from torchao.quantization import pt2e

from harness.graphs import INT8, QAT_INT8, Builder, annotate, built_by
from harness.sides import PREPARE, observers_of

PER_CHANNEL = {"qscheme": torch.per_channel_symmetric, "ch_axis": 1}
SPECS = {
    "min-max": INT8,
    "histogram": built_by(pt2e.HistogramObserver.with_args(eps=2**-12, bins=64)),
    "moving": built_by(pt2e.MovingAverageMinMaxObserver.with_args(averaging_constant=0.5)),
    "per-channel": built_by(pt2e.PerChannelMinMaxObserver, **PER_CHANNEL),
    "placeholder": built_by(pt2e.PlaceholderObserver),
    "fake quantize": QAT_INT8,
}


def three_inputs(prepare, spec):
    b = Builder()
    return prepare(b.finish(*(annotate(b.input(x), output=spec) for x in "xyz")), {}, False)


def contents(module):
    """Each attribute's type and value, with tensors and children written out."""
    return [(name, type(value), repr(value)) for name, value in vars(module).items()]


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_each_observer_is_stocks_before_and_after_calibration(spec):
    models = [three_inputs(prepare, spec) for prepare in PREPARE.values()]
    for scale in (1, 3, 0):
        stock, ours = ([(type(x), contents(x)) for x in observers_of(m)] for m in models)
        assert ours == stock and len(ours) == 3
        for model in models:
            model(*(torch.linspace(-1, at, 8).view(2, 4) * scale for at in range(3)))


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_hook_on_one_observer_is_on_no_other(spec):
    model, seen = three_inputs(PREPARE["ours"], spec), []
    observers_of(model)[1].register_forward_hook(lambda *_: seen.append(1))
    model(*torch.ones(3, 2, 4))
    assert seen == [1]


def test_callable_arguments_are_called_for_each_observer():
    for prepare in PREPARE.values():
        bins = itertools.count(4)
        constructor = pt2e.HistogramObserver.with_args().with_callable_args(bins=bins.__next__)
        model = three_inputs(prepare, built_by(constructor))
        assert [observer.bins for observer in observers_of(model)] == [4, 5, 6]


def test_a_subclass_builds_each_observer():
    numbers = itertools.count()

    class Numbered(pt2e.MinMaxObserver):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.number = next(numbers)

    model = three_inputs(PREPARE["ours"], built_by(Numbered))
    assert [observer.number for observer in observers_of(model)] == [0, 1, 2]


def test_an_object_that_was_bound_to_the_constructor_is_not_copied():
    for prepare in PREPARE.values():
        bound = {"op": 1}
        spec = built_by(pt2e.PlaceholderObserver.with_args(custom_op_name=bound))
        assert all(x.custom_op is bound for x in observers_of(three_inputs(prepare, spec)))
