"""A clip that lowering deletes still clips, as each backend's integer reference shows."""

import dataclasses

import pytest
import torch
from torch.nn import functional
from torchao.quantization.pt2e import HistogramObserver
from torchao.quantization.pt2e.quantizer import Quantizer

from harness.backends.lowering import is_old_executorch
from harness.backends.quantizers import BACKENDS
from harness.judges.fingerprint import describe
from harness.judges.in_integers import MARGIN, figures_of
from harness.judges.sides import OURS, STOCK, warning_kinds
from harness.models.graphs import FIXED, built_by
from harness.models.random_convnets import images, random_convnet
from harness.models.small import conv_net
from torchao_pt2e_fix import calibrate
from torchao_pt2e_fix.compat.backends import BACKENDS as KNOWN
from torchao_pt2e_fix.compat.backends import CADENCE, backend_of
from torchao_pt2e_fix.graph.bounds import find_bounds
from torchao_pt2e_fix.graph.index import GraphIndex

pytestmark = pytest.mark.usefixtures("without_gradients")
NEEDS_THE_REFERENCE_MODEL = pytest.mark.skipif(is_old_executorch(), reason="it has none")

X = images()[0]
LOST = {
    "cat": lambda m, x: torch.cat([m.a(x).relu(), m.b(x)], 1),
    "hardtanh": lambda m, x: torch.cat([functional.hardtanh(m.a(x), 0, 6), m.b(x)], 1),
    "pad": lambda m, x: functional.pad(m.a(x).relu_(), (1, 1), value=-1.0),
    "a cast": lambda m, x: torch.cat([m.a(x).relu(), (x * 3).int().float()], 1),
    "a higher top": lambda m, x: torch.cat(
        [functional.hardtanh(m.a(x * 9), 0, 6), m.b(x * 9).relu()], 1
    ),
    "after an add": lambda m, x: torch.cat([(m.a(x) + x).relu(), m.b(x)], 1),
    "a view between": lambda m, x: torch.cat([m.a(x).relu().flatten(1), m.b(x).flatten(1)], 1),
}
SOUND = {
    "two relus": lambda m, x: torch.cat([m.a(x).relu(), m.b(x).relu()], 1),
    "a pool and zeros": lambda m, x: functional.pad(
        functional.max_pool2d(m.a(x).relu(), 2), (1, 1)
    ),
    "the end of a convnet": lambda m, x: functional.adaptive_avg_pool2d(m.a(x).relu(), 1),
    "a higher top": lambda m, x: torch.cat([functional.hardtanh(m.a(x), 0, 6), m.b(x).relu()], 1),
    "a sigmoid": lambda m, x: torch.cat([m.a(x).relu(), m.b(x).sigmoid()], 1),
    "a relu that is not fused": lambda m, x: torch.cat([(m.a(x) + x).relu(), m.b(x)], 1),
}


def in_python_and_in_integers(*arguments):
    figures = figures_of(*arguments)
    assert not figures.lowering_error
    return figures[:2]


def graphs(step, name):
    backend, net = BACKENDS[name], conv_net(step, "a", "b")
    inputs = (X.contiguous(memory_format=torch.channels_last),)
    flows = STOCK, OURS
    return [describe(x.prepare(backend.export(net, inputs), backend.quantizer())) for x in flows]


@NEEDS_THE_REFERENCE_MODEL
@pytest.mark.parametrize(
    ("case", "name"),
    [
        *((case, "ethos-u") for case in ("cat", "hardtanh", "pad", "a view between")),
        *(("cat", name) for name in ("ethos-u-legacy", "cortex-m", "cadence-fused")),
        *((case, "cortex-m") for case in ("hardtanh", "a cast", "a higher top", "after an add")),
    ],
)
def test_a_fused_relu_shares_no_scale_with_negative_values(case, name):
    least = 22 if case == "a cast" else 35  # A cast makes a whole step of a small error.
    assert min(in_python_and_in_integers(conv_net(LOST[case], "a", "b"), name, OURS)) > least


@NEEDS_THE_REFERENCE_MODEL
@pytest.mark.parametrize("name", ["ethos-u", "cortex-m", "cadence-fused"])
def test_with_stock_the_relu_is_lost(name):
    net = conv_net(LOST["cat"], "a", "b")
    in_python, in_integers = in_python_and_in_integers(net, name, STOCK)
    assert in_integers < 10 < 35 < in_python


