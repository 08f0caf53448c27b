"""What sharing costs, and the cuts that win it back."""

import copy
import gc
import math
import sys
import weakref

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan
from torch.utils.data import DataLoader, TensorDataset
from torchao.quantization.pt2e import MinMaxObserver, PlaceholderObserver
from torchao.quantization.pt2e._affine_quantization import AffineQuantizedMinMaxObserver
from torchao.quantization.pt2e.observer import MappingType, PerTensor

from benchmarks.workloads import two_scales
from harness.judges.sides import export, our_prepare, snr
from harness.models.graphs import (
    FIXED,
    INT8,
    QAT_INT8,
    Builder,
    ByFunction,
    annotate,
    annotate_all,
    annotate_sharing,
    aten,
    built_by,
    every_op,
)
from harness.models.small import Net, image
from torchao_pt2e_fix import Options, convert_pt2e, explain, prepare_pt2e, prepare_qat_pt2e
from torchao_pt2e_fix.compat.flow import prepares_bodies_of

RAMP = torch.linspace(-1, 1, 8).view(2, 4)


def two_heads(spec=INT8, readers=1, isolate=()):
    """cat([x, y]), and ops that read y alone."""
    b = Builder()
    x, y = b.input("x"), b.input("y")
    cat = annotate_sharing(b.call(aten.cat.default, [x, y], name="cat"), spec)
    others = [annotate_all(b.call(aten.neg.default, y), spec) for _ in range(readers)]
    return our_prepare(b.finish(cat, *others), {}, False, options=Options(isolate=isolate))


def test_bits_lost_who_sets_the_range_and_the_chain():
    report = explain(two_heads(), inputs=[(RAMP * 16, RAMP), (RAMP * 32, RAMP / 2)])
    worst = report.losses[0]
    assert (worst.tensor, worst.bits, worst.set_by) == ("y", 5, "x")
    assert (worst.range, worst.group_range) == ((-1, 1), (-32, 32))
    assert [(link.a.name, link.b.name) for link in worst.chain] == [("(y, cat)", "(x, cat)")]
    assert [loss.bits for loss in report.losses[1:]] == [0, 0]
    assert "y loses 5.0 bits" in str(report)
    assert report.findings[0].kind == "precision-loss"


@pytest.mark.parametrize(
    ("spec", "x", "y", "bits", "non_finite"),
    [
        (INT8, RAMP, torch.zeros(2, 4), 0, False),
        (INT8, RAMP, torch.empty(0, 4), 0, False),
        (INT8, RAMP, torch.full((2, 4), 0.5), 2, False),
        (INT8, RAMP, torch.full((2, 4), math.nan), 0, True),
        (INT8, RAMP, torch.tensor([[-math.inf, -0.25, 0.25, math.nan]]), 2, True),
        (INT8, torch.full((2, 4), torch.finfo().min), RAMP, 8, False),
        (
            built_by(INT8.observer_or_fake_quant_ctr, qscheme=torch.per_tensor_symmetric),
            RAMP * 2,
            RAMP.abs(),
            1,
            False,
        ),
        (built_by(PlaceholderObserver, is_dynamic=True), RAMP * 100, RAMP, 0, False),
        (FIXED, RAMP.abs(), RAMP.abs() / 4, 2, False),
        (FIXED, RAMP.abs(), RAMP.relu() * 8, 3, False),
        (FIXED, RAMP.abs(), RAMP + 5, 8, False),
    ],
)
def test_unusual_tensors_and_specs(spec, x, y, bits, non_finite):
    report = explain(two_heads(spec), inputs=[(x, y)])
    (loss,) = [loss for loss in report.losses if loss.tensor == "y"]
    assert (loss.bits, loss.non_finite) == (pytest.approx(bits, abs=0.01), non_finite)
    assert ("non-finite" in [finding.kind for finding in report.findings]) == non_finite
    assert "NaN," not in report.to_json().replace("or NaN", "")
    assert "Infinity" not in report.to_json()
    assert "Worst losses" in report.to_html()


def test_a_data_loader_with_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    loader = DataLoader(TensorDataset(RAMP * 4, RAMP), batch_size=1)
    assert explain(two_heads(), inputs=loader).losses[0].bits == 2
    assert "Recording ranges" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        ([], ValueError, "no batches"),
        (iter([]), ValueError, "no batches"),
        (RAMP, TypeError, "inputs is a Tensor"),
        ([{"x": RAMP}], TypeError, "Batch 1 of inputs is a dict.*takes x, y"),
    ],
)
def test_unusable_inputs(inputs, error, words):
    with pytest.raises(error, match=words):
        explain(two_heads(), inputs=inputs)


