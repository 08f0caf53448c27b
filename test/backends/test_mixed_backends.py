"""`MixedQuantizer` and the report with shipped quantizers, down to Vela and the .pte."""

import pytest
import torch
from torch import nn

from harness.backends.lowering import as_pte, is_old_executorch, on_ethos_u
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import FLOWS, OURS, centred_snr, snr
from harness.models.small import Net, image
from torchao_pt2e_fix import MixedQuantizer, calibrate, explain

PAIRS = [("ethos-u", "ethos-u-16a8w"), ("qualcomm-8a8w", "qualcomm-16a8w")]
X = image(size=8)


def with_a_huge_channel():
    def step(m, x):
        h = m.b(m.norm(m.a(x)).relu()) + m.offset
        return m.c((h - m.offset).permute(0, 1, 3, 2))

    torch.manual_seed(0)
    parts = {name: nn.Conv2d(4, 4, 1) for name in "abc"}
    offset = torch.tensor([60.0, 0, 0, 0]).view(4, 1, 1)
    return Net(step, **parts, norm=nn.BatchNorm2d(4), offset=offset).eval()


@pytest.mark.parametrize("flow", FLOWS.values(), ids=FLOWS)
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_the_advice_holds_in_the_converted_model(pair, flow):
    net, (narrow, wide) = with_a_huge_channel(), map(BACKENDS.get, pair)
    int8 = calibrate(OURS.prepare(narrow.export(net, (X,)), narrow.quantizer()), [X])
    report = explain(int8, inputs=[X])
    advice = report.suggest_widening(report.sqnr + 12)
    quantizer = MixedQuantizer(narrow.quantizer(), wide.quantizer(), widen=advice)
    converted = flow.convert(calibrate(flow.prepare(narrow.export(net, (X,)), quantizer), [X]))
    assert advice.reached
    truth = centred_snr(net(X).flatten(), converted(X).flatten())
    assert truth == pytest.approx(advice.sqnr, abs=2)
    if pair[0] == "ethos-u" and flow is OURS:
        delegates, cpu_ops, cycles, _ = on_ethos_u(converted, (X,))
        assert (delegates, cpu_ops) == (1, [])
        assert cycles > 0


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_qat_widens_a_conv_with_the_rest_of_its_pattern(pair):
    if "qualcomm-16a8w" in pair and is_old_executorch():
        pytest.skip("this release has no 16a8w config for QAT")
    net, (narrow, wide) = with_a_huge_channel().train(), map(BACKENDS.get, pair)
    quantizers = (backend.quantizer(is_qat=True) for backend in (narrow, wide))
    quantizer = MixedQuantizer(*quantizers, widen=["norm", "b", "add", "sub"])
    model = OURS.prepare(narrow.export(net, (X,)), quantizer, is_qat=True)
    model(X).sum().backward()
    net(X)
    bits = {s.name: round(g.grid.bits) for g in explain(model).groups for s in g.sites}
    is_fused = pair[0] == "ethos-u"  # Qualcomm's quantizer takes the relu on its own.
    assert (bits["relu"], bits["add"]) == (16 if is_fused else 8, 16)
    assert 8 in bits.values()
    assert snr(net.eval()(X), OURS.convert(OURS.to_eval(model))(X)) > 25


def test_the_report_gives_the_figure_that_xnnpack_ships_for_dynamic_quantization():
    torch.manual_seed(0)
    net, backend = (
        nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)),
        BACKENDS["xnnpack"],
    )
    x = torch.randn(32, 64) * torch.tensor([30.0] + [1] * 31)[:, None]
    quantizer = backend.quantizer(is_dynamic=True, is_per_channel=True)
    model = calibrate(OURS.prepare(backend.export(net, (x,)), quantizer), [x])
    report = explain(model, inputs=[x])
    (finding,) = [x for x in report.findings if x.kind == "dynamic-per-tensor"]
    by_rows = float(finding.message.partition("output has ")[2].split()[0])
    shipped = centred_snr(net(x), as_pte(OURS.convert(model), (x,))(x)[0])
    assert by_rows == pytest.approx(shipped, abs=1)
    assert report.outputs["output"] == pytest.approx(by_rows, abs=0.05)
    assert report.sqnr < shipped - 4
    assert not report.suggest_float(report.sqnr + 3)
