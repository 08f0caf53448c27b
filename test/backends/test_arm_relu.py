"""A relu that Arm's lowering fuses keeps its clip, as the TOSA reference model shows."""

import pytest
import torch
from torch.nn import functional

from harness.fingerprint import describe
from harness.lowering import is_old_executorch
from harness.models import conv_net
from harness.quantizers import BACKENDS
from harness.random_convnets import MARGIN, images, in_python_and_in_integers, random_convnet
from harness.sides import OURS, STOCK

pytestmark = pytest.mark.usefixtures("without_gradients")
NEEDS_THE_REFERENCE_MODEL = pytest.mark.skipif(is_old_executorch(), reason="it has none")

X = images()[0]
LOST = {
    "cat": lambda m, x: torch.cat([m.a(x).relu(), m.b(x)], 1),
    "hardtanh": lambda m, x: torch.cat([functional.hardtanh(m.a(x), 0, 6), m.b(x)], 1),
    "pad": lambda m, x: functional.pad(m.a(x).relu_(), (1, 1), value=-1.0),
    "a view between": lambda m, x: torch.cat([m.a(x).relu().flatten(1), m.b(x).flatten(1)], 1),
}
SOUND = {
    "two relus": lambda m, x: torch.cat([m.a(x).relu(), m.b(x).relu()], 1),
    "a pool and zeros": lambda m, x: functional.pad(
        functional.max_pool2d(m.a(x).relu(), 2), (1, 1)
    ),
    "a sigmoid": lambda m, x: torch.cat([m.a(x).relu(), m.b(x).sigmoid()], 1),
    "a relu that is not fused": lambda m, x: torch.cat([(m.a(x) + x).relu(), m.b(x)], 1),
}


def graphs(step, name):
    backend, net = BACKENDS[name], conv_net(step, "a", "b")
    inputs = (X.contiguous(memory_format=torch.channels_last),)
    flows = STOCK, OURS
    return [describe(x.prepare(backend.export(net, inputs), backend.quantizer())) for x in flows]


@NEEDS_THE_REFERENCE_MODEL
@pytest.mark.parametrize("name", ["ethos-u", "ethos-u-legacy"])
@pytest.mark.parametrize("step", LOST.values(), ids=LOST)
def test_a_fused_relu_shares_no_scale_with_negative_values(step, name):
    assert min(in_python_and_in_integers(conv_net(step, "a", "b"), name, OURS)) > 35


@NEEDS_THE_REFERENCE_MODEL
def test_with_stock_the_relu_is_lost():
    net = conv_net(LOST["cat"], "a", "b")
    in_python, in_integers = in_python_and_in_integers(net, "ethos-u", STOCK)
    assert in_integers < 10 < 35 < in_python


@pytest.mark.parametrize("step", SOUND.values(), ids=SOUND)
def test_a_group_that_keeps_its_clip_stays_as_with_stock(step):
    theirs, ours = graphs(step, "ethos-u")
    assert ours == theirs


@pytest.mark.parametrize("name", ["xnnpack", "cortex-m", "ethos-u-16a8w"])
def test_other_backends_and_unfused_relus_stay_as_with_stock(name):
    theirs, ours = graphs(LOST["cat"], name)
    assert ours == theirs


@NEEDS_THE_REFERENCE_MODEL
@pytest.mark.parametrize("seed", range(4))
def test_random_convnets_keep_their_figure_in_integers(seed):
    name = ["ethos-u", "ethos-u-legacy"][seed % 2]
    in_python, in_integers = in_python_and_in_integers(random_convnet(seed), name, OURS)
    assert in_integers > in_python - MARGIN
