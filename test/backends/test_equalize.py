"""What `equalize` gains and what it says, alone, in `tune` and in the report."""

import re

import pytest
import torch
from torch import nn

from harness.backends.lowering import is_old_executorch, lowering_for, on_ethos_u
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import export, snr
from harness.models.random_streams import Block, WrittenOutNorm
from harness.models.small import Net
from torchao_pt2e_fix import (
    Options,
    calibrate,
    convert_pt2e,
    equalize,
    explain,
    prepare_pt2e,
    tune,
)
from torchao_pt2e_fix.graph import ops

pytestmark = pytest.mark.usefixtures("without_gradients")

WIDTH = 256


def pre_norm(norm=nn.LayerNorm, huge=150):
    """One channel of its stream is huge. The layers have learned to ignore it."""

    def forward(m, x):
        x = m.embed(x)
        return m.head(m.last(x + m.block(x)))

    embed, head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 8, bias=False)
    net = Net(forward, embed=embed, block=Block(norm(WIDTH), WIDTH), last=norm(WIDTH), head=head)
    if huge:
        embed.bias[0] = huge
        for layer in (net.block.norm, net.last):
            layer.weight.fill_(huge / WIDTH**0.5)
        for layer in (net.block.gate, net.block.up, head):
            layer.weight[:, 0] = 0
    return net.eval(), torch.randn(64, 8)


def quantizer():
    return BACKENDS["xnnpack-by-channel"].quantizer()


def calibrated(exported, x, name="xnnpack-by-channel", **options):
    prepared = prepare_pt2e(exported, BACKENDS[name].quantizer(), options=Options(**options))
    return calibrate(prepared, [x])


def decibels(net, exported, x):
    return snr(net(x), convert_pt2e(calibrated(exported, x))(x))


@pytest.mark.parametrize("norm", [nn.LayerNorm, WrittenOutNorm])
def test_a_huge_channel_no_longer_sets_the_scale(norm):
    net, x = pre_norm(norm)
    scales, figures = [], []
    for exported in (export(net, x), equalize(export(net, x))):
        model = convert_pt2e(calibrated(exported, x))
        embedding = next(node for node in model.graph.nodes if ops.name_of(node) == "linear")
        (quantize,) = embedding.users
        scales.append(quantize.args[1])
        figures.append(snr(net(x), model(x)))
    assert scales[1] < scales[0] / 4
    assert figures[1] > figures[0] + 3


def test_batches_flatten_a_token_with_several_huge_channels():
    net, x = pre_norm()
    net.embed.bias[:8] = 150
    net.block.down.weight.zero_()  # So the stream holds only the embedding.
    peaks = []
    for batches in (None, [x]):
        embed = equalize(export(net, x), batches).embed
        peaks.append(nn.functional.linear(x, embed.weight, embed.bias).abs().max())
    flat = net.embed.bias.norm() / WIDTH**0.5
    assert peaks[0] > 1.5 * flat
    assert peaks[1] < 1.25 * flat


def test_batches_scale_a_huge_channel_between_two_linears():
    net, x = Block(nn.Identity(), 8), torch.randn(64, 8)
    net.up.weight[0] *= 200
    net.down.weight[:, 0] /= 200
    without, with_batches = (equalize(export(net, x), batches) for batches in (None, [x]))
    assert decibels(net, with_batches, x) > decibels(net, without, x) + 10


@pytest.mark.skipif(is_old_executorch(), reason="it lacks some of these backends' passes")
@pytest.mark.parametrize("name", ["xnnpack-by-channel", "ethos-u", "cadence"])
def test_each_joined_op_lowers(name):
    def forward(m, x):
        h = m.rms(m.norm(m.embed(x)).view(4, 8).addmm(x, m.weight).tanh())
        h = 0.5 * h * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (h + 0.044715 * h.pow(3))))
        return torch.addmm(m.bias, h, m.weight)

    norms = {"norm": nn.LayerNorm(8, elementwise_affine=False), "rms": WrittenOutNorm(8)}
    constants = {"weight": torch.randn(8, 8) / 3, "bias": torch.randn(8)}
    net, x = Net(forward, embed=nn.Linear(8, 8), **norms, **constants), torch.randn(4, 8)
    model = convert_pt2e(calibrated(equalize(BACKENDS[name].export(net, (x,))), x, name))
    lowered = lowering_for(name)(model, (x,))(x)
    assert snr(net(x), lowered[0] if isinstance(lowered, list | tuple) else lowered) > 25
    if name == "ethos-u":
        assert on_ethos_u(model, (x,))[:2] == (1, [])


