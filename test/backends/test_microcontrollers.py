"""Ordinary models that stock cannot ship to Ethos-U, Cortex-M or Cadence, and their look-alikes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness.backends.lowering import after_cortex_m, as_tosa, is_old_executorch, on_ethos_u
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import OURS, STOCK, snr, warning_kinds
from harness.models.random_norms import with_statistics
from harness.models.small import Net, conv_net, image
from torchao_pt2e_fix import AnnotationWarning, Options, calibrate, explain, prepare_pt2e
from torchao_pt2e_fix.fitting import ranges
from torchao_pt2e_fix.fitting.learned_ranges import find_ranges
from torchao_pt2e_fix.graph.index import GraphIndex

pytestmark = [
    pytest.mark.usefixtures("without_gradients"),
    pytest.mark.skipif(is_old_executorch(), reason="it lacks some of these backends' passes"),
]
X = torch.randn(4, 4, 8, 8, generator=torch.Generator().manual_seed(0))
CORTEX_M = BACKENDS["cortex-m"]


def block(gain=None):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(4, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    net = with_statistics(net).eval()
    if gain:
        net[1].weight.data[:3], net[1].bias.data[:3] = gain, 2
    return net


def trained(net, name, **options):
    exported, quantizer = BACKENDS[name].export(net, (X,)), BACKENDS[name].quantizer(is_qat=True)
    model = OURS.prepare_qat(exported, quantizer, options=Options(**options))
    model(X)
    return model


@pytest.mark.parametrize(("name", "gain"), [("ethos-u", None), ("ethos-u-16a8w", 1e-5)])
def test_the_bias_that_qat_folds_into_a_conv_is_quantized_for_arm(name, gain):
    net = block(gain)
    assert "convolution" in on_ethos_u(OURS.convert(trained(net, name, layout="0.6")), (X,)).cpu_ops
    model = OURS.convert(trained(net, name))
    assert on_ethos_u(model, (X,))[:2] == (1, [])
    assert snr(net(X), as_tosa(model, (X,))(X)) > 33


@pytest.mark.parametrize(("name", "patterns"), [("xnnpack", []), ("ethos-u", ["0"])])
def test_a_folded_bias_stays_in_float_for_xnnpack_and_for_a_conv_in_float(name, patterns):
    model = OURS.convert(trained(block(), name, keep_float=patterns))
    assert torch.int32 not in {x.dtype for k, x in model.state_dict().items() if "frozen" in k}


def test_a_streaming_buffer_lowers_for_cortex_m():
    def step(m, x):
        window = torch.cat([m.window[:, 4:], x], 1)
        m.window.copy_(window)
        return m.fc(window)

    torch.manual_seed(0)
    net, frames = Net(step, fc=nn.Linear(16, 8), window=torch.zeros(1, 16)), torch.randn(32, 1, 4)
    prepared = prepare_pt2e(CORTEX_M.export(net, (frames[0],)), CORTEX_M.quantizer())
    lowered = after_cortex_m(OURS.convert(calibrate(prepared, list(frames))), (frames[0],))
    assert snr(*(torch.cat([model(x) for x in frames]) for model in (net, lowered))) > 33


@pytest.mark.parametrize("name", ["cadence", "xnnpack"])
def test_a_fused_norm_that_cannot_be_folded_ends_in_eval_mode(name):
    prepared, expected = trained(block().train(), name), ["norm-left"] * (name == "cadence")
    assert [x.kind for x in explain(prepared).findings if x.kind == "norm-left"] == expected
    with warning_kinds() as kinds:
        model = OURS.convert(prepared)
    assert kinds == expected
    before = copy.deepcopy(model.state_dict())
    assert torch.equal(model(X * 3), OURS.to_eval(copy.deepcopy(model))(X * 3))
    torch.testing.assert_close(dict(model.state_dict()), dict(before), atol=0, rtol=0)


def test_a_pool_behind_an_op_that_cortex_m_does_not_know():
    def step(m, x):
        return m.last(functional.max_pool2d(m.norm(m.conv(x)), 2, 2).relu())

    torch.manual_seed(0)
    net = Net(step, conv=nn.Conv2d(4, 4, 3), norm=nn.GroupNorm(2, 4), last=nn.Conv2d(4, 4, 1))
    (x,) = CORTEX_M.laid_out((X,))
    with pytest.raises(KeyError):
        STOCK.prepare(CORTEX_M.export(net, (x,)), CORTEX_M.quantizer())
    with pytest.warns(AnnotationWarning, match="(?s)unannotated-reference.*group_norm.*relu"):
        prepared = prepare_pt2e(CORTEX_M.export(net, (x,)), CORTEX_M.quantizer())
    report = explain(calibrate(prepared, [x]))
    assert "unannotated-reference" in [finding.kind for finding in report.findings]
    assert report.why("relu", ("group_norm", "max_pool2d"))
    assert snr(net(x), after_cortex_m(OURS.convert(prepared), (x,))(x)) > 28


@pytest.mark.parametrize(
    ("name", "words"), [("cadence", "strict=True"), ("cortex-m", "channels_last")]
)
def test_prepare_says_why_no_layer_is_annotated(name, words):
    net, backend = conv_net(lambda m, x: m.conv(x)), BACKENDS[name]
    with pytest.warns(AnnotationWarning, match=f"nothing-annotated.*{words}"):
        prepared = prepare_pt2e(torch.export.export(net, (image(),)).module(), backend.quantizer())
    assert words in explain(prepared).findings[0].message
    with warning_kinds() as kinds:
        prepare_pt2e(backend.export(net, backend.laid_out((image(),))), backend.quantizer())
        prepare_pt2e(torch.export.export(nn.Tanh(), (image(),)).module(), backend.quantizer())
    assert kinds == []


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_cortex_m_warns_if_it_leaves_every_conv_in_float_beside_a_linear(is_channels_last):
    net = nn.Sequential(nn.Conv2d(4, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    inputs = CORTEX_M.laid_out((X,)) if is_channels_last else (X,)
    with warning_kinds() as kinds:
        prepare_pt2e(CORTEX_M.export(net, inputs), CORTEX_M.quantizer())
    assert ("nothing-annotated" in kinds) != is_channels_last


def test_cortex_m_is_not_told_of_a_qat_config_that_it_lacks():
    exported = CORTEX_M.export(block(), CORTEX_M.laid_out((X,)))
    with pytest.warns(AnnotationWarning, match="no-rounding.*no config for QAT"):
        OURS.prepare_qat(exported, CORTEX_M.quantizer())


def test_a_banned_class_stays_banned_once_lowered_and_a_large_bias_that_fits_is_kept():
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(16, 8), nn.ReLU()), torch.randn(64, 16)
    net[0].bias.data[:2] = torch.tensor([-1e9, -50])
    prepared = calibrate(prepare_pt2e(CORTEX_M.export(net, (x,)), CORTEX_M.quantizer()), [x])
    theirs, ours = (flow.convert(copy.deepcopy(prepared)) for flow in (STOCK, OURS))
    assert torch.equal(ours._frozen_param0, theirs._frozen_param0)
    assert torch.equal(ours._frozen_param1[1:], theirs._frozen_param1[1:])
    assert snr(net(x), after_cortex_m(theirs, (x,))(x)) < 10  # Its sum wraps around.
    assert snr(net(x), after_cortex_m(ours, (x,))(x)) > 33


def test_a_fitted_range_stays_within_the_clip_that_cortex_m_deletes():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 16), nn.Hardtanh(-0.1, 0.2), nn.Linear(16, 16))
    batches = list(torch.randn(8, 8, 16))
    prepared = prepare_pt2e(CORTEX_M.export(net, (batches[0],)), CORTEX_M.quantizer())
    ranges = find_ranges(index := GraphIndex(calibrate(prepared, batches)))
    learned = next(
        ranges[x] for call, x in index.observer_at.items() if "hardtanh" in str(call.args)
    )
    learned.log_factors.fill_(1)
    learned.constrain()
    assert learned.final() == pytest.approx((-0.1, 0.2), abs=0.002)


def test_a_fitted_hardswish_keeps_its_lower_bound_on_the_lowest_integer():
    torch.manual_seed(0)
    net = conv_net(lambda m, x: functional.hardswish(m.conv(x * 4)))
    batches = [CORTEX_M.laid_out((image(seed),)) for seed in range(4)]
    prepared = prepare_pt2e(CORTEX_M.export(net, batches[0]), CORTEX_M.quantizer())
    index = GraphIndex(calibrate(prepared, batches))
    observer = next(x for call, x in index.observer_at.items() if "clamp" in str(call.args))
    key = next(key for key, x in ranges._keys(index) if x is observer)
    for low in (-3.2, -3.0):  # The first is refused, and leaves the observer as it was.
        ranges.apply_ranges(prepared, {key: (low, 2.0)})
        assert (observer.max_val == 2) == (low == -3)
        lowered = after_cortex_m(OURS.convert(copy.deepcopy(prepared)), batches[0])
        assert snr(net(*batches[0]), lowered(*batches[0])) > 3


@pytest.mark.parametrize("name", ["ethos-u", "qualcomm-8a8w", "ethos-u-16a8w", "cortex-m"])
def test_the_next_steps_name_16_bits_where_the_backend_has_them(name):
    net, x, backend = nn.Sequential(nn.Linear(8, 8)), torch.randn(64, 8), BACKENDS[name]
    prepared = calibrate(prepare_pt2e(backend.export(net, (x,)), backend.quantizer()), [x])
    assert ("16-bit" in explain(prepared, inputs=[x]).advice) == (
        "8a8w" in name or name == "ethos-u"
    )


def test_qualcomms_observer_for_cat_is_no_unlike_observer():
    net = conv_net(lambda m, x: m.b(torch.cat([m.a(x), x], 2)), "a", "b")
    backend = BACKENDS["qualcomm-8a8w"]
    report = explain(prepare_pt2e(backend.export(net, (image(),)), backend.quantizer()))
    assert "ConcatObserver" in [group.observer_name for group in report.groups]
    assert "unlike-observers" not in [finding.kind for finding in report.findings]