@pytest.mark.parametrize("step", SOUND.values(), ids=SOUND)
def test_a_group_that_keeps_its_clip_stays_as_with_stock(step):
    theirs, ours = graphs(step, "ethos-u")
    assert ours == theirs


@pytest.mark.parametrize("name", ["xnnpack", "samsung", "cadence-wakeword", "ethos-u-16a8w"])
def test_other_backends_and_unfused_relus_stay_as_with_stock(name):
    theirs, ours = graphs(LOST["cat"], name)
    assert ours == theirs


@NEEDS_THE_REFERENCE_MODEL
@pytest.mark.parametrize("seed", range(2))
def test_random_convnets_keep_their_figure_in_integers(seed):
    name = ["ethos-u", "ethos-u-legacy"][seed % 2]
    in_python, in_integers = in_python_and_in_integers(random_convnet(seed), name, OURS)
    assert in_integers > in_python - MARGIN


@NEEDS_THE_REFERENCE_MODEL
@pytest.mark.parametrize("least", [-128, -64])
def test_a_spec_that_defeats_the_saturation_warns(least):
    from executorch.backends.arm.quantizer import get_symmetric_quantization_config as config

    net = conv_net(lambda m, x: m.b(m.a(x).relu()), "a", "b")
    quantizer = BACKENDS["ethos-u"].quantizer().set_global(config(act_qmin=least))
    with warning_kinds() as kinds:
        _, in_integers = in_python_and_in_integers(net, "ethos-u", OURS, quantizer)
    assert kinds == ["clip-lost"] * (in_integers < 10) == ["clip-lost"] * (least == -64)


def through_every_shared_op(h, other):
    """The ops that Arm's quantizers share through. `h` is never negative, and `other` is."""
    aten, index, mask = torch.ops.aten, torch.tensor([1, 0]), other > 0
    copies = [
        aten.alias_copy(h),
        aten.detach_copy(h),
        aten.unfold_copy(h, 2, 2, 1),
        aten.permute_copy(h, [0, 2, 1, 3]),
    ]
    copies += [
        aten.transpose_copy(h, 1, 2),
        aten.t_copy(h[0, 0]),
        aten.expand_copy(h, [2, 4, 8, 8]),
        aten.select_copy(h, 1, 0),
    ]
    copies += [
        aten.slice_copy(h, 1, 0, 2),
        *aten.split_copy(h, 2, 1),
        aten.as_strided_copy(h, [4], [2]),
        aten.view_copy(h, [-1]),
    ]
    copies += [
        aten.squeeze_copy(h),
        aten.squeeze_copy(h, 0),
        aten.unsqueeze_copy(h, 0),
        aten._unsafe_view(h, [-1]),
        aten.alias(h),
    ]
    views = [
        h.permute(0, 2, 1, 3).contiguous(),
        h.transpose(1, 2),
        h[0, 0].t(),
        h.expand(2, -1, -1, -1),
        h[:, :2],
        *h.unbind(1),
    ]
    views += [
        *h.split(2, 1),
        *h.split([1, 3], 1),
        *h.chunk(2, 1),
        h.squeeze(),
        h.squeeze(0),
        h.squeeze((0,)),
        h.unsqueeze(0),
    ]
    views += [
        h.reshape(-1),
        h.view(-1),
        h.view_as(other),
        h.unflatten(1, (2, 2)),
        h.flatten(),
        h.clone().squeeze_(0),
    ]
    moves = [
        h.repeat(2, 1, 1, 1),
        h.repeat_interleave(2, 1),
        h.tile(2),
        h.flip(1),
        h.roll(1, 1),
        h.index_select(1, index),
        h[:, index],
    ]
    moves += [
        h.gather(1, mask.long()),
        functional.pixel_shuffle(h, 2),
        functional.pixel_unshuffle(h, 2),
        functional.dropout(h, 0.5, False),
    ]
    moves += [
        h.min(1)[0],
        h.max(1)[0],
        h.amin(1),
        h.amax(1),
        h.mean(1),
        h.sum(1),
        -h,
        h.abs(),
        functional.interpolate(h, scale_factor=2),
    ]
    moves += [
        functional.adaptive_avg_pool2d(h, 3),
        functional.avg_pool2d(h, 2),
        functional.max_pool2d(h, 2),
        functional.interpolate(h, 16, mode="bilinear"),
    ]
    moves += [functional.pad(h, (1, 1), value=x) for x in (0.0, -1.0)] + [
        functional.pad(h, (1, 1, 1, 1), "reflect"),
        aten.constant_pad_nd(h, [1, 1], -1),
    ]
    moves += [h.clamp(max=x) for x in (1, -1)] + [
        functional.hardtanh(h),
        functional.hardtanh(h, -2, -1),
        h.masked_fill(mask, -1),
        h.masked_fill(mask, 1),
    ]
    for y in (h * 2, other):
        moves += [
            torch.minimum(h, y),
            torch.maximum(h, y),
            torch.where(mask, h, y),
            h.clamp(max=y),
            h.clamp(min=y),
            y.relu(),
        ]
        moves += [
            join([h, y]) for join in (torch.cat, torch.concat, torch.concatenate, torch.stack)
        ]
        moves += [h.index_copy(1, index, y[:, :2]), h.index_put((index[1:],), y)]
    return *copies, *views, *moves, other.long().float(), mask.float()