@pytest.mark.parametrize("name", ["qualcomm-16a8w", "samsung"])
@pytest.mark.parametrize("norm", [nn.LayerNorm, WrittenOutNorm])
def test_a_norm_without_its_gain_is_annotated(name, norm):
    net, x = pre_norm(norm, huge=0)
    model = convert_pt2e(calibrated(equalize(BACKENDS[name].export(net, (x,))), x, name))
    norms = [node for node in model.graph.nodes if "_norm" in ops.name_of(node)]
    assert [ops.is_dequantize(node.args[0]) for node in norms] == [True, True]
    assert snr(net(x), model(x)) > 25


def test_module_paths_and_lines_survive():
    net, x = pre_norm(WrittenOutNorm)
    model = equalize(export(net, x))
    calls = [node for node in model.graph.nodes if node.op == "call_function"]
    assert all(node.meta["nn_module_stack"] and node.meta["stack_trace"] for node in calls)
    converted = convert_pt2e(calibrated(model, x, keep_float=["block.down"]))
    weights = {name for name, value in converted.named_parameters() if value.ndim == 2}
    assert weights == {"block.down.weight"}


def test_it_says_what_it_added(capsys):
    table, head = nn.Embedding(100, 8), nn.Linear(8, 100, bias=False)
    head.weight = table.weight
    equalize(export(nn.Sequential(table, nn.RMSNorm(8), head), torch.arange(4)))
    assert f"changes by +{table.weight.nbytes:,} bytes" in capsys.readouterr().err


def test_a_post_norm_stream_is_left_and_it_says_why(capsys):
    layer = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True).eval()
    x = torch.randn(2, 4, 16)
    assert torch.equal(equalize(export(layer, x))(x), export(layer, x)(x))
    assert re.search(r"Left the stream at .*norm1.*would add over 5%", capsys.readouterr().err)


def test_bad_input():
    net, x = pre_norm()
    with pytest.raises(TypeError, match="equalize.*export"):
        equalize(net)
    with pytest.raises(ValueError, match="prepared or converted.*fresh export"):
        equalize(calibrated(export(net, x), x))
    with pytest.raises(TypeError, match="Batch 1 of batches"):
        equalize(export(net, x), [(x, x)])


@pytest.mark.parametrize("likes_it", [True, False])
def test_tune_lets_the_score_decide(likes_it):
    def score(model):
        return min(snr(net(x), model(x)), 100) * (1 if likes_it else -1)

    net, x = pre_norm()
    settings = {"score": score, "max_drop": 300, "progress": False, "equalize": True}
    tuned = tune(export(net, x), quantizer(), [x], **settings)
    assert tuned.equalized == likes_it
    assert ("is kept" if likes_it else "is dropped") in str(tuned)
    source = equalize(export(net, x), [x]) if likes_it else export(net, x)
    assert torch.equal(tuned.model(x), convert_pt2e(calibrated(source, x))(x))


def advice(exported, x, name="xnnpack-by-channel"):
    text = str(explain(calibrated(exported, x, name), inputs=[x]))
    return re.search(r"Next: .*", text)[0]


class DividingNorm(WrittenOutNorm):
    def forward(self, x):
        return self.weight * (x / (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt())


@pytest.mark.parametrize("norm", [nn.LayerNorm, WrittenOutNorm, DividingNorm])
def test_the_report_advises_it_first_and_only_once(norm):
    net, x = pre_norm(norm)
    assert advice(export(net, x), x).startswith("Next: equalize")
    assert "equalize" not in advice(equalize(export(net, x)), x)
    assert "equalize" not in advice(export(net, x), x, "xnnpack-dynamic")
