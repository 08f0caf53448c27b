"""`calibrate` is never worse than stock with a plain loop. `benchmarks.never_worse` has more."""

import pytest
import torch
from torch import nn

from harness.backends.lowering import is_old_executorch
from harness.backends.quantizers import BACKENDS
from harness.judges.against_a_loop import (
    QUANTIZERS,
    Outcome,
    Subject,
    architecture,
    compare,
    random_softmax,
)
from harness.judges.sides import OURS
from harness.models.small import Net, conv_net, image
from torchao_pt2e_fix import MixedQuantizer, calibrate, explain


def subject(name, step, data, size=16, **parts):
    def batch(seed):
        torch.manual_seed(seed)
        return torch.randn(2, size, size), data((2, size, size))

    torch.manual_seed(0)
    net = Net(lambda m, x, d: step(m, x, d).softmax(-1), fc=nn.Linear(size, size), **parts)
    return Subject(name, net, batch)


def causal(size, depth):
    return torch.full((size, size), depth).triu(1)


def around(offset):
    return lambda shape: torch.randn(shape) * 2 + offset


LOOK_LIKE_MASKS = [
    subject("log-likelihoods", lambda m, x, d: m.fc(x) + d, around(-150)),
    subject("distances", lambda m, x, d: d * -100.0, lambda shape: torch.rand(shape) * 0.05 + 0.5),
    subject("low scores", lambda m, x, d: d + m.mask, around(-60), mask=causal(16, -100.0)),
    subject(
        "ALiBi",
        lambda m, x, d: d + m.bias + m.mask,
        around(0),
        size=256,
        bias=torch.arange(-255, 1) * 0.7,
        mask=causal(256, -200.0),
    ),
]


def check(subject, backend):
    outcome = compare(subject, backend)
    assert outcome.loop > 0, outcome
    assert not outcome.fault, outcome


@pytest.mark.parametrize("backend", QUANTIZERS)
@pytest.mark.parametrize("case", LOOK_LIKE_MASKS, ids=lambda case: case.name)
def test_values_that_look_like_masks(case, backend):
    check(case, backend)


@pytest.mark.parametrize("seed", [*range(6), 17, 41])  # The last two have offsets of thousands.
def test_random_softmaxes(seed):
    outcome = compare(random_softmax(seed), QUANTIZERS[seed % 3])
    assert outcome.ours is not None, outcome
    assert not outcome.fault, outcome


@pytest.mark.skipif(is_old_executorch(), reason="its XNNPACK quantizer rounds indices")
@pytest.mark.parametrize("name", ["t5", "mpnet", "bloom", "whisper", "swin"])
def test_tiny_transformers(name):
    check(architecture(name), "xnnpack")


@pytest.mark.parametrize(
    ("loop", "ours", "is_fault"),
    [(20, 19.1, False), (20, 18.9, True), (20, None, True), (None, None, False), (-1, -9, False)],
)
def test_what_counts_as_a_fault(loop, ours, is_fault):
    assert bool(Outcome(loop, ours).fault) == is_fault


# Core ML's quantizer takes minutes to annotate. `benchmarks.robustness` runs it.
@pytest.mark.parametrize(
    "name", [x for x in BACKENDS if x != "coreml" and BACKENDS[x].is_available]
)
def test_each_shipped_observer_ends_up_as_after_a_loop(name):
    def step(m, x, y):
        return m.c(torch.cat([m.a(x), m.b(y), m.token], 2))

    backend, net = BACKENDS[name], conv_net(step, *"abc")
    net.register_buffer("token", image(9))
    batches = [(image(seed), image(seed + 4) * 10) for seed in range(3)]

    def prepared():
        return OURS.prepare(backend.export(net, batches[0]), backend.quantizer(), backend.is_qat)

    looped, ours = prepared(), prepared()
    with torch.no_grad():
        for batch in batches:
            looped(*batch)
    calibrate(ours, batches)
    torch.testing.assert_close(ours.state_dict(), looped.state_dict(), atol=0, rtol=0)


def test_xnnpacks_scalars_are_no_second_device():
    net = Net(lambda m, x: m.fc(x) * 0.5, fc=nn.Linear(4, 4)).to("meta")
    exported = BACKENDS["xnnpack"].export(net, (torch.ones(2, 4, device="meta"),))
    model = OURS.prepare(exported, BACKENDS["xnnpack"].quantizer())
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"meta"}


def test_mixing_for_qat_with_a_layer_whose_result_is_unused():
    net, xnnpack = (
        conv_net(lambda m, x: (m.unused(x), m.b(m.a(x)))[1], "a", "b", "unused"),
        BACKENDS["xnnpack"],
    )
    narrow, wide = (xnnpack.quantizer(is_qat=True, is_per_channel=x) for x in (False, True))
    model = OURS.prepare_qat(
        xnnpack.export(net, (image(),)), MixedQuantizer(narrow, wide, widen="b")
    )
    per_channel = [x for x in explain(model).groups if "PerChannel" in x.observer_name]
    assert [group.owner.module for group in per_channel] == ["b"]


@pytest.mark.parametrize("with_inputs", [False, True])
def test_low_data_is_no_mask_to_the_report_either(with_inputs):
    case = subject("far below", lambda m, x, d: m.fc(x) + d, around(-1000))
    exported = BACKENDS["xnnpack"].export(case.net, case.batch(0))
    model = OURS.prepare(exported, BACKENDS["xnnpack"].quantizer())
    model(*case.batch(0))
    report = explain(model, inputs=[case.batch(1)] if with_inputs else None)
    assert "mask-range" not in [finding.kind for finding in report.findings]
