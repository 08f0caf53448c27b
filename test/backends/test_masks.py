"""`calibrate` on masked attention, with the shipped quantizers."""

import math

import pytest
import torch

from harness.attention import WAYS, Attention
from harness.lowering import as_pte
from harness.quantizers import BACKENDS
from harness.sides import snr
from torchao_pt2e_fix import calibrate, convert_pt2e, explain, prepare_pt2e

NAMES = ["xnnpack", "ethos-u", "qualcomm-8a8w"]
VALUES = [-math.inf, torch.finfo(torch.float32).min, -1e9, -1e4, -255.0]
CASES = [("added input", value) for value in VALUES]
CASES += [(way, value) for way in WAYS for value in (-math.inf, -1e4) if way != "added input"]
CASES.remove(("product", -math.inf))  # That is NaN in float too.


@pytest.fixture(autouse=True)
def without_gradients(cached_patterns):
    with torch.no_grad():
        yield


def prepared(net, name):
    return prepare_pt2e(BACKENDS[name].export(net, net.batch(0)), BACKENDS[name].quantizer())


@pytest.mark.parametrize(("way", "value"), CASES)
@pytest.mark.parametrize("name", NAMES)
def test_a_mask_sets_no_range(name, way, value):
    net = Attention(way, value)
    converted = convert_pt2e(calibrate(prepared(net, name), map(net.batch, range(4))))
    assert snr(net(*net.batch(9)), converted(*net.batch(9))) > 25


@pytest.mark.parametrize("name", NAMES)
def test_a_plain_loop_does_let_it(name):
    model = prepared(net := Attention("added input", -1e4), name)
    model(*net.batch(0))
    (finding,) = [x for x in explain(model).findings if x.kind == "mask-range"]
    assert "torchao_pt2e_fix.calibrate" in finding.message
    assert snr(net(*net.batch(9)), convert_pt2e(model)(*net.batch(9))) < 15


@pytest.mark.parametrize("value", [-math.inf, -1e4])
@pytest.mark.parametrize("name", NAMES)
def test_a_row_that_is_all_masked(name, value):
    net = Attention("added input", value)
    model = calibrate(prepared(net, name), [net.batch(seed, empty_row=True) for seed in range(4)])
    batch = net.batch(9, empty_row=True)
    result = convert_pt2e(model)(*batch)
    assert result.isfinite().all() and snr(net(*batch)[:, 1:], result[:, 1:]) > 25


@pytest.mark.parametrize("way", ["added constant", "added input"])
def test_in_the_pte(way):
    net = Attention(way, -math.inf)
    converted = convert_pt2e(calibrate(prepared(net, "xnnpack"), map(net.batch, range(4))))
    assert snr(net(*net.batch(9)), as_pte(converted, net.batch(0))(*net.batch(9))[0]) > 25


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("name", ["xnnpack", "ethos-u"])
def test_explain_sees_the_model_as_calibrate_leaves_it(name, is_calibrated):
    net = Attention("added input", -math.inf)
    model, batches = prepared(net, name), list(map(net.batch, range(2)))
    report = explain(calibrate(model, batches) if is_calibrated else model, inputs=batches)
    assert report.sqnr > 25 and "mask-range" not in [x.kind for x in report.findings]
    assert "non-finite" not in [x.kind for x in report.findings]


@pytest.mark.parametrize("name", NAMES)
def test_with_inputs_the_finding_follows_calibrates_rule(name):
    model = prepared(net := Attention("added input", -1e4), name)
    model(*net.batch(0))
    (finding,) = [
        x for x in explain(model, inputs=[net.batch(1)]).findings if x.kind == "mask-range"
    ]
    assert finding.message.startswith("A mask has set")
