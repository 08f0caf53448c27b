"""A sample of `benchmarks.matrix`, and what only some backends need."""

import pytest
import torch
from torch import nn

from harness.backends.lowering import after_cadence, as_tosa, is_old_executorch, lowered
from harness.backends.quantizers import BACKENDS
from harness.judges.fingerprint import describe
from harness.judges.matrix import Row
from harness.judges.ordinary import attempt_ordinary, ordinary_faults
from harness.judges.sides import OURS, STOCK, export, snr, warning_kinds
from harness.models.small import Net, conv_net, image
from torchao_pt2e_fix import MixedQuantizer, calibrate, explain, install, prepare_pt2e, tune

pytestmark = [
    pytest.mark.usefixtures("without_gradients"),
    pytest.mark.skipif(is_old_executorch(), reason="it lacks some of these backends' passes"),
]


@pytest.mark.parametrize(
    ("name", "model", "calls"),
    [
        ("cortex-m", "convnet", ["calibrate", "keep_float"]),
        ("cortex-m", "state", ["explain", "load"]),
        ("cadence-fused", "convnet", ["calibrate", "isolate", "fit_weights"]),
        ("qualcomm-qat", "convnet", ["mixed"]),
        ("ethos-u", "encoder", ["fit_ranges"]),  # Its layer norm computes one mean twice.
        ("samsung", "encoder", ["calibrate", "explain", "tune"]),
        ("vulkan-4-bits", "encoder", ["keep_float", "mixed", "explain", "fit_weights"]),
        ("openvino-4-bits", "encoder", ["explain", "fit_weights"]),
        ("qualcomm-16a4w-block", "convnet", ["fit_weights"]),
    ],
)
def test_a_sample_of_the_matrix(name, model, calls):
    if not BACKENDS[name].is_available:
        pytest.skip("it is not installed")
    row = Row(name, model)
    assert [row.cell(call).fault for call in calls] == [""] * len(calls)


def test_the_matrix_holds_prepare_to_stocks_scales():
    assert Row("x86-inductor", "encoder").cell("prepare").fault == ""


@pytest.mark.parametrize(
    ("kind", "seed", "name"),
    [
        *(("preprocessing", seed, "ethos-u") for seed in (0, 3, 7)),
        *(("unread writes", seed, "ethos-u") for seed in range(3)),
        ("one layer in float", 4, "vulkan-weights"),
        *(("another export", seed, "xnnpack") for seed in (0, 4, 8, 9)),
        ("another export", 9, "qualcomm-8a8w"),
        *(("recurrence", seed, "qualcomm-16a8w") for seed in range(2)),
        ("banned class", 0, "cortex-m"),
        ("table beside a relu", 0, "ethos-u"),
        ("low hardsigmoid", 0, "cortex-m"),
        *(("constrained weight", seed, "ethos-u") for seed in range(2)),
        ("normalized weight", 0, "ethos-u"),
        *(("constraint among uses", seed, "ethos-u") for seed in range(2)),
        *(("relu written later", 0, name) for name in ("ethos-u", "cortex-m")),
        ("clip with a top", 0, "cortex-m"),
        ("hardsigmoid in float", 0, "cortex-m"),
        ("saturating bias", 0, "cortex-m"),
        ("dead channels", 0, "qualcomm-16a8w"),
        ("one block a channel", 0, "qualcomm-16a4w-block"),
        ("folded bias", 0, "ethos-u"),
        *(("attention after QAT", 0, name) for name in ("ethos-u", "qualcomm-8a8w")),
        ("static cache", 1, "qualcomm-16a8w"),
    ],
)
def test_ordinary_models_are_no_worse_than_with_stock(kind, seed, name):
    stock, ours = (attempt_ordinary(kind, seed, name, flow) for flow in (STOCK, OURS))
    assert not stock.error
    assert ordinary_faults(kind, ours, {"stock": stock}) == []


@pytest.mark.skipif(not BACKENDS["openvino-weights"].is_available, reason="it is not installed")
def test_a_spec_whose_range_openvino_ignores_is_not_doubtful():
    backend, x = BACKENDS["openvino-weights"], torch.randn(2, 8)
    with warning_kinds() as kinds:
        prepare_pt2e(backend.export(nn.Linear(8, 8), (x,)), backend.quantizer())
    assert kinds == []