def test_no_tensor_that_real_runs_make_negative_passes_and_few_others_are_in_doubt():
    net = conv_net(lambda m, x: through_every_shared_op(x.relu(), x.flip(1) - 0.1))
    model = BACKENDS["ethos-u"].export(net, (X * 3,))
    bounds, results = find_bounds(GraphIndex(model)), model.graph.output_node().args[0]
    doubted = {x for x in results if bounds[x][0] < 0}
    negative = {x for x, value in zip(results, model(X * 3), strict=True) if value.min() < 0}
    assert len(results) > 90
    assert len(negative) > 10
    assert negative <= doubted
    assert len(doubted - negative) < 15


@pytest.mark.parametrize("name", ["ethos-u", "cortex-m"])
def test_no_stored_value_decides_where_observers_go(name):
    def prepared(table):
        net = conv_net(lambda m, x: torch.cat([m.conv(x).relu(), m.table], 1))
        net.register_buffer("table", table)
        inputs = BACKENDS[name].laid_out((X,))
        model = OURS.prepare(BACKENDS[name].export(net, inputs), BACKENDS[name].quantizer())
        return calibrate(model, [inputs])

    saved, fresh = prepared(X * 2), prepared(X * 0)
    assert fresh.code == saved.code
    fresh.load_state_dict(saved.state_dict())
    assert torch.equal(OURS.convert(fresh)(X), OURS.convert(saved)(X))


def test_deciding_on_clips_runs_no_op_however_large_the_tensors_are():
    """These would take terabytes."""
    net, backend = conv_net(SOUND["a pool and zeros"], "a").to("meta"), BACKENDS["cadence-fused"]
    x = torch.empty(1, 4, 10**6, 10**6, device="meta")
    theirs, ours = (
        flow.prepare(backend.export(net, (x,)), backend.quantizer()) for flow in (STOCK, OURS)
    )
    assert ours.code == theirs.code


@NEEDS_THE_REFERENCE_MODEL
@pytest.mark.parametrize(("shift", "is_as_with_stock"), [(-2.5, False), (0.5, True)])
def test_a_hardsigmoids_range_reaches_a_half_on_cortex_m(shift, is_as_with_stock):
    net = conv_net(lambda m, x: functional.hardsigmoid(m.conv(x * 0.5)))
    net.conv.bias.fill_(shift)
    stock, ours = (figures_of(net, "cortex-m", flow) for flow in (STOCK, OURS))
    assert ours.in_integers > 30
    assert (stock == ours) == is_as_with_stock == (stock.in_integers > 10)


@NEEDS_THE_REFERENCE_MODEL
@pytest.mark.parametrize("top", [-0.1, 0.1])
def test_a_clip_whose_top_is_below_zero_warns(top):
    with warning_kinds() as kinds:
        figures = figures_of(conv_net(lambda m, x: m.conv(x).clamp(max=top)), "cortex-m", OURS)
    assert kinds == ["clip-lost"] * (figures.in_integers < 10) == ["clip-lost"] * (top < 0)


@NEEDS_THE_REFERENCE_MODEL
def test_one_spare_integer_is_not_called_a_lost_clip():
    from executorch.backends.arm.quantizer import get_vgf_snorm_quantization_config as config

    net = conv_net(lambda m, x: m.b(m.a(x).relu()), "a", "b")
    quantizer = BACKENDS["ethos-u"].quantizer().set_global(config())
    with pytest.warns(UserWarning, match="clips 1 of its 256 quantization steps lower"):
        assert figures_of(net, "ethos-u", OURS, quantizer).lost < 6


