"""In-place writes with the shipped quantizers, down to the ExecuTorch runtime."""

import copy

import pytest
import torch
from torch import nn

from harness.backends.lowering import as_pte, is_old_executorch, on_ethos_u
from harness.backends.quantizers import BACKENDS
from harness.judges.fingerprint import describe
from harness.judges.sides import FLOWS, MIXED, OURS, STOCK, snr, verdict, warning_kinds
from harness.models.random_writes import EXAMPLES, example_net, is_right
from torchao_pt2e_fix import AnnotationError, Options, calibrate, convert_pt2e, prepare_pt2e

X = torch.ones(4, 4), torch.zeros(4, 4)


def judged(name, step, flow, is_qat=False):
    net, backend = example_net(step), BACKENDS[name]

    def check():
        model = flow.prepare(backend.export(net, X), backend.quantizer(is_qat=is_qat), is_qat)
        return is_right(net, model, flow, tolerance=0.04)

    return verdict(check)


@pytest.mark.parametrize("example", EXAMPLES)
def test_with_xnnpack(example):
    assert judged("xnnpack", EXAMPLES[example], OURS) == "right"


@pytest.mark.parametrize("example", EXAMPLES)
def test_with_ethos_u(example):
    assert judged("ethos-u", EXAMPLES[example], OURS) == "right"


def test_with_torchaos_convert():
    step = EXAMPLES["a buffer read before its write"]
    assert [judged("xnnpack", step, flow) for flow in (STOCK, MIXED)] == ["wrong", "right"]


STATE = {
    "one addition": lambda m, x, y: m.fc(m.a.add_(m.fc(x))),
    "a decay first": lambda m, x, y: m.fc(m.a.mul_(0.5).add_(m.fc(x))),
    "a slice": lambda m, x, y: (m.a[:2].mul_(0.5), m.fc(m.a + x))[1],
    "an input": lambda m, x, y: m.fc(y.add_(m.fc(x))),
    "a slice of an input": lambda m, x, y: (y[:2].mul_(4), m.fc(x + y))[1],
    "a layer's result to an input": lambda m, x, y: (y[:2].add_(m.fc(x)[:2] * 4), m.fc(x + y))[1],
}


@pytest.mark.parametrize("step", STATE.values(), ids=STATE)
def test_state_that_arms_passes_would_lose_is_assigned(step):
    assert [judged("ethos-u", step, flow) for flow in (STOCK, OURS)] == ["wrong", "right"]


@pytest.mark.parametrize("example", ["one addition", "an input"])
@torch.no_grad()
def test_assigned_state_stays_in_one_delegate(example):
    backend = BACKENDS["ethos-u"]
    model = prepare_pt2e(backend.export(example_net(STATE[example]), X), backend.quantizer())
    model(*copy.deepcopy(X))
    delegates, cpu_ops, *_ = on_ethos_u(convert_pt2e(model), copy.deepcopy(X))
    assert delegates == 1
    assert set(cpu_ops) <= {"copy"}


