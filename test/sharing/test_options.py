"""`exact` and `isolate` narrow the implicit links. `keep_float` takes ops out altogether."""

import dataclasses
import random

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver

from harness.judges.oracle import Oracle, Unresolvable
from harness.judges.sides import export, observers_of, our_prepare
from harness.models.graphs import (
    INT8,
    KEY,
    Builder,
    ByFunction,
    Shared,
    annotate,
    annotate_all,
    annotate_sharing,
    aten,
    built_by,
    derived,
)
from harness.models.random_graphs import random_graph
from harness.models.small import Net, image
from torchao_pt2e_fix import AnnotationError, Options, convert_pt2e, explain, prepare_pt2e
from torchao_pt2e_fix.graph.index import GraphIndex
from torchao_pt2e_fix.sharing.fusion import fused_kernels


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
        ("*oid", 2),
        ("*an*", 2),
        ("[st]??[hm]*", 3),
        ("head.[!0]", 2),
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


def test_a_typo_is_not_swallowed_when_a_quantizer_prepares_a_model_itself():
    def nested(_):
        prepare_pt2e(export(nn.ReLU(), image()), ByFunction(len), options=Options(isolate=["rleu"]))

    with pytest.raises(AnnotationError, match="'rleu' matches no"):
        prepare_pt2e(export(nn.ReLU(), image()), ByFunction(nested))


def test_keep_float_leaves_ops_unannotated_and_their_sharers_valid():
    def share(nodes):
        first = annotate_all(nodes["conv2d"])
        annotate(nodes["max_pool2d"], {first: Shared(first)}, Shared(first))
        second = nodes["conv2d_1"]
        x, weight, bias = second.args
        annotate(second, {x: Shared(x), weight: INT8, bias: derived(first, (weight, second))})

    net = nn.Sequential(nn.Conv2d(4, 4, 1), nn.MaxPool2d(1), nn.Conv2d(4, 4, 1))
    model = prepare_pt2e(export(net, image()), ByFunction(share), options=Options(keep_float="0"))
    first, _ = model.graph.find_nodes(op="call_function", target=aten.conv2d.default)
    assert KEY not in first.meta
    assert all(x.op != "call_module" for x in first.all_input_nodes)
    report = explain(model)
    pool, weight, bias = sorted(report.groups, key=lambda group: group.index)
    assert pool.tensors == ["conv2d", "max_pool2d"]
    assert report.findings == []
    assert bias.observer.obs_or_fqs == [pool.observer, weight.observer]
    model(image())
    torch.testing.assert_close(convert_pt2e(model)(image()), net(image()), atol=0.05, rtol=0)
    with pytest.raises(AnnotationError, match="keep_float pattern 'conv3d' matches no"):
        prepare_pt2e(export(net, image()), ByFunction(share), options=Options(keep_float="conv3d"))


@pytest.mark.filterwarnings("ignore::torchao_pt2e_fix.AnnotationWarning")
def test_keep_float_on_random_graphs_leaves_valid_annotations_with_the_same_specs():
    checked = 0
    for seed in range(400):
        model = random_graph(seed)
        try:
            before = Oracle(model)
        except Unresolvable:
            continue
        kept = random.Random(seed).sample(list(model.graph.nodes), 2)
        observers, whole = {}, fused_kernels(GraphIndex(model), before.specs).whole(kept)
        try:
            options = Options(keep_float=[node.name for node in kept])
            our_prepare(model, {}, False, lambda _, m: observers.update(m), options=options)  # noqa: B023
        except AnnotationError as error:
            pytest.fail(f"seed {seed}: {error}")
        assert not any(KEY in node.meta for node in whole)
        assert list(observers) == (after := Oracle(model)).sites
        for site in before.sites:
            old, op = before.specs[site], site[1] if isinstance(site, tuple) else site
            if site in observers and not hasattr(old, "derived_from"):
                assert after.specs[site] is old
            elif site not in observers and op not in whole and op.op != "get_attr":
                assert old is None or hasattr(old, "derived_from")
        checked += 1
    assert checked > 250


def test_a_condition_joins_no_pattern():
    def annotator(nodes):
        annotate(nodes["gt"], {nodes["gt"].args[0]: INT8})
        annotate(nodes["where"], {nodes["where"].args[1]: INT8}, INT8)

    exported = export(Net(lambda m, x: torch.where(x > 0, x, 0.5)), image())
    model = prepare_pt2e(exported, ByFunction(annotator), options=Options(keep_float="where"))
    assert [node.name for node in model.graph.nodes if KEY in node.meta] == ["gt"]