@pytest.mark.parametrize("name", BACKENDS)
def test_each_shipped_quantizer_is_known_as_its_own_backend(name):
    """This fails if ExecuTorch renames one of the classes that we go by."""
    if not BACKENDS[name].is_available:
        pytest.skip("it is not installed")
    classes = {
        "ethos": "TOSAQuantizer",
        "tosa": "TOSAQuantizer",
        "cortex": "CortexMQuantizer",
        "cadence": "CadenceAtenQuantizer",
        "qualcomm": "QnnQuantizer",
        "xnnpack": "XNNPACKQuantizer",
        "x86": "X86InductorQuantizer",
        "composable": "X86InductorQuantizer",  # It holds one.
    }
    assert KNOWN.keys() == set(classes.values())
    assert backend_of(BACKENDS[name].quantizer()) == KNOWN.get(classes.get(name.split("-")[0]))


def test_a_cadence_quantizer_is_found_inside_another():
    from executorch.backends.cadence.aot.quantizer.quantizer import CadenceQuantizer

    inner = BACKENDS["cadence-fused"].quantizer()
    assert backend_of(CadenceQuantizer([CadenceQuantizer([inner])])) == CADENCE


class Hiding(Quantizer):
    """Holds another quantizer in a dict, or in a closure where nothing can find it."""

    def __init__(self, inner, in_a_dict):
        super().__init__()
        self.held = {"inner": inner} if in_a_dict else None
        self.transform_for_annotation = lambda model: inner.transform_for_annotation(model)
        self.run = lambda model: inner.annotate(model)

    def annotate(self, model):
        return self.run(model)

    def validate(self, model):
        pass


@NEEDS_THE_REFERENCE_MODEL
@pytest.mark.parametrize("in_a_dict", [False, True])
@pytest.mark.parametrize("name", ["cortex-m", "ethos-u"])
def test_a_quantizer_inside_another_gets_its_own_rules(name, in_a_dict):
    def step(m, x):
        return torch.cat([functional.hardtanh(m.a(x), -1, 2), m.b(x * 3)], 1)

    net, quantizer = conv_net(step, "a", "b"), Hiding(BACKENDS[name].quantizer(), in_a_dict)
    figures = figures_of(net, name, OURS, quantizer)
    assert figures == figures_of(net, name, OURS)
    assert figures.in_integers > 30


def with_clips_spec(name, change):
    """The backend's quantizer, with another spec on the result of each clip."""
    quantizer = BACKENDS[name].quantizer()
    annotate = quantizer.annotate

    def changed(model):
        for node in (model := annotate(model)).graph.nodes:
            if node.name.startswith(("relu", "hardtanh", "clamp")):
                annotation = node.meta["quantization_annotation"]
                annotation.output_qspec = change(annotation.output_qspec)
        return model

    quantizer.annotate = changed
    return quantizer


def symmetric(spec):
    return dataclasses.replace(spec, qscheme=torch.per_tensor_symmetric)


def reduced(spec):
    return built_by(HistogramObserver.with_args(reduce_range=True), spec)


def fixed_from(least):
    return lambda _: dataclasses.replace(FIXED, scale=1 / 64, zero_point=least)


@NEEDS_THE_REFERENCE_MODEL
@pytest.mark.parametrize(
    ("name", "clip", "change", "is_lost"),
    [
        ("ethos-u", functional.relu, reduced, True),
        ("cortex-m", functional.relu, reduced, False),
        ("cortex-m", lambda x: functional.hardtanh(x, -1, 2), symmetric, True),
        ("cortex-m", functional.hardswish, symmetric, True),
        ("cortex-m", functional.relu, fixed_from(0), True),
        ("cortex-m", functional.relu, fixed_from(-128), False),
    ],
)
def test_the_observers_own_grid_decides_whether_a_clip_is_lost(name, clip, change, is_lost):
    net = conv_net(lambda m, x: clip(m.conv(x)))
    net.conv.weight.mul_(1 if change.__name__ == "<lambda>" else 4)
    with warning_kinds() as kinds:
        figures = figures_of(net, name, OURS, with_clips_spec(name, change))
    assert ("clip-lost" in kinds) == (figures.lost > 10) == is_lost
