"""`tune` with shipped quantizers, down to the .pte."""

import copy
import json

import pytest
import torch

from benchmarks.sentences import REVIEWS
from examples.tune import to_pte
from harness.backends.lowering import as_pte, is_old_executorch, outside_xnnpack
from harness.backends.quantizers import BACKENDS
from harness.judges.against_a_loop import architecture
from harness.judges.sides import OURS, snr, warning_kinds
from harness.models.digits import digits, trained_cnn
from harness.models.encoders import cosine_to, sentence_encoder
from harness.models.random_convnets import images, random_convnet
from harness.models.small import detector_head, features, image
from harness.processes import ROOT
from torchao_pt2e_fix import MixedQuantizer, Options, calibrate, prepare_pt2e, tune
from torchao_pt2e_fix.sharing.patterns import OpIndex

XNNPACK = BACKENDS["xnnpack"]
NEEDS_MASKS = pytest.mark.skipif(is_old_executorch(), reason="its quantizer fails on a 2-D mask")

pytestmark = pytest.mark.usefixtures("without_gradients")


def test_digits_with_3_bit_weights_and_8_where_needed():
    training, tuning, _ = digits()
    exported = XNNPACK.export(trained_cnn(training), (tuning.batches[0],))
    narrow, wide = XNNPACK.quantizer(weight_qmin=-3, weight_qmax=3), XNNPACK.quantizer()
    tuned = tune(
        exported, narrow, training.batches[:4], score=tuning.accuracy, max_drop=0.02, wide=wide
    )
    assert tuned.trials[0].score < tuned.float_score - 0.02
    assert tuned.reached
    weights = [x for x in tuned.model.state_dict().values() if x.dtype == torch.int8]
    assert 0 < sum(x.abs().max() <= 3 for x in weights) == tuned.cost.narrow_layers < 5
    program = as_pte(tuned.model, (tuning.batches[0],))
    assert tuning.accuracy(lambda x: program(x)[0]) == pytest.approx(tuned.score, abs=0.011)


@pytest.mark.parametrize("name", ["xnnpack", "ethos-u", "qualcomm-8a8w"])
def test_a_detectors_scores(name):
    net, batches, backend = detector_head(), [features(seed) for seed in range(4)], BACKENDS[name]

    def score(model):
        return -float(torch.cat([(model(x) - net(x))[:, 4:] for x in batches]).abs().mean())

    exported = backend.export(net, (batches[0],))
    tuned = tune(exported, backend.quantizer(), batches, score=score, max_drop=0.01)
    assert tuned.trials[0].score < -0.3
    assert score(tuned.model) > -0.01
    assert len(tuned.recipe) <= 4


def test_dynamic_as_the_cure_for_static():
    net, seen = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))), image(size=4)
    net[0].weight.mul_(0).add_(torch.eye(4))
    x = seen.clone()
    x[..., 0] *= 1.5

    def score(model):
        return -float((model(x) - net(x)).norm() / net(x).norm())

    exported, wide = XNNPACK.export(net, (x,)), XNNPACK.quantizer(is_dynamic=True)
    tuned = tune(exported, XNNPACK.quantizer(), [seen], score=score, max_drop=0, wide=wide)
    assert "choose_qparams" in tuned.model.code
    assert tuned.score > tuned.trials[0].score


@NEEDS_MASKS
def test_a_pretrained_sentence_encoder():
    net, batches = sentence_encoder(REVIEWS)
    exported, score = XNNPACK.export(net, batches[0]), cosine_to(net, batches[4:8])
    tuned = tune(
        exported,
        XNNPACK.quantizer(is_per_channel=True),
        batches[:4],
        score=score,
        max_drop=0.01,
        max_trials=8,
    )
    assert tuned.trials[0].score < 0.9
    assert tuned.reached
    assert tuned.cost.narrow_share > 0.5
    assert cosine_to(net, batches[8:])(tuned.model) > 0.985


