"""Each limit of docs/limits.md that needs no GPU, and its remedy."""

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer

from harness.backends.lowering import lowered
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import snr
from harness.models.small import Net
from torchao_pt2e_fix import Options, calibrate, convert_pt2e, explain, prepare_pt2e

XNNPACK = BACKENDS["xnnpack"]

pytestmark = pytest.mark.usefixtures("without_gradients")


def prepared(net, inputs, backend=XNNPACK, quantizer=None, **options):
    exported = backend.export(net, inputs)
    return prepare_pt2e(exported, quantizer or backend.quantizer(), options=Options(**options))


def observer_of(model, tensor):
    return next(group.observer for group in explain(model).groups if tensor in group.tensors)


@pytest.mark.parametrize("shares", [False, True])
def test_one_scale_for_a_cache_in_prefill_and_decode(shares):
    key, prompt, token = nn.Linear(4, 4), torch.randn(8, 4), torch.randn(1, 4) * 5
    prefill = prepared(Net(lambda m, x: m.key(x), key=key), (prompt,))
    step = Net(lambda m, x, cache: torch.cat([cache, m.key(x)]), key=key)
    decode = prepared(step, (token, key(prompt)))
    if shares:
        own, shared = observer_of(decode, "cat"), observer_of(prefill, "linear")
        for name, module in list(decode.named_modules(remove_duplicate=False)):
            if module is own:
                setattr(decode, name, shared)
    calibrate(prefill, [prompt])
    calibrate(decode, [(token, key(prompt))])
    cache = convert_pt2e(prefill)(prompt)
    assert torch.equal(convert_pt2e(decode)(token, cache)[:8], cache) == shares


@pytest.mark.parametrize(("remedy", "bytes_a_weight"), [("", 5), ("float", 8), ("both", 2)])
def test_a_tied_table_is_stored_twice(remedy, bytes_a_weight):
    table, head = nn.Embedding(1000, 128), nn.Linear(128, 1000, bias=False)
    head.weight, tokens = table.weight, torch.arange(8)
    quantizer = XNNPACK.quantizer(is_per_channel=True)
    if remedy == "both":
        quantizer = ComposableQuantizer([BACKENDS["embedding"].quantizer(), quantizer])
    net, keep_float = nn.Sequential(table, head), ["1"] * (remedy == "float")
    model = prepared(net, (tokens,), quantizer=quantizer, keep_float=keep_float)
    pte = lowered(convert_pt2e(calibrate(model, [tokens])), (tokens,), fuses_look_ups=True)
    assert round(len(pte) / table.weight.numel()) == bytes_a_weight


def test_smoothing_a_few_huge_channels():
    def decibels():
        return snr(
            expected, convert_pt2e(calibrate(prepared(net, (x,), quantizer=quantizer), [x]))(x)
        )

    norm, fc, x = nn.LayerNorm(64), nn.Linear(64, 64), torch.randn(64, 64)
    norm.weight[:2] *= 200
    fc.weight[:, :2] /= 200
    net, quantizer = nn.Sequential(norm, fc), XNNPACK.quantizer(is_per_channel=True)
    expected = net(x)
    before = decibels()
    factor = (norm(x).abs().amax(0) / fc.weight.abs().amax(0)).sqrt()
    norm.weight /= factor
    norm.bias /= factor
    fc.weight *= factor
    assert before < 10
    assert decibels() > 30
