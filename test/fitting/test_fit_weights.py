"""`convert_pt2e(fit_weights=...)` changes only the integers, and for the better on unseen data."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import PerChannelMinMaxObserver

from harness.judges.sides import export, snr
from harness.models.graphs import INT8, INT16, ByFunction, annotate, built_by, derived
from harness.models.small import Net
from torchao_pt2e_fix import calibrate, convert_pt2e, prepare_pt2e, prepare_qat_pt2e, tune
from torchao_pt2e_fix.converting.folded_biases import _product_of_scales
from torchao_pt2e_fix.fitting import moments
from torchao_pt2e_fix.graph.ops import name_of, weights_of

pytestmark = pytest.mark.usefixtures("without_gradients")

BY_TENSOR = built_by(INT8.observer_or_fake_quant_ctr, quant_min=-8, quant_max=7)
BY_CHANNEL = built_by(
    PerChannelMinMaxObserver, BY_TENSOR, qscheme=torch.per_channel_symmetric, ch_axis=0
)
WITH_ZERO_POINTS = built_by(PerChannelMinMaxObserver, BY_CHANNEL, qscheme=torch.per_channel_affine)


def weights_only(spec=BY_CHANNEL, embeddings=False):
    def annotator(nodes):
        for node in nodes.values():
            if weights_of(node) and (embeddings or name_of(node) != "embedding"):
                annotate(node, dict.fromkeys(weights_of(node), spec))

    return ByFunction(annotator)


def correlated(shape, count=12):
    """Batches whose entries follow a few hidden causes, as real ones do."""
    mixing = torch.randn(6, *shape[1:])
    return [
        (torch.tensordot(torch.randn(shape[0], 6), mixing, 1) + torch.randn(shape) * 0.2,)
        for _ in range(count)
    ]


def prepared(net, batches, quantizer=None):
    return calibrate(
        prepare_pt2e(export(net.eval(), *batches[0]), quantizer or weights_only()), batches
    )


def both(net, batches, quantizer=None, **settings):
    seen = batches[:-4]
    return [
        convert_pt2e(prepared(net, seen, quantizer), fit_weights=x, **settings)
        for x in (None, seen)
    ]


def gain(net, batches, quantizer=None, **settings):
    """In dB, on the last four batches."""
    models = copy.deepcopy(net).eval(), *both(net, batches, quantizer, **settings)
    expected, plain, fitted = (torch.cat([x(*batch) for batch in batches[-4:]]) for x in models)
    return snr(expected, fitted) - snr(expected, plain)


LAYERS = {
    "linear": (lambda: nn.Linear(200, 24), (16, 200)),
    "strided": (lambda: nn.Conv2d(8, 8, (3, 2), (2, 1), (1, 0)), (16, 8, 3, 3)),
    "dilated": (lambda: nn.Conv1d(16, 8, 3, dilation=2, padding=1), (16, 16, 4)),
    "groups": (lambda: nn.Conv2d(32, 8, 2, groups=2), (16, 32, 2, 3)),
    "same": (lambda: nn.Conv1d(24, 8, 4, padding="same"), (16, 24, 3)),
    "3d": (lambda: nn.Conv3d(8, 8, 2), (16, 8, 2, 2, 3)),
    "norm": (lambda: nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)), (16, 8, 3, 4)),
    "addmm": (
        lambda: Net(lambda m, x: torch.addmm(m.b, x, m.w), w=torch.randn(40, 9), b=torch.ones(9)),
        (16, 40),
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=LAYERS)
def test_each_kind_of_layer_gains(make, shape):
    assert gain(make(), correlated(shape)) > 3


@pytest.mark.parametrize("spec", [BY_TENSOR, WITH_ZERO_POINTS], ids=["tensor", "zero points"])
@pytest.mark.parametrize("settings", [{}, {"fold_quantize": False}], ids=str)
def test_each_kind_of_scale_gains(spec, settings):
    assert gain(nn.Linear(40, 8), correlated((16, 40)), weights_only(spec), **settings) > 3


def test_only_the_integers_change_and_always_alike():
    net, batches = (
        nn.Sequential(nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 8)),
        correlated((16, 40)),
    )
    (plain, fitted), (_, again) = both(net, batches), both(net, batches)
    assert plain.code == fitted.code
    assert list(plain.state_dict()) == list(fitted.state_dict())
    changed = [
        k for k, x in plain.state_dict().items() if not torch.equal(x, fitted.state_dict()[k])
    ]
    assert changed == ["_frozen_param0", "_frozen_param1"]
    torch.testing.assert_close(fitted.state_dict(), again.state_dict(), atol=0, rtol=0)


def test_a_layer_that_is_too_wide_goes_in_blocks_and_layers_take_turns(monkeypatch):
    net, batches = nn.Sequential(nn.Linear(90, 30), nn.Linear(30, 30)), correlated((16, 90))
    whole = both(net, batches)[1]
    monkeypatch.setattr(moments, "_FREE_BYTES", 0)
    assert torch.equal(both(net, batches)[1]._frozen_param1, whole._frozen_param1)
    monkeypatch.setattr(moments, "_WIDEST", 40)
    assert not torch.equal(both(net, batches)[1]._frozen_param0, whole._frozen_param0)
    assert gain(net, batches) > 3


def test_a_weight_that_is_used_twice_is_fitted_for_both():
    net = Net(lambda m, x: torch.cat([m.fc(x[:, :40]), m.fc(x[:, 40:])], 1), fc=nn.Linear(40, 16))
    assert gain(net, correlated((16, 80))) > 3


@pytest.mark.parametrize("embeddings", [False, True], ids=["in float", "rounded"])
def test_a_tied_embedding_looks_up_what_it_did(embeddings):
    net = Net(
        lambda m, x: (h := m.table(x), m.head(h.cumsum(1))),
        table=nn.Embedding(6, 40),
        head=nn.Linear(40, 6),
    )
    net.head.weight = net.table.weight
    batches = [(torch.randint(6, (8, 5)),) for _ in range(12)]
    plain, fitted = (
        x(*batches[-1]) for x in both(net, batches, weights_only(embeddings=embeddings))
    )
    assert torch.equal(plain[0], fitted[0])
    assert torch.equal(plain[1], fitted[1]) == embeddings


HARD = {
    "no structure": lambda: torch.randn(4, 200),
    "one row": lambda: torch.randn(1, 200),
    "dead channels": lambda: torch.randn(4, 200) * (torch.arange(200) % 2),
    "a huge channel": lambda: torch.randn(4, 200) * torch.tensor([1e4, *[1] * 199]),
    "padding": lambda: torch.cat([torch.randn(4, 1, 200), torch.ones(4, 7, 200)], 1),
}


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("draw", HARD.values(), ids=HARD)
def test_few_or_odd_samples_do_no_harm(draw, count):
    net, unseen = nn.Linear(200, 256), [draw() for _ in range(200)]
    models = net, *both(net, [(draw(),) for _ in range(count + 4)])
    expected, plain, fitted = (torch.cat(list(map(model, unseen))) for model in models)
    assert snr(expected, fitted) > snr(expected, plain) - 0.1


def test_what_cannot_be_fitted_keeps_the_nearest_rounding():
    assert gain(nn.ConvTranspose2d(8, 8, 2), correlated((16, 8, 2, 2))) == 0


def test_the_users_tensors_and_the_state_are_untouched():
    net = Net(lambda m, x: m.fc(m.h.add_(x.mul_(2))), fc=nn.Linear(40, 8), h=torch.zeros(16, 40))
    batches = correlated((16, 40))
    exported = torch.export.export(net, (batches[0][0].clone(),)).module()  # It shares the weights.
    before = copy.deepcopy((net.state_dict(), batches))
    model = convert_pt2e(
        calibrate(prepare_pt2e(exported, weights_only()), batches), fit_weights=iter(batches)
    )
    torch.testing.assert_close((net.state_dict(), batches), before, atol=0, rtol=0)
    assert not model.h.any()


def interrupted(batches):
    yield batches[0]
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda batches: [], ValueError, "fit_weights gave no batches"),
        (lambda batches: [batches[0], (batches[1][0] * torch.nan,)], ValueError, "Batch 2 .* NaN"),
        (lambda batches: [torch.ones(3, 3)], ValueError, "batch 1 of fit_weights"),
        (lambda batches: True, TypeError, "fit_weights is a bool"),
        (interrupted, KeyboardInterrupt, None),
    ],
)
def test_after_bad_batches_the_model_still_converts(spoil, error, words):
    net, batches = nn.Linear(40, 8), correlated((16, 40))
    model = prepared(net, batches[:-4])
    with pytest.raises(error, match=words):
        convert_pt2e(model, fit_weights=spoil(batches))
    assert torch.equal(convert_pt2e(model)(*batches[0]), both(net, batches)[0](*batches[0]))


@pytest.mark.filterwarnings("ignore:no-rounding")
@pytest.mark.parametrize(
    ("prepare", "words"), [(prepare_qat_pt2e, "QAT"), (prepare_pt2e, "no data")]
)
def test_a_trained_or_an_uncalibrated_model_is_refused(prepare, words):
    batches = correlated((16, 40))
    with pytest.raises(ValueError, match=words):
        convert_pt2e(
            prepare(export(nn.Linear(40, 8), *batches[0]), weights_only()), fit_weights=batches
        )


def test_tune_fits_first_and_so_cures_less():
    net, batches = nn.Sequential(*(nn.Linear(40, 40) for _ in range(4))), correlated((16, 40))

    def score(model):
        return min(snr(net(*batches[-1]), model(*batches[-1])), 90)

    fitted = both(net, batches)[1]
    arguments = export(net, *batches[0]), weights_only(), batches[:-4]
    plain, with_fit = (
        tune(*arguments, score=score, max_drop=89 - score(fitted), fit_weights=x)
        for x in (False, True)
    )
    assert with_fit.trials[0].score == score(fitted) > plain.trials[0].score + 3
    assert with_fit.reached
    assert with_fit.cost.narrow_layers > plain.cost.narrow_layers


def test_a_pruned_weight_stays_zero():
    torch.manual_seed(0)
    net = nn.Linear(64, 32)
    net.weight.data[:, ::2] = 0
    plain, fitted = both(net, correlated((32, 64)))
    assert not fitted._frozen_param0[:, ::2].any()
    assert not torch.equal(plain._frozen_param0, fitted._frozen_param0)


def test_one_long_sample_is_enough_and_one_row_is_said_not_to_be():
    torch.manual_seed(0)
    rows = correlated((512, 32), count=5)
    assert gain(nn.Linear(32, 32), [(x[None],) for (x,) in rows]) > 3
    with pytest.warns(UserWarning, match="not-fitted.*too few different"):
        assert gain(nn.Linear(32, 32), [(x[:1],) for (x,) in rows]) == 0


def test_a_row_with_an_inf_is_left_out():
    torch.manual_seed(0)
    batches = correlated((32, 32))
    batches[0][0][0, 0] = torch.inf
    assert gain(nn.Linear(32, 32), batches) > 3


def test_a_computed_weight_is_fitted_unless_it_is_not_folded():
    torch.manual_seed(0)
    net, batches = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), correlated((32, 32))
    assert gain(net, batches) > 3
    with pytest.warns(UserWarning, match="not-fitted.*weight_norm"):
        both(net, batches, fold_quantize=False)


def test_a_layer_whose_scale_convert_raises_for_its_bias_is_fitted():
    def annotator(nodes):
        x, weight, bias = (layer := nodes["linear"]).args
        of_bias = derived((x, layer), (weight, layer))
        settings = {"qscheme": BY_CHANNEL.qscheme, "derive_qparams_fn": _product_of_scales}
        of_bias = dataclasses.replace(of_bias, ch_axis=0, **settings)
        annotate(layer, {x: INT16, weight: BY_CHANNEL, bias: of_bias})

    torch.manual_seed(0)
    net = nn.Linear(32, 32)
    net.weight.data[0] *= 1e-7
    assert gain(net, correlated((32, 32)), ByFunction(annotator)) > 3


@pytest.mark.parametrize("noise", [0, 0.01])
def test_copies_of_a_few_samples_do_not_lead_to_overfitting(noise):
    torch.manual_seed(0)
    few, unseen = torch.randn(23, 64), [(torch.randn(23, 64),) for _ in range(4)]
    copies = [(few + torch.randn(23, 64) * noise,) for _ in range(4)]
    assert gain(nn.Linear(64, 64), copies + unseen) > -0.2