class YoloHead(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        torch.manual_seed(0)
        self.in_place, self.conv = in_place, nn.Conv2d(8, 21, 1)
        self.grid = nn.Buffer(torch.rand(1, 3, 8, 8, 2) * 8)
        self.anchors = nn.Buffer(torch.rand(1, 3, 1, 1, 2) * 30 + 10)

    def forward(self, x):
        y = self.conv(x).view(1, 3, 7, 8, 8).permute(0, 1, 3, 4, 2).contiguous().sigmoid()
        if not self.in_place:
            xy = (y[..., 0:2] * 2 - 0.5 + self.grid) * 8
            return torch.cat([xy, (y[..., 2:4] * 2) ** 2 * self.anchors, y[..., 4:]], -1)
        y[..., 0:2] = (y[..., 0:2] * 2 - 0.5 + self.grid) * 8
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchors
        return y


@pytest.mark.parametrize("name", ["xnnpack", "ethos-u"])
@torch.no_grad()
def test_a_yolo_head_is_as_precise_in_place_as_out_of_place(name):
    backend, x, decibels = BACKENDS[name], torch.randn(1, 8, 8, 8), []

    def by_slice(result):
        pairs = zip(
            YoloHead(False)(x).split([2, 2, 3], -1), result.split([2, 2, 3], -1), strict=True
        )
        return [snr(*pair) for pair in pairs]

    for in_place, writes in ((False, "in-place"), (True, "rewrite"), (True, "in-place")):
        model = backend.export(YoloHead(in_place), (x,))
        model = prepare_pt2e(model, backend.quantizer(), options=Options(writes=writes))
        model(x)
        converted = convert_pt2e(model)
        decibels.append(by_slice(converted(x)))
        has_writes = in_place and writes == "in-place"
        if has_writes and is_old_executorch():
            continue
        if name == "xnnpack":
            assert by_slice(as_pte(converted, (x,))(x)[0]) == pytest.approx(decibels[-1], abs=3)
        elif in_place:
            assert bool(on_ethos_u(converted, (x,)).cpu_ops) == has_writes
    out_of_place, rewritten, by_default = decibels
    assert rewritten == pytest.approx(out_of_place, abs=3)
    assert min(rewritten[:2]) > 8
    assert min(by_default) > 25


@pytest.mark.parametrize("dynamic_shape", [False, True])
@pytest.mark.parametrize("config", [{"is_dynamic": True, "is_per_channel": True}, {}], ids=str)
@torch.no_grad()
def test_the_kv_cache_of_executorchs_llama_is_as_with_stock(config, dynamic_shape):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs

    torch.manual_seed(0)
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": 32, "max_context_len": 8}
    settings = ModelArgs(**sizes, use_kv_cache=True, enable_dynamic_shape=dynamic_shape)
    net = construct_transformer(settings).eval()
    steps = [(torch.tensor([[at + 3]]), {"input_pos": torch.tensor([at])}) for at in range(3)]
    results = []
    for flow in FLOWS.values():
        quantizer = xnnpack.XNNPACKQuantizer().set_operator_type(
            torch.ops.aten.linear.default, xnnpack.get_symmetric_quantization_config(**config)
        )
        with warning_kinds() as kinds:
            model = flow.prepare(BACKENDS["xnnpack"].export(net, steps[0]), quantizer)
        graph = describe(model)
        for step in steps:
            model(*step)
        converted = flow.convert(model)
        results.append((graph, converted.code, kinds, [converted(*s).tolist() for s in steps]))
    assert results[0] == results[1]
    reference = copy.deepcopy(net)
    assert snr(torch.stack([reference(*s) for s in steps]), torch.tensor(results[1][3])) > 20


@pytest.mark.parametrize(
    ("is_read", "dtype"), [(False, torch.int64), (True, torch.int64), (True, torch.int32)]
)
@torch.no_grad()
def test_a_counter_counts_on_though_arms_passes_lose_its_write(is_read, dtype):
    def step(m, x, y):
        m.steps += 1
        return m.fc(x) * m.steps if is_read else m.fc(x)

    net, backend = example_net(step), BACKENDS["ethos-u"]
    net.steps = nn.Buffer(torch.tensor(0, dtype=dtype))
    model = calibrate(prepare_pt2e(backend.export(net, X), backend.quantizer()), [X] * 3)
    model = convert_pt2e(model)
    for _ in range(3):
        assert snr(net(*X), model(*X)) > 30
    (counter,) = (x for x in model.buffers() if x.dtype == dtype and x.ndim == 0)
    assert counter == 3
    if not is_read or dtype == torch.int32:  # Arm's delegate takes no int64.
        assert on_ethos_u(model, X).delegates


@pytest.mark.parametrize(
    ("write", "is_applied", "warns"),
    [
        (lambda weight: weight.clamp_(-0.1, 0.1), True, True),
        (lambda weight: weight.clamp_(-9, 9), True, False),
        (lambda weight: weight.mul_(0.99999), False, False),  # It only looks settled.
    ],
)
@torch.no_grad()
def test_only_a_write_that_settles_is_applied_in_advance(write, is_applied, warns):
    net = example_net(lambda m, x, y: (m.fc(x), write(m.fc.weight))[0])
    exported, quantizer = BACKENDS["ethos-u"].export(net, X), BACKENDS["ethos-u"].quantizer()
    if not is_applied:
        with pytest.raises(AnnotationError, match="dropped this in-place write"):
            prepare_pt2e(exported, quantizer)
        return
    with warning_kinds() as kinds:
        model = prepare_pt2e(exported, quantizer)
    assert ("write-lost" in kinds) == warns
    net(*X)
    torch.testing.assert_close(model(*X), net(*X))