@NEEDS_MASKS
@pytest.mark.parametrize("name", ["xnnpack", "ethos-u", "qualcomm-8a8w"])
def test_an_address_from_the_prepared_graph_names_the_same_op_before_it(name):
    _, net, batch = architecture("llama")
    backend, before = BACKENDS[name], {}
    quantizer = backend.quantizer()
    annotate = quantizer.annotate

    def noting(model):
        names = OpIndex(model)
        before.update({node.name: names.portable(node.name) for node in model.graph.nodes})
        return annotate(model)

    quantizer.annotate = noting
    after = OpIndex(OURS.prepare(backend.export(net, batch(0)), quantizer))
    assert {name: after.portable(name) for name in before} == before
    assert len(set(before.values())) == len(before)
    assert sum(":" in x for x in before.values()) > 100


@pytest.mark.parametrize(
    ("name", "wide"),
    [
        ("xnnpack", None),
        ("ethos-u", "ethos-u-16a8w"),
        ("qualcomm-8a8w", None),
        ("composable", None),
    ],
)
def test_a_replayed_trial_is_the_model_that_its_recipe_gives_by_hand(name, wide):
    net, batches, backend = detector_head(), [features(seed) for seed in range(2)], BACKENDS[name]
    exported, quantizer = backend.export(net, (batches[0],)), backend.quantizer()
    before = [copy.deepcopy(node.meta.get("custom")) for node in exported.graph.nodes]
    tuned = tune(
        exported,
        quantizer,
        batches,
        score=lambda model: -float((model(batches[0]) - net(batches[0])).norm()),
        max_drop=0,
        wide=wide and BACKENDS[wide].quantizer(),
        max_trials=3,
        widen_io=True,  # The output's own rounding is most of the error.
    )
    assert tuned.recipe
    assert [node.meta.get("custom") for node in exported.graph.nodes] == before
    assert not getattr(quantizer, "_graph_annotations", None)
    if wide:
        quantizer = MixedQuantizer(quantizer, BACKENDS[wide].quantizer(), widen=tuned.recipe)
    options = Options(keep_float=() if wide else tuned.recipe)
    by_hand = OURS.convert(calibrate(prepare_pt2e(exported, quantizer, options=options), batches))
    assert torch.equal(by_hand(batches[1]), tuned.model(batches[1]))
    assert by_hand.state_dict().keys() == tuned.model.state_dict().keys()


def test_a_convnet_is_judged_in_its_pte():
    net, (x, *others) = random_convnet(0), images()

    def score(model):
        return -float((model(x) - net(x)).norm() / net(x).norm())

    def tuned(max_drop):
        exported, lower = XNNPACK.export(net, (x,)), lambda model: to_pte(model, (x,))
        settings = {"lower": lower, "cost": lambda pte: len(pte.buffer), "max_drop": max_drop}
        return tune(exported, XNNPACK.quantizer(), [x, *others], score=score, **settings)

    limit = -0.7 * tuned(1).score
    result = tuned(limit)
    assert result.reached
    assert score(result.lowered) == result.score >= -limit
    assert result.measured_cost == len(result.lowered.buffer)
    assert "convolution" not in outside_xnnpack(result.model, (x,))


def test_a_model_in_bfloat16_is_not_reached_in_silence():
    net, x = torch.nn.Linear(4, 4).bfloat16(), image().bfloat16()
    with pytest.raises(ValueError, match=r"quantizes no weight.*bfloat16.*model\.float\(\)"):
        tune(XNNPACK.export(net, (x,)), XNNPACK.quantizer(), [x], score=lambda _: 1, max_drop=0)


@pytest.mark.parametrize("option", ["keep_float", "widen"])
def test_a_recipe_that_a_release_made_still_loads(option):
    recipe = json.loads((ROOT / "test/compatibility/saved/recipe_a3f8aa6.json").read_text())
    net, batches = detector_head(), [features(seed) for seed in range(4)]
    quantizer, options = XNNPACK.quantizer(), Options(keep_float=recipe * (option == "keep_float"))
    if option == "widen":
        quantizer = MixedQuantizer(quantizer, XNNPACK.quantizer(is_dynamic=True), widen=recipe)
    with warning_kinds() as kinds:
        model = prepare_pt2e(XNNPACK.export(net, (batches[0],)), quantizer, options=options)
    assert "pattern-unused" not in kinds
    x = features(9)
    assert snr(net(x)[:, 4:], OURS.convert(calibrate(model, batches))(x)[:, 4:]) > 20
