"""Each limit of docs/limits.md that needs no GPU, and its remedy."""

import copy

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer

from harness.backends.lowering import is_old_executorch, lowered, on_ethos_u
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import snr
from harness.models.decoders import token_steps, with_static_cache
from harness.models.small import Net
from torchao_pt2e_fix import (
    AnnotationWarning,
    Options,
    calibrate,
    convert_pt2e,
    prepare_pt2e,
)

XNNPACK = BACKENDS["xnnpack"]

pytestmark = pytest.mark.usefixtures("without_gradients")


def prepared(net, inputs, backend=XNNPACK, quantizer=None, **options):
    exported = backend.export(net, inputs)
    return prepare_pt2e(exported, quantizer or backend.quantizer(), options=Options(**options))


@pytest.mark.skipif(is_old_executorch(), reason="it lacks some of Arm's passes")
def test_transformers_static_cache_lowers_for_ethos_u_with_its_writes_in_float():
    net, steps = with_static_cache("llama"), token_steps(sequences=2)
    wrapped = Net(lambda m, *x: m.net(input_ids=x[0], cache_position=x[1]), net=net)
    steps = [tuple(step.values()) for step in steps]
    exported = torch.export.export(copy.deepcopy(wrapped), steps[0], strict=True).module()
    options = Options(keep_float=["index_put*"])
    with pytest.warns(AnnotationWarning, match="write-lost.*outputs are right"):
        model = prepare_pt2e(exported, BACKENDS["ethos-u-16a8w"].quantizer(), options=options)
    model = convert_pt2e(calibrate(model, steps))
    assert snr(*(torch.cat([each(*step) for step in steps]) for each in (wrapped, model))) > 35
    assert on_ethos_u(model, steps[0]).delegates == 2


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
