"""Following `suggest_isolation` with shipped quantizers, down to the ExecuTorch runtime."""

import pytest
import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from harness.backends.lowering import as_pte
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import snr
from harness.models.small import conv_net, image
from torchao_pt2e_fix import Options, explain, prepare_pt2e


def narrow_result(m, x, y):
    h = m.pre(y)
    return torch.cat([x, h], 1), m.conv(h)


def narrow_input(m, x, y):
    return torch.cat([x, y], 1), m.conv(y)


@pytest.mark.parametrize("name", ["xnnpack", "ethos-u"])
@pytest.mark.parametrize("step", [narrow_result, narrow_input])
def test_the_suggestion_wins_the_precision_back(step, name):
    net, backend = conv_net(step, "pre", "conv"), BACKENDS[name]
    inputs, isolate, worst = (image(0, 8) * 100, image(1, 8)), [], []
    for _ in range(2):
        options = Options(isolate=isolate)
        prepared = prepare_pt2e(backend.export(net, inputs), backend.quantizer(), options=options)
        isolate = explain(prepared, inputs=[inputs]).suggest_isolation()
        prepared(*inputs)
        converted = convert_pt2e(prepared)
        worst.append(min(map(snr, net(*inputs), converted(*inputs))))
    assert worst[0] < 10
    assert worst[1] > 35
    if name == "xnnpack":
        assert min(map(snr, net(*inputs), as_pte(converted, inputs)(*inputs))) > 35


def test_samsung_joins_fixed_and_min_max_observers():
    net = conv_net(lambda m, x, y: torch.cat([x.sigmoid(), m.conv(y)], 1))
    backend, inputs = BACKENDS["samsung"], (image(), image(1))
    report = explain(
        prepare_pt2e(backend.export(net, inputs), backend.quantizer()), inputs=[inputs]
    )
    assert "unlike-observers" in [finding.kind for finding in report.findings]
    assert [loss.tensor for loss in report.losses if loss.clipped] == ["conv2d", "cat"]
