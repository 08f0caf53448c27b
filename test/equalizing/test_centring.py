"""With batches, `equalize` takes the mean out of attention's keys, where a softmax ignores it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from harness.backends.quantizers import BACKENDS
from harness.judges.exactness import assert_same
from harness.judges.sides import export, snr
from harness.models.small import Net
from torchao_pt2e_fix import calibrate, convert_pt2e, equalize, prepare_pt2e

pytestmark = pytest.mark.usefixtures("without_gradients")

SIZE = 8  # of the tokens and of the channels, so that a mistaken axis raises no error


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def attention(forward, bias=True):
    """`forward` gets the queries, the keys and the values."""
    layers = {name: nn.Linear(SIZE, SIZE, bias=bias) for name in "qkv"}
    return Net(lambda m, x: forward(m.q(x), m.k(x), m.v(x)), **layers).eval()


def batch(tokens=SIZE):
    return (torch.randn(2, tokens, SIZE) + 3,)


attend = F.scaled_dot_product_attention


def by_head(q, k, v, **settings):
    return attend(heads(q), heads(k), heads(v), **settings)


def with_a_row_all_masked(q, k, v):
    return by_head(q, k, v, attn_mask=torch.full((SIZE, SIZE), -1e4).triu())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "forward",
    [attend, by_head, lambda *qkv: by_head(*qkv, is_causal=True), with_a_row_all_masked],
)
def test_the_keys_mean_is_zero_over_all_batches(forward, bias, capsys):
    net, batches = attention(forward, bias), [batch(), (batch()[0] * 2,)]
    model = equalize(export(net, *batch()), batches)
    unseen = batch()
    assert snr(net(*unseen), model(*unseen)) > (60 if forward is with_a_row_all_masked else 90)
    state = model.state_dict()
    new_bias = state["k.bias" if bias else "k.weight_bias"]
    keys = F.linear(torch.cat([x for (x,) in batches]), state["k.weight"], new_bias)
    assert keys.mean((0, 1)).abs().max() < 1e-5
    assert "Centred the keys of 1 × attention" in capsys.readouterr().err


def written_later(q, k, v):
    k[:, 0].mul_(2)
    return attend(q, k, v)


@pytest.mark.parametrize(
    "forward",
    [
        pytest.param(lambda q, k, v: attend(q, k, k), id="they are the values too"),
        pytest.param(lambda q, k, v: (attend(q, k, v), k), id="they are an output"),
        pytest.param(lambda q, k, v: attend(q, k.transpose(1, 2), v), id="channels as tokens"),
        pytest.param(
            lambda q, k, v: attend(q[..., :4], k.view(2, 16, 4), v.view(2, 16, 4)),
            id="a view mixes tokens and channels",
        ),
        pytest.param(
            lambda q, k, v: attend(q, k * torch.arange(SIZE)[:, None], v), id="by position"
        ),
        pytest.param(lambda q, k, v: attend(q, F.normalize(k, dim=-1), v), id="normalized"),
        pytest.param(
            lambda q, k, v: attend(q, torch.cat([v, k], 1), torch.cat([v, v], 1)), id="with a cache"
        ),
        pytest.param(lambda q, k, v: attend(q[..., :4], *k.chunk(2, -1)), id="one packed layer"),
        written_later,
    ],
)
def test_keys_whose_offset_matters_are_left(forward, capsys):
    net = attention(forward)
    assert_same(net, equalize(export(net, *batch()), [batch()]), batch())
    assert "Centred" not in capsys.readouterr().err


def test_a_layer_that_also_makes_the_values_keeps_its_bias_for_those(capsys):
    net = Net(lambda m, x: attend(x, m.fc(x), m.fc(x)), fc=nn.Linear(SIZE, SIZE))
    assert_same(net, equalize(export(net, *batch()), [batch()]), batch())
    assert "Centred" in capsys.readouterr().err


def test_the_number_of_tokens_may_vary(capsys):
    net, sizes = attention(by_head), torch.export.ShapesCollection()
    sizes[x := batch()[0]] = {1: torch.export.Dim("tokens", max=20)}
    assert_same(net, equalize(export(net, x, dynamic_shapes=sizes), [batch(3)]), batch(11))
    assert "Centred" in capsys.readouterr().err


def test_keys_with_a_large_offset_are_quantized_well():
    pytest.importorskip("executorch")
    net, batches = attention(by_head), [(torch.randn(2, SIZE, SIZE),) for _ in range(9)]
    net.k.bias.normal_(0, 100)
    unseen = batches.pop()
    figures = []
    for given in (None, batches):
        model = equalize(export(net, *unseen), given)
        prepared = prepare_pt2e(model, BACKENDS["xnnpack"].quantizer())
        figures.append(snr(net(*unseen), convert_pt2e(calibrate(prepared, batches))(*unseen)))
    assert figures[1] > figures[0] + 6
