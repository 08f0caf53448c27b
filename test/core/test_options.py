"""`exact` and `isolate` narrow the implicit links, and never cut an explicit one."""

import dataclasses

import pytest
from torch import nn
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver

from harness.graphs import INT8, Builder, ByFunction, annotate, annotate_sharing, aten, built_by
from harness.models import Net, image
from harness.sides import export, observers_of, our_prepare
from torchao_pt2e_fix import AnnotationError, Options, prepare_pt2e


def siblings(first, second, implicit, exact):
    b = Builder()
    x = b.input()
    relu = annotate(b.call(aten.relu.default, x), {x: first})
    neg = annotate(b.call(aten.neg.default, x), {x: second}, implicit=implicit)
    prepared = our_prepare(b.finish(relu, neg), {}, False, options=Options(exact=exact))
    return {type(o) for o in observers_of(prepared)}, len(observers_of(prepared))


def test_exact_keeps_the_observer_that_was_asked_for():
    histogram = built_by(HistogramObserver)
    assert siblings(INT8, histogram, True, exact=False) == ({MinMaxObserver}, 1)
    assert siblings(INT8, histogram, True, exact=True) == ({MinMaxObserver, HistogramObserver}, 2)


def test_exact_keeps_an_opt_out():
    assert siblings(INT8, INT8, False, exact=False)[1] == 1
    assert siblings(INT8, INT8, False, exact=True)[1] == 2


@pytest.mark.parametrize(("eps", "count"), [(0.01, 1), (0.02, 2)])
def test_exact_compares_constructors_by_value(eps, count):
    first, second = (built_by(MinMaxObserver.with_args(eps=e)) for e in (0.01, eps))
    assert siblings(first, second, True, exact=True)[1] == count


def observers_with(isolate):
    def share(nodes):
        for name in ("relu", "tanh", "sigmoid"):
            annotate_sharing(nodes[name])

    net = Net(lambda m, x: m.head(x.relu()), head=nn.Sequential(nn.Tanh(), nn.Sigmoid()))
    options = Options(isolate=isolate)
    return len(observers_of(prepare_pt2e(export(net, image()), ByFunction(share), options=options)))


@pytest.mark.parametrize(
    ("isolate", "count"),
    [
        ([], 1),
        (["tanh"], 2),
        ("tanh", 2),
        (["head.1"], 2),
        (["head"], 3),
        (["head.*"], 3),
        ("*", 3),
    ],
)
def test_isolate_takes_names_paths_and_globs(isolate, count):
    assert observers_with(isolate) == count


def test_a_pattern_that_matches_nothing():
    with pytest.raises(AnnotationError, match="'sigmod' matches no.*nearest names are 'sigmoid'"):
        observers_with(["tanh", "sigmod"])


def test_options_are_frozen_values():
    assert hash(Options(isolate=["a"])) == hash(Options(isolate=("a",)))
    with pytest.raises(dataclasses.FrozenInstanceError):
        Options().exact = True
