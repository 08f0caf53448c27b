"""What works with stock works with ours: at int8, with shipped quantizers, down to the .pte."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness.backends.lowering import as_pte, is_old_executorch, on_ethos_u
from harness.backends.quantizers import BACKENDS
from harness.judges import fits
from harness.judges.against_stock import Case, attempt, judge
from harness.judges.fingerprint import describe
from harness.judges.sides import MIXED, OURS, STOCK, snr
from harness.models.small import Net, image
from torchao_pt2e_fix import Options, prepare_pt2e

X = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.usefixtures("without_gradients")


def test_a_sample_of_random_programs():
    verdicts = [judge(Case.of(seed), OURS, lambda case: attempt(case, STOCK)) for seed in range(14)]
    assert [fault for verdict in verdicts for fault in verdict.faults] == []
    assert sum(x.parts for x in verdicts) > 30
    assert sum(x.lowered for x in verdicts) >= 2


def test_the_check_sees_a_write_that_spoils_its_neighbours():
    def rewriting(model, quantizer):
        return prepare_pt2e(model, quantizer, options=Options(writes="rewrite"))

    flow = OURS._replace(prepare_ptq=rewriting)
    verdicts = (judge(Case.of(seed), flow, lambda case: attempt(case, STOCK)) for seed in (6, 54))
    assert any("dB, and" in fault for verdict in verdicts for fault in verdict.faults)


def masked(value):
    def step(m, x):
        h = m.fc(x)
        h[:, 0] = value
        return h.softmax(-1)

    return step


def enlarged(m, x):
    y = m.fc(x).sigmoid()
    y[:, :4] = y[:, :4] * 640
    return y


def in_double(m, x):
    y = m.fc(x).double()
    y[:, :2] = y[:, :2].exp()
    return y


def at_random(m, x):
    h = m.fc(x)
    h[:, :2].bernoulli_()
    return h


def through(step, flow, name="xnnpack"):
    torch.manual_seed(0)
    net, backend = Net(step, fc=nn.Linear(16, 16)), BACKENDS[name]
    model = flow.prepare(backend.export(net, (X,)), backend.quantizer())
    graph = describe(model)
    model(X)
    return net, graph, flow.convert(model)


@pytest.mark.parametrize("step", [masked(-1e4), masked(-20), enlarged, in_double])
def test_a_write_that_stock_gets_right_comes_out_as_with_stock(step):
    (net, theirs, stock), (_, graph, ours) = (through(step, flow) for flow in (STOCK, OURS))
    assert graph == theirs
    assert ours.code == stock.code
    assert snr(net(X)[:, 4:], ours(X)[:, 4:]) > 35


def test_a_masked_column_lowers():
    net, _, converted = through(masked(-20), OURS)
    assert snr(net(X), as_pte(converted, (X,))(X)[0]) > 35


@pytest.mark.parametrize("name", ["xnnpack", "ethos-u", "qualcomm-8a8w"])
def test_a_random_write(name):
    net, _, converted = through(at_random, OURS, name)
    result = converted(X)
    assert set(result[:, :2].flatten().tolist()) == {0, 1}
    assert snr(net(X)[:, 2:], result[:, 2:]) > 35


@pytest.mark.parametrize("name", ["xnnpack", "ethos-u", "qualcomm-8a8w"])
def test_a_write_that_stock_loses_costs_its_neighbours_nothing(name):
    def step(m, x):
        h = m.fc(x)
        h[:, :4] *= 640
        return h.view(16, 16)

    (net, _, stock), (_, _, ours) = (through(step, flow, name) for flow in (STOCK, OURS))
    assert snr(net(X)[:, :4], stock(X)[:, :4]) < 10
    results = [ours(X), *(as_pte(ours, (X,))(X) if name == "xnnpack" else [])]
    for result in results:
        assert all(
            snr(*pair) > 33 for pair in zip(net(X).split(4, 1), result.split(4, 1), strict=True)
        )


FLOAT_OPS = {
    "max_pool": lambda a: functional.max_pool2d(a, 2, 2),
    "avg_pool": lambda a: functional.avg_pool2d(a, 2),
    "adaptive_pool": lambda a: functional.adaptive_avg_pool2d(a, 1),
    "mean": lambda a: a.mean((2, 3), keepdim=True),
    "relu": lambda a: a.clone().relu(),
    "hardtanh": lambda a: functional.hardtanh(a.clone(), -0.2, 0.3),
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "add": lambda a: a + a.flip(-1),
    "mul": lambda a: a * a,
    "cat": lambda a: torch.cat([a[:, :, :2], a[:, :, 4:]], 2),
    "slice": lambda a: a[:, :, :2],
    "permute": lambda a: a.permute(0, 1, 3, 2),
    "reshape": lambda a: a.reshape(1, 4, 4, 16),
    "pad": lambda a: functional.pad(a, (1, 1)),
    "upsample": lambda a: functional.interpolate(a, scale_factor=2.0, mode="bilinear"),
    "pool and dropout": lambda a: functional.dropout(
        functional.max_pool2d(a, 2, 2), training=False
    ),
}


def kept_in_float(ops, name):
    """Each op stands between two convs of its own. Returns the float and the prepared model."""
    torch.manual_seed(0)
    branches = {
        f"branch{at}": nn.Sequential(
            nn.Conv2d(4, 4, 1), Net(lambda m, a, op=op: op(a)), nn.Conv2d(4, 4, 1)
        )
        for at, op in enumerate(ops)
    }
    net = Net(lambda m, x: [branch(x) for branch in m.children()], **branches).eval()
    backend, options = BACKENDS[name], Options(keep_float=["branch*.1"])
    model = prepare_pt2e(
        backend.export(net, (image(size=8),)), backend.quantizer(), options=options
    )
    model(image(size=8))
    return net, model


def test_every_kind_of_op_lowers_to_xnnpack_when_it_is_kept_in_float():
    ops = {name: op for name, op in FLOAT_OPS.items() if name != "slice" or not is_old_executorch()}
    (net, model), x = kept_in_float(ops.values(), "xnnpack"), image(size=8)
    results = as_pte(OURS.convert(model), (x,))(x)
    decibels = dict(zip(ops, map(snr, net(x), results), strict=True))
    assert [name for name in decibels if decibels[name] < 25] == []


def test_every_kind_of_op_lowers_to_ethos_u_when_it_is_kept_in_float():
    _, model = kept_in_float(FLOAT_OPS.values(), "ethos-u")
    on_cpu = on_ethos_u(OURS.convert(model), (image(size=8),)).cpu_ops
    assert {"max_pool2d_with_indices", "cat", "sigmoid"} <= set(on_cpu)
    assert "convolution" not in on_cpu


def test_a_pool_in_float_lowers_after_torchaos_convert_too():
    (net, model), x = kept_in_float([FLOAT_OPS["max_pool"]], "xnnpack"), image(size=8)
    assert snr(net(x)[0], as_pte(MIXED.convert(copy.deepcopy(model)), (x,))(x)[0]) > 30


@pytest.mark.parametrize(
    ("kind", "seed"), [("rare and loud", 1), ("more batches than steps", 3), ("clustered", 3)]
)
def test_a_sample_of_the_fits(kind, seed):
    gains = fits.gains_on(kind, seed)
    assert min(gains.ranges, gains.weights) > -fits.MOST_LOSS
    assert not gains.was_missed