def test_grey_to_rgb_works_on_cadence_with_install_alone():
    net = Net(lambda m, x: m.conv(torch.cat([x, x, x], 1) / 255), conv=nn.Conv2d(3, 4, 3))
    x, quantizer = torch.rand(1, 1, 8, 8) * 255, BACKENDS["cadence-wakeword"].quantizer
    with pytest.raises(RecursionError):
        STOCK.prepare(export(net, x, strict=True), quantizer())
    install()
    with warning_kinds() as kinds:
        model = calibrate(STOCK.prepare(export(net, x, strict=True), quantizer()), [x])
    assert kinds == ["ring"]
    assert snr(net(x), after_cadence(STOCK.convert(model), (x,), quantizer())(x)) > 30


@pytest.mark.parametrize("name", ["cortex-m", "ethos-u"])
def test_an_export_with_guards_is_prepared_and_keeps_them(name):
    net, quantizer = conv_net(lambda m, x: m.conv(x) + 3), BACKENDS[name].quantizer
    with pytest.raises(Exception, match="call_module is not supported|running the '.*Pass' pass"):
        STOCK.prepare(export(net, image()), quantizer())
    model = OURS.convert(calibrate(OURS.prepare(export(net, image()), quantizer()), [image()]))
    assert snr(net(image()), model(image())) > 30
    with pytest.raises(AssertionError, match="Guard failed"):
        model(image(size=6))


def test_guards_that_stock_copes_with_are_as_with_stock():
    net, quantizer = conv_net(lambda m, x: m.conv(x).relu()), BACKENDS["ethos-u"].quantizer
    theirs, ours = (describe(x.prepare(export(net, image()), quantizer())) for x in (STOCK, OURS))
    assert ours == theirs


def test_a_weight_only_model_is_widened_layer_by_layer_and_weighed_by_its_bits():
    net, x = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3))), torch.randn(8, 64)
    narrow, wide = (BACKENDS[name].quantizer for name in ("vulkan-4-bits", "vulkan-weights"))
    model = prepare_pt2e(export(net, x), MixedQuantizer(narrow(), wide(), widen=["1"]))
    report = explain(calibrate(model, [x]), inputs=[x, -x])
    assert report.weights.by_dtype == {"int4": 4096, "int8": 4096}
    assert "Weights make 100% of the noise" in str(report)
    assert "% 2, weight: fit_weights" in str(report)
    assert "100% of the noise is in the weights" in report.suggest_widening(40).note
    tuned = tune(export(net, x), narrow(), [x], score=lambda model: 0, max_drop=0)
    assert 3 * 2048 < tuned.cost.weight_bytes < 3 * 2048 + 3 * 64 * 12 + 1  # with the scales


def test_a_fitted_pte_has_the_same_size():
    row = Row("xnnpack", "convnet")
    models = [
        OURS.convert(calibrate(row._prepared(), row.seen), fit_weights=x) for x in (None, row.seen)
    ]
    plain, fitted = (lowered(model, row.seen[0]) for model in models)
    assert len(plain) == len(fitted)
    assert plain != fitted


@pytest.mark.parametrize(
    "names", [("ethos-u", "ethos-u-16a8w"), ("qualcomm-8a8w", "qualcomm-16a8w")]
)
def test_tune_keeps_the_types_of_inputs_and_outputs(names):
    net, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(16, 8)
    narrow, wide = (BACKENDS[name].quantizer for name in names)

    def types_at_the_ends(model):
        scaled = [node for node in model.graph.nodes if "per_tensor" in node.name]
        return {
            node.args[5]
            for node in scaled
            if node.args[0].op == "placeholder" or min(node.users).op == "output"
        }

    def tuned(**settings):
        settings |= {"wide": wide(), "max_trials": 2, "cost": lambda model: -snr(net(x), model(x))}
        return tune(export(net, x), narrow(), [x], score=lambda model: 0, max_drop=0, **settings)

    kept, widened = tuned(), tuned(widen_io=True)
    assert (kept.recipe, widened.recipe) == (["*", "!io"], ["*"])
    assert [x.itemsize for x in types_at_the_ends(kept.model)] == [1]
    assert [x.itemsize > 1 for x in types_at_the_ends(widened.model)] == [True]
    if names[0] == "ethos-u":
        assert snr(net(x), as_tosa(kept.model, (x,))(x)) > 35
    again = prepare_pt2e(export(net, x), MixedQuantizer(narrow(), wide(), widen=kept.recipe))
    assert torch.equal(OURS.convert(calibrate(again, [x]))(x), kept.model(x))


def test_tune_takes_a_quantizer_that_has_annotated_a_model_or_says_why_not():
    net, quantizer = conv_net(lambda m, x: m.conv(x).relu()), BACKENDS["ethos-u"].quantizer()
    prepare_pt2e(export(net, image()), quantizer)
    with pytest.raises(TypeError, match="has not annotated a model yet"):
        tune(export(net, image()), quantizer, [image()], score=lambda model: 0, max_drop=0)
