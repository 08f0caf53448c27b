"""`equalize` never changes what the float model computes."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from harness.judges.exactness import assert_same
from harness.judges.sides import export, snr
from harness.models.architectures import ARCHITECTURES, batch_for, tiny
from harness.models.random_streams import (
    STEPS,
    WIDTH,
    Block,
    WrittenOutNorm,
    random_stream,
    stream_of,
    with_random_norms,
)
from harness.models.small import Net
from torchao_pt2e_fix import equalize
from torchao_pt2e_fix.equalizing import rotating, streams

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.mark.parametrize("step", range(len(STEPS)))
def test_each_op_in_a_stream(step):
    net, inputs = stream_of([STEPS[0], STEPS[step], STEPS[1]], seed=step)
    assert_same(net, equalize(export(net, *inputs)), inputs)


def test_random_programs(capsys):
    rotated = 0
    for seed in range(20):
        net, inputs = random_stream(seed)
        assert_same(net, equalize(export(net, *inputs), [inputs] if seed % 2 else None), inputs)
        rotated += "Rotated" in capsys.readouterr().err
    assert rotated >= 15


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_with_every_stream_rotated(name, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.setattr(streams, "MOST_ADDED_WORK", math.inf)  # They are too small to pay.
    net = with_random_norms(tiny(name))
    model = equalize(export(net, *batch_for(name, 0)), [batch_for(name, 0)])
    assert_same(net, model, batch_for(name, 1))
    assert ("Rotated" in capsys.readouterr().err) == (name != "resnet")


def residual(end, width=WIDTH, norm=nn.LayerNorm, **parts):
    """Two blocks on an input. `end` makes the outputs from the stream."""

    def forward(m, x):
        x = x + m.first(x)
        return end(m, x + m.second(x))

    blocks = {name: Block(norm(width), width) for name in ("first", "second")}
    return with_random_norms(Net(forward, **blocks, **parts)).eval()


@pytest.mark.parametrize(
    "end",
    [
        pytest.param(lambda m, x: x, id="the stream is the output"),
        pytest.param(lambda m, x: x[..., 0], id="one channel is read"),
        pytest.param(lambda m, x: (x, m.first.norm(x), m.second(x)), id="a norm is an output"),
        pytest.param(lambda m, x: (x + m.first(x), m.first.up.weight * 1), id="a weight is too"),
        pytest.param(
            lambda m, x: torch.cond(x.sum() > 0, m.first, lambda x: x.sin(), [x]),
            id="a subgraph shares a layer",
        ),
    ],
)
def test_a_stream_is_rotated_up_to_its_border(end, capsys):
    net, x = residual(end), torch.randn(2, 5, WIDTH)
    model = equalize(export(net, x))
    assert_same(net, model, (x,))
    assert_same(net, model, (-x,))
    assert "Rotated a stream of 12 channels" in capsys.readouterr().err


def test_two_streams_of_one_width_that_share_their_layers(capsys):
    net = Net(lambda m, x: m.part(m.part(x).tanh()), part=residual(lambda m, x: x))
    x = torch.randn(5, WIDTH)
    assert_same(net, equalize(export(net, x)), (x,))
    assert capsys.readouterr().err.count("Rotated") == 2


def test_every_row_of_a_long_tied_table_is_rotated(capsys):
    """The table is multiplied in blocks of rows, and the last block is short."""
    tokens = torch.arange(2 * rotating._ROWS_AT_ONCE + 3)
    body = residual(lambda m, x: m.last(x), last=nn.LayerNorm(WIDTH))
    net = Net(
        lambda m, tokens: F.linear(m.body(m.table(tokens)), m.table.weight),
        table=nn.Embedding(len(tokens), WIDTH),
        body=body,
    )
    assert_same(net, equalize(export(net, tokens)), (tokens,))
    assert "Rotated" in capsys.readouterr().err


def test_dynamic_shapes_and_guards_survive():
    net = residual(lambda m, x: x.flatten(0, 1), norm=WrittenOutNorm)
    sizes = torch.export.ShapesCollection()
    sizes[x := torch.randn(2, WIDTH, WIDTH)] = {1: torch.export.Dim("tokens", max=20)}
    exported = export(net, x, dynamic_shapes=sizes)
    model = equalize(exported)
    assert_same(net, model, (torch.randn(2, 7, WIDTH),))
    if hasattr(exported, "_guards_fn"):  # torch 2.8 has no such node.
        with pytest.raises(AssertionError, match=r"<= 20\b"):
            model(torch.randn(2, 21, WIDTH))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_left_with_its_remedy(dtype, capsys):
    net, x = residual(lambda m, x: x).to(dtype), torch.randn(5, WIDTH, dtype=dtype)
    assert torch.equal(equalize(export(net, x), [x])(x), net(x))
    assert "half precision. Export model.float()" in capsys.readouterr().err


def test_float64_keeps_its_digits():
    net, x = residual(lambda m, x: x).double(), torch.randn(5, WIDTH).double()
    assert 250 < snr(net(x), equalize(export(net, x))(x)) < math.inf


def test_a_weight_that_the_model_writes_to_is_no_constant():
    def end(m, x):
        m.weight.mul_(0.5)
        return F.linear(m.first.norm(x), m.weight)

    net, x = residual(end, weight=torch.randn(WIDTH, WIDTH)), torch.randn(5, WIDTH)
    assert_same(net, equalize(export(net, x), [x]), (x,))


def test_the_users_model_is_untouched_and_shares_nothing():
    net, x = residual(lambda m, x: m.fc(x.relu()), fc=nn.Linear(WIDTH, 3)), torch.randn(5, WIDTH)
    exported = export(net, x)
    code, state = exported.code, copy.deepcopy(exported.state_dict())
    for parameter in equalize(exported, [x]).parameters():
        parameter.zero_()
    assert exported.recompile() is not None
    assert exported.code == code
    torch.testing.assert_close(exported.state_dict(), state, rtol=0, atol=0)


def test_two_exports_get_the_same_bits():
    net = residual(lambda m, x: x)
    prefill = equalize(export(net, torch.randn(1, 9, WIDTH))).state_dict()
    torch.manual_seed(1)
    decode = equalize(export(net, torch.randn(1, 1, WIDTH))).state_dict()
    torch.testing.assert_close(prefill, decode, rtol=0, atol=0)
    assert not torch.equal(decode["first.down.weight"], net.first.down.weight)


def test_with_batches_a_wrong_rewrite_raises(monkeypatch):
    monkeypatch.setattr(rotating, "rotation", lambda width: torch.eye(width).double() * 1.05)
    net, x = residual(lambda m, x: x), torch.randn(5, WIDTH)
    with pytest.raises(RuntimeError, match="changed output on batch 1.*untouched"):
        equalize(export(net, x), [x])


@pytest.mark.parametrize("width", [2, 3, 7, 12, 64, 576])
def test_the_rotation_is_orthogonal_and_keeps_the_ones(width):
    matrix = rotating.rotation(width)
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(width).double())
    torch.testing.assert_close(matrix.sum(0), torch.ones(width).double())


@pytest.mark.parametrize("row", [[0, 0, 0], [5, 5, 5], [1, -1, 1, -1], [9, 0, 0, 0, 7], [0, 1]])
def test_flattening_any_row_keeps_that(row):
    row = torch.tensor(row).double()
    matrix = rotating.flattening(rotating.rotation(len(row)), row)
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(len(row)).double())
    torch.testing.assert_close(matrix.sum(0), torch.ones(len(row)).double())


@pytest.mark.parametrize("width", [256, 384, 576, 768])
def test_the_rotation_spreads_every_channel(width):
    assert rotating.rotation(width).abs().max() < 2.2 / width**0.5