@pytest.mark.parametrize("fails", [False, True])
def test_a_qat_model_and_its_inputs_are_left_as_they_were(fails):
    def annotator(nodes):
        annotate_sharing(nodes["cat"], QAT_INT8)

    def batches():
        yield (x,)
        if fails:
            yield (x, x)

    net = Net(lambda m, x: torch.cat([m.norm(x), x.mul_(64)]), norm=nn.BatchNorm2d(4)).train()
    prepared, x = prepare_qat_pt2e(export(net, image()), ByFunction(annotator)), image()
    before = copy.deepcopy(prepared.state_dict())
    if fails:
        with pytest.raises(TypeError):
            explain(prepared, inputs=batches())
    else:
        assert 5 < explain(prepared, inputs=batches()).losses[0].bits < 7
    torch.testing.assert_close(prepared.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(x, image())


def test_no_activation_is_kept():
    seen = []

    def spy(tensor):
        seen.append(weakref.ref(tensor))
        return tensor

    b = Builder()
    model = b.finish(annotate_sharing(b.call(spy, b.call(aten.neg.default, b.input()))))
    report = explain(our_prepare(model, {}, False), inputs=[(RAMP,)])
    gc.collect()
    assert len(report.losses) == 2
    assert {ref() for ref in seen} == {None}


@pytest.mark.parametrize("readers", [1, 5])
def test_the_cut_is_next_to_the_wide_tensor(readers):
    inputs = [(RAMP * 64, RAMP)]
    report = explain(two_heads(readers=readers), inputs=inputs)
    suggestion = report.suggest_isolation()
    assert suggestion == ["cat"]
    assert (suggestion[0].gain, suggestion[0].frees) == (6, ("y",))
    assert report.suggest_isolation(threshold=7) == []
    after = explain(two_heads(readers=readers, isolate=suggestion), inputs=inputs)
    assert after.why(("y", "cat"), ("y", "neg_default")) == []
    assert after.suggest_isolation() == []
    assert "Only explicit links are to blame" in str(after.suggest_isolation())


def test_two_wide_neighbours_need_two_cuts():
    b = Builder()
    x, y = b.input("x"), annotate(b.input("y"), output=INT8)
    cats = [annotate_sharing(b.call(aten.cat.default, [x, y], name=name)) for name in "pq"]
    report = explain(our_prepare(b.finish(*cats), {}, False), inputs=[(RAMP * 64, RAMP)])
    assert report.suggest_isolation() == ["p", "q"]


def test_a_healthy_model_needs_no_cut():
    suggestion = explain(two_heads(), inputs=[(RAMP * 2, RAMP)]).suggest_isolation()
    assert suggestion == []
    assert "Nothing to isolate" in str(suggestion)
    with pytest.raises(ValueError, match="inputs=batches"):
        explain(two_heads()).suggest_isolation()


def test_observers_in_a_loop_body_are_left_as_they_were():
    def step(m, x):
        return scan(lambda carry, row: (carry + row, carry * row), torch.zeros(4), x)

    quantizer = ByFunction(lambda nodes: "mul" in nodes and annotate_sharing(nodes["mul"]))
    if not prepares_bodies_of("scan"):
        pytest.skip("this torchao does not prepare scan bodies")
    prepared = prepare_pt2e(export(Net(step), RAMP, strict=True), quantizer)
    before = copy.deepcopy(prepared.state_dict())
    report = explain(prepared, inputs=[(RAMP,)])
    assert [finding.kind for finding in report.findings] == ["loop-body"]
    assert before
    torch.testing.assert_close(prepared.state_dict(), before, atol=0, rtol=0)


AFFINE = AffineQuantizedMinMaxObserver.with_args(
    target_dtype=torch.int16, mapping_type=MappingType.SYMMETRIC, granularity=PerTensor()
)
FLOAT8 = built_by(MinMaxObserver, dtype=torch.float8_e4m3fn, quant_min=-448, quant_max=448)


@pytest.mark.parametrize(
    ("spec", "ratio", "bits"),
    [
        (built_by(AFFINE, dtype=torch.int16, quant_min=None, quant_max=None), 2**20, 16),
        (FLOAT8, 2**10, 0),
        (FLOAT8, 2**16, 16 - math.log2(448 * 64)),
        (FLOAT8, 2**30, 4),
    ],
)
def test_affine_and_float8_grids(spec, ratio, bits):
    report = explain(two_heads(spec), inputs=[(RAMP * ratio, RAMP)])
    assert report.losses[0].bits == pytest.approx(bits)
    assert report.groups[0].dtype == str(spec.dtype).removeprefix("torch.")
    model = prepare_pt2e(export(Net(lambda m, x: -x), RAMP), every_op(spec))
    sqnr = explain(model, inputs=[RAMP]).sqnr
    model(RAMP)
    assert sqnr == pytest.approx(snr(-RAMP, convert_pt2e(model)(RAMP)), abs=0.01)


@pytest.mark.parametrize("with_inputs", [False, True])
def test_a_mask_of_the_least_float_is_a_finding(with_inputs):
    b = Builder()
    model = our_prepare(
        b.finish(annotate(b.call(aten.neg.default, b.input()), output=INT8)), {}, False
    )
    mask = RAMP.masked_fill(RAMP > 0, torch.finfo().min)
    if not with_inputs:
        model(mask)
    report = explain(model, inputs=[mask] if with_inputs else None)
    assert [finding.kind for finding in report.findings] == ["mask-range"]


def test_many_cuts_are_found_in_one_round():
    report = explain(
        our_prepare(two_scales(300), {}, False), inputs=[(RAMP * 64, RAMP)], noise=False
    )
    suggestion = report.suggest_isolation()
    assert len(suggestion) == 300
    assert {cut.gain for cut in suggestion} == {6}
    assert suggestion[0].frees == ("neg_default",)
    assert "not checked" in suggestion.note
