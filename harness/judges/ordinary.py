"""Ordinary models that a fix for some other model can make worse, in seeded variants."""

from __future__ import annotations

import copy
import random
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from harness.backends.lowering import as_tosa, lowering_for
from harness.backends.quantizers import BACKENDS
from harness.judges.against_stock import Result, faults_against, try_lowering
from harness.judges.sides import STOCK, Flow, float_operands, snr
from harness.models.decoders import FAMILIES, token_steps, with_static_cache
from harness.models.random_norms import with_statistics
from harness.models.small import Net, conv_net, image, with_tiny_gains
from torchao_pt2e_fix import Options, prepare_pt2e

_PREPROCESSING: list[Callable[[Tensor], object]] = [
    lambda x: x.sub_(0.5),
    lambda x: x.mul_(2),
    lambda x: x.clamp_(0.1, 0.9),
    lambda x: x[:, :4].sub_(0.25),
]
UNREAD_WRITES: list[Callable[[Any, Tensor], Tensor]] = [
    lambda m, h: (m.steps.add_(1), h)[1],
    lambda m, h: m.scratch.zero_().add_(h),
    lambda m, h: (m.steps.add_((h > 0).sum()), h)[1],
    lambda m, h: (m.scratch.mul_(0.9).add_(h * 0.1), h)[1],
    lambda m, h: m.scratch.fill_(0.5).mul_(h),
]


def _net(step: Callable[..., Tensor]) -> Net:
    torch.manual_seed(0)
    state = {"steps": torch.tensor(0), "scratch": torch.zeros(4, 8)}
    return Net(step, a=nn.Linear(8, 8), b=nn.Linear(8, 8), **state).eval()


def _converted(net: nn.Module, x: Tensor, name: str, flow: Flow) -> GraphModule:
    model = flow.prepare(BACKENDS[name].export(net, (x.clone(),)), BACKENDS[name].quantizer())
    model(x.clone())
    return flow.convert(model)


def _in_python(net: nn.Module, x: Tensor, model: GraphModule) -> Result:
    decibels = snr(copy.deepcopy(net)(x.clone()), copy.deepcopy(model)(x.clone()))
    return Result({"output": decibels}, in_float=float_operands(model))


def _shipped(net: nn.Module, x: Tensor, name: str, flow: Flow) -> Result:
    result = _in_python(net, x, model := _converted(net, x, name, flow))
    result.lowering_error, outputs = try_lowering(model, x, name)
    if outputs:
        result.lowered_decibels["output"] = snr(copy.deepcopy(net)(x.clone()), outputs[-1])
    return result


def _in_integers(net: nn.Module, x: Tensor, name: str, flow: Flow) -> Result:
    """In Python, and also after the backend's passes if those run here."""
    result = _in_python(net, x, model := _converted(net, x, name, flow))
    if lower := lowering_for(name):
        result.decibels["lowered"] = snr(net(x), lower(model, (x,))(x))
    return result


def preprocessing(seed: int, name: str, flow: Flow) -> Result:
    """An input of 0 to 255 is scaled in place, and then changed up to three times more."""
    steps = random.Random(seed).choices(_PREPROCESSING, k=seed % 4)

    def step(m: Any, x: Tensor) -> Tensor:
        x /= 255
        for change in steps:
            change(x)
        return m.b(m.a(x).relu())

    return _shipped(_net(step), torch.rand(4, 8) * 255, name, flow)


def unread_write(seed: int, name: str, flow: Flow) -> Result:
    """A counter, a running mean or a scratch buffer. No output depends on its old value."""
    net = _net(lambda m, x: m.b(UNREAD_WRITES[seed % len(UNREAD_WRITES)](m, m.a(x))))
    return _shipped(net, torch.randn(4, 8), name, flow)


def one_layer_in_float(seed: int, name: str, flow: Flow) -> Result:
    """Six linears, one of which is to stay in float. Stock has no such option, and rounds all."""
    torch.manual_seed(seed)
    net, x, backend = (
        nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))),
        torch.randn(4, 8),
        BACKENDS[name],
    )
    if flow is STOCK:
        return Result({"output": snr(net(x), _converted(net, x, name, flow)(x))})
    options = Options(keep_float=[str(seed % 6)])
    model = prepare_pt2e(backend.export(net, (x,)), backend.quantizer(), options=options)
    model(x)
    model = flow.convert(model)
    linears = model.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    in_float = [at for at, linear in enumerate(linears) if linear.args[1].op == "get_attr"]
    if in_float != [seed % 6]:
        return Result(error=f"the layers {in_float} are in float")
    return Result({"output": snr(net(x), model(x))})


