"""`calibrate` on masked attention, with the shipped quantizers."""

import math

import pytest
import torch
from torch import nn

from harness.backends.lowering import as_pte
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import snr
from harness.models.attention import WAYS, Attention
from harness.models.small import Net
from torchao_pt2e_fix import calibrate, convert_pt2e, explain, prepare_pt2e

NAMES = ["xnnpack", "ethos-u", "qualcomm-8a8w"]
VALUES = [-math.inf, torch.finfo(torch.float32).min, -1e9, -1e4, -255.0]
CASES = [("added input", value) for value in VALUES]
CASES += [(way, value) for way in WAYS for value in (-math.inf, -1e4) if way != "added input"]
CASES.remove(("product", -math.inf))  # That is NaN in float too.

pytestmark = pytest.mark.usefixtures("without_gradients")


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
    assert result.isfinite().all()
    assert snr(net(*batch)[:, 1:], result[:, 1:]) > 25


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
    assert report.sqnr > 25
    assert "mask-range" not in [x.kind for x in report.findings]
    assert "non-finite" not in [x.kind for x in report.findings]


@pytest.mark.parametrize("name", NAMES)
def test_with_inputs_the_finding_follows_calibrates_rule(name):
    model = prepared(net := Attention("added input", -1e4), name)
    model(*net.batch(0))
    (finding,) = [
        x for x in explain(model, inputs=[net.batch(1)]).findings if x.kind == "mask-range"
    ]
    assert finding.message.startswith("A mask has set")


def by_hand(scores):
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(-1, keepdim=True)


SOFTMAXES = {
    "special": lambda scores: torch.special.softmax(scores, -1),
    "log": lambda scores: scores.log_softmax(-1).exp(),
    "special log": lambda scores: torch.special.log_softmax(scores, -1).exp(),
    "logsumexp": lambda scores: (scores - scores.logsumexp(-1, keepdim=True)).exp(),
    "by hand": by_hand,
}
SPELLINGS = {
    **{name: lambda m, x, mask, f=f: f(m.fc(x) @ x.mT + mask) for name, f in SOFTMAXES.items()},
    "baddbmm": lambda m, x, mask: torch.baddbmm(mask, m.fc(x), x.mT, alpha=0.5).softmax(-1),
    "log of a mask": lambda m, x, mask: (m.fc(x) + ((mask == 0).float() + 1e-45).log()).softmax(-1),
    "padding as floats": lambda m, x, mask: m.attend(x, x, x, key_padding_mask=mask[:, 0])[0],
    "padding as bools": lambda m, x, mask: m.attend(x, x, x, key_padding_mask=mask[:, 0] < 0)[0],
}


def padded(seed):
    mask = torch.zeros(2, 8, 8)
    mask[0, :, 5 + seed % 3 :] = mask[1, :, 7:] = -1e4
    return torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(seed)), mask


def calibrated_on_padding(step, name, masks=True):
    torch.manual_seed(0)
    attend = nn.MultiheadAttention(8, 2, batch_first=True)
    net, backend = Net(step, fc=nn.Linear(8, 8), attend=attend).eval(), BACKENDS[name]
    model = prepare_pt2e(backend.export(net, padded(0)), backend.quantizer())
    return net, calibrate(model, map(padded, range(4)), masks=masks)


@pytest.mark.parametrize("step", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("name", ["ethos-u", "qualcomm-8a8w"])
def test_other_ways_to_write_a_softmax_and_to_add_a_mask(name, step):
    net, model = calibrated_on_padding(step, name)
    findings = explain(model, inputs=[padded(1)], noise=False).findings
    assert "mask-range" not in [finding.kind for finding in findings]
    assert snr(net(*padded(1)), convert_pt2e(model)(*padded(1))) > 20


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, mask: (m.fc(x) + mask).log_softmax(-1).sum(-1),
        lambda m, x, mask: torch.baddbmm(x, m.fc(x) + mask, x.mT * 1e-4).softmax(-1),
    ],
    ids=["summed log-probabilities", "a factor of the product"],
)
def test_low_entries_that_matter_are_not_raised(step):
    results = [calibrated_on_padding(step, "ethos-u", masks)[1] for masks in (True, False)]
    torch.testing.assert_close(*(model.state_dict() for model in results), atol=0, rtol=0)