def load_into_another_export(seed: int, name: str, flow: Flow) -> Result:
    """Both are calibrated alike. One has a dynamic batch, another batch size, or a strict trace."""

    def step(m: Any, x: Tensor) -> Tensor:
        if seed // 3 == 3:  # Only a dynamic export slices the whole batch here.
            return m.head(m.steps(x.flatten(2))[:, -1, :])
        h = m.conv(x).relu()
        heads = h.view(h.size(0), -1), h.transpose(1, 2).contiguous().flatten(1), h.reshape(-1, 64)
        return m.head(heads[seed // 3])

    torch.manual_seed(seed)
    layers = {"conv": nn.Conv2d(4, 4, 1), "steps": nn.Linear(16, 64), "head": nn.Linear(64, 4)}
    net, x = Net(step, **layers).eval(), torch.randn(4, 4, 4, 4)
    saved, size = _converted(net, x, name, flow).state_dict(), 1 if seed % 3 == 1 else 4
    shapes = {"inputs": ({0: torch.export.Dim.AUTO},)} if seed % 3 == 0 else None
    other = torch.export.export(net, (x[:size],), dynamic_shapes=shapes, strict=seed % 3 == 2)
    model = flow.prepare(other.module(check_guards=False), BACKENDS[name].quantizer())
    for batch in x.split(size):
        model(batch)
    (model := flow.convert(model)).load_state_dict(saved)
    return Result({"output": snr(net(x), torch.cat([model(batch) for batch in x.split(size)]))})


def recurrence_from_zeros(seed: int, name: str, flow: Flow) -> Result:
    """The first call of the recurrent layer gets only zeros, or values that are nearly zero."""

    def step(m: Any, x: Tensor) -> Tensor:
        h = x[0] * 1e-7 if seed % 2 else torch.zeros(4, 16)
        for t in range(8):
            h = torch.tanh(m.i(x[t]) + m.r(h))
        return h

    torch.manual_seed(seed)
    net, x = Net(step, i=nn.Linear(16, 16), r=nn.Linear(16, 16)).eval(), torch.randn(8, 4, 16)
    return _in_python(net, x, _converted(net, x, name, flow))


def banned_class(seed: int, name: str, flow: Flow) -> Result:
    """A bias of -inf keeps one class out of a softmax."""
    torch.manual_seed(seed)
    net, x = Net(lambda m, x: m.fc(x).softmax(-1), fc=nn.Linear(16, 8)).eval(), torch.randn(64, 16)
    net.get_parameter("fc.bias").data[seed] = -torch.inf
    return _in_python(net, x * 3, _converted(net, x * 3, name, flow))


def table_beside_a_relu(seed: int, name: str, flow: Flow) -> Result:
    """Rows of a buffer meet a fused relu in a cat. Only the buffer's first row is not negative."""

    def step(m: Any, x: Tensor) -> Tensor:
        rows = (x[:, 0] > 0).long() + 1
        looked_up = m.table.index_select(0, rows) if seed % 2 else m.table[rows]
        return torch.cat([m.fc(x).relu(), looked_up * 0.5], 1)

    torch.manual_seed(seed)
    table = torch.cat([torch.rand(1, 8), torch.randn(2, 8) * 2])
    net, x = Net(step, fc=nn.Linear(8, 8), table=table).eval(), torch.randn(32, 8)
    x[:, 0] += x[:, 0].sign()  # Rounding must not change which row is looked up.
    return _in_integers(net, x, name, flow)


def low_hardsigmoid(seed: int, name: str, flow: Flow) -> Result:
    """A gate that stays under a third, beside a relu or alone."""

    def step(m: Any, x: Tensor) -> Tensor:
        gate = nn.functional.hardsigmoid(m.a(x))
        return gate if seed % 2 else torch.cat([gate, m.b(x * 0.6).relu()], 1)

    net, x = _net(step), torch.randn(64, 8) * 0.5
    net.get_parameter("a.bias").data.fill_(-2.2)
    return _in_integers(net, x, name, flow)


CONSTRAINTS: list[Callable[[Any], object]] = [
    lambda m: m.a.weight.clamp_(-0.2, 0.2),
    lambda m: m.a.weight.mul_(m.keep),
    lambda m: m.a.weight.masked_fill_(m.keep == 0, 0),
    lambda m: m.a.bias.clamp_(min=0),
]


def constrained_weight(seed: int, name: str, flow: Flow) -> Result:
    """Each call clamps or prunes a parameter in place, which changes it only the first time."""
    net = _net(lambda m, x: (CONSTRAINTS[seed](m), m.b(m.a(x).relu()))[1])
    net.register_buffer("keep", (torch.rand(8, 8) < 0.5).float())
    return _shipped(net, torch.randn(16, 8), name, flow)


def normalized_weight(seed: int, name: str, flow: Flow) -> Result:
    """Normalizing a weight again changes it by a rounding, and no more."""

    def step(m: Any, x: Tensor) -> Tensor:
        m.a.weight.div_(m.a.weight.norm(dim=1 - seed, keepdim=True))
        return m.b(m.a(x).relu())

    return _shipped(_net(step), torch.randn(16, 8), name, flow)


def constraint_among_uses(seed: int, name: str, flow: Flow) -> Result:
    """A masked layer is called twice, or a weight within its bounds is clamped after use."""

    def masked(m: Any, x: Tensor) -> Tensor:
        m.a.weight.mul_(m.keep)
        return m.a(x)

    def step(m: Any, x: Tensor) -> Tensor:
        if seed % 2:
            return m.b(masked(m, masked(m, x).relu()))
        result = m.b(m.a(x).relu())
        m.a.weight.clamp_(-1, 1)
        return result

    net = _net(step)
    net.register_buffer("keep", (torch.rand(8, 8) < 0.5).float())
    return _shipped(net, torch.randn(16, 8), name, flow)


def _convs(step: Callable[..., Tensor], name: str) -> tuple[Net, Tensor]:
    return conv_net(step, "a", "b"), BACKENDS[name].laid_out((image(size=8),))[0]


def relu_written_later(seed: int, name: str, flow: Flow) -> Result:
    """A fused relu meets negative values in a cat, and is written to afterwards."""

    def step(m: Any, x: Tensor) -> Tensor:
        h = m.a(x).relu()
        joined = torch.cat([h, m.b(x)], 1)
        h[:, :2] = -seed
        return joined

    return _in_integers(*_convs(step, name), name, flow)


def clip_with_a_top(seed: int, name: str, flow: Flow) -> Result:
    """A fused clip meets values in a cat that pass only its upper bound."""

    def step(m: Any, x: Tensor) -> Tensor:
        clipped = nn.functional.hardtanh(m.a(x), -seed / 4, 0.5)
        return torch.cat([clipped, m.b(x).relu()], 1)

    net, x = _convs(step, name)
    return _in_integers(net, x * 2, name, flow)


def hardsigmoid_in_float(seed: int, name: str, flow: Flow) -> Result:
    """A gate near 0.03 stands behind a layer norm, which stays in float. So it is not fused."""
    torch.manual_seed(seed)
    norm, linear = nn.LayerNorm(16), nn.Linear(16, 8, bias=False)
    norm.weight.data.fill_(0.05)
    norm.bias.data.fill_(-2.82)
    net = nn.Sequential(norm, nn.Hardsigmoid(), linear).eval()
    return _in_integers(net, torch.randn(64, 16), name, flow)


def saturating_bias(seed: int, name: str, flow: Flow) -> Result:
    """A bias that is far too large for an int32 keeps one channel behind a relu at zero."""
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(16, 8), nn.ReLU()).eval()
    net.get_parameter("0.bias").data[seed] = -1e9
    return _in_integers(net, torch.randn(64, 16), name, flow)


def dead_channels(seed: int, name: str, flow: Flow) -> Result:
    """Channels with tiny weights and an ordinary bias, which overflows unless a scale is raised."""
    net, x = with_tiny_gains(1e-5 * (seed + 1)), image(size=8)
    return _in_python(net, x, _converted(net, x, name, flow))


def one_block_a_channel(seed: int, name: str, flow: Flow) -> Result:
    """The same with 4-bit blocks of two input channels, of which this conv has just two."""
    torch.manual_seed(seed)
    net, x = nn.Sequential(nn.Conv2d(2, 8, 1)).eval(), torch.randn(4, 2, 8, 8)
    net.get_parameter("0.weight").data[:3] *= 1e-5
    net.get_parameter("0.bias").data[:3] = 2
    return _in_python(net, x, _converted(net, x, name, flow))


def folded_bias(seed: int, name: str, flow: Flow) -> Result:
    """In QAT, a conv with no bias gets one from its norm."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(4, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    net, x = with_statistics(nn.Sequential(*layers)).eval(), image(size=8)
    backend = BACKENDS[name]
    model = flow.prepare_qat(backend.export(net, (x,)), backend.quantizer(is_qat=True))
    flow.to_eval(model)(x)
    result = _in_python(net, x, model := flow.convert(model))
    if flow is not STOCK:  # Stock's conv stays out of the delegate.
        result.decibels["lowered"] = snr(net(x), as_tosa(model, (x,))(x))
    return result


def attention_after_qat(seed: int, name: str, flow: Flow) -> Result:
    """Attention has its dropout as an argument, which must be off in eval mode."""
    torch.manual_seed(seed)
    net, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(8, 6, 16)
    backend = BACKENDS[name]
    model = flow.prepare_qat(backend.export(net, (x,)), backend.quantizer(is_qat=True))
    flow.to_eval(model)(x)
    return _in_python(net.eval(), x, flow.convert(model))


def static_cache(seed: int, name: str, flow: Flow) -> Result:
    """transformers' own wrapper for a decoder, token by token over three sequences."""
    net = with_static_cache(FAMILIES[seed])
    steps = token_steps(sequences=3)

    def logits(model: Callable[..., Tensor]) -> Tensor:
        return torch.cat([model(**step).clone() for step in steps])

    exported = torch.export.export(copy.deepcopy(net), (), steps[0], strict=True)
    model = flow.prepare(exported.module(check_guards=False), BACKENDS[name].quantizer())
    logits(model)
    return Result({"output": snr(logits(net), logits(flow.convert(model)))})


class Kind(NamedTuple):
    attempt: Callable[[int, str, Flow], Result]  # takes the variant and the quantizer's name
    quantizers: list[str]
    variants: int
    least: float = 30  # dB against the float model, whatever stock and the last release have


_STATIC = ["xnnpack", "ethos-u", "qualcomm-8a8w"]
_FOR_DECODERS = ["xnnpack", "ethos-u-16a8w", "qualcomm-16a8w"]
_WEIGHT_ONLY = ["vulkan-weights", "vulkan", "xnnpack-dynamic", "openvino-weights", "litert-dynamic"]
KINDS = {
    "preprocessing": Kind(preprocessing, _STATIC, 8),
    "unread writes": Kind(unread_write, _STATIC, len(UNREAD_WRITES)),
    "one layer in float": Kind(one_layer_in_float, _WEIGHT_ONLY, 6),
    "another export": Kind(load_into_another_export, _STATIC, 12),
    "recurrence": Kind(recurrence_from_zeros, ["qualcomm-16a8w", "ethos-u-16a8w"], 4, least=42),
    "banned class": Kind(banned_class, ["cortex-m"], 3),
    "table beside a relu": Kind(table_beside_a_relu, ["ethos-u", "cortex-m"], 2),
    "low hardsigmoid": Kind(low_hardsigmoid, ["cortex-m"], 2),
    "constrained weight": Kind(constrained_weight, _STATIC, len(CONSTRAINTS)),
    "normalized weight": Kind(normalized_weight, ["xnnpack", "ethos-u"], 2),
    "constraint among uses": Kind(constraint_among_uses, _STATIC, 2),
    "relu written later": Kind(relu_written_later, ["ethos-u", "cortex-m", "cadence-fused"], 2),
    "clip with a top": Kind(clip_with_a_top, ["cortex-m"], 2),
    "hardsigmoid in float": Kind(hardsigmoid_in_float, ["cortex-m"], 2, least=38),
    "saturating bias": Kind(saturating_bias, ["cortex-m"], 2),
    "dead channels": Kind(dead_channels, ["qualcomm-16a8w", "ethos-u-16a8w"], 2, least=40),
    "one block a channel": Kind(one_block_a_channel, ["qualcomm-16a4w-block"], 2, least=20),
    "folded bias": Kind(folded_bias, ["ethos-u"], 2),
    "attention after QAT": Kind(attention_after_qat, _STATIC, 1, least=28),
    # Qualcomm's moving averages clip much when they see one token at a time, as with stock.
    "static cache": Kind(static_cache, _FOR_DECODERS, len(FAMILIES), least=12),
}


@torch.no_grad()
def attempt_ordinary(kind: str, seed: int, name: str, flow: Flow) -> Result:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return KINDS[kind].attempt(seed, name, flow)
        except Exception as error:
            return Result(error=repr(error)[:300])


def ordinary_faults(kind: str, ours: Result, others: dict[str, Result]) -> list[str]:
    """Ours must run and be accurate, and be no worse than any of the `others`, by their names."""
    if ours.error:
        return [f"fails with {ours.error}"]
    figures = (*ours.decibels.items(), *ours.lowered_decibels.items())
    faults = [f"{part} has only {x:.0f} dB" for part, x in figures if not x >= KINDS[kind].least]
    return faults + [x for name in others for x in faults_against(name, others[name], ours)]
