"""Ordinary models that a mend for some other model can make worse, in seeded variants."""

from __future__ import annotations

import copy
import random
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.backends.quantizers import BACKENDS
from harness.judges.against_stock import Result, lowering_error
from harness.judges.sides import STOCK, Flow, snr
from harness.models.small import Net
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


def _converted(net: nn.Module, x: Tensor, name: str, flow: Flow) -> nn.Module:
    model = flow.prepare(BACKENDS[name].export(net, (x.clone(),)), BACKENDS[name].quantizer())
    model(x.clone())
    return flow.convert(model)


def _shipped(net: nn.Module, x: Tensor, name: str, flow: Flow) -> Result:
    model = _converted(net, x, name, flow)
    decibels = snr(copy.deepcopy(net)(x.clone()), model(x.clone()))
    return Result({"output": decibels}, lowering_error=lowering_error(model, x, name))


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
        h = m.conv(x).relu()
        heads = h.view(h.size(0), -1), h.transpose(1, 2).contiguous().flatten(1), h.reshape(-1, 64)
        return m.head(heads[seed // 3 % 3])

    torch.manual_seed(seed)
    net, x = (
        Net(step, conv=nn.Conv2d(4, 4, 1), head=nn.Linear(64, 4)).eval(),
        torch.randn(4, 4, 4, 4),
    )
    saved, size = _converted(net, x, name, flow).state_dict(), 1 if seed % 3 == 1 else 4
    shapes = {"inputs": ({0: torch.export.Dim.AUTO},)} if seed % 3 == 0 else None
    other = torch.export.export(net, (x[:size],), dynamic_shapes=shapes, strict=seed % 3 == 2)
    model = flow.prepare(other.module(check_guards=False), BACKENDS[name].quantizer())
    for batch in x.split(size):
        model(batch)
    (model := flow.convert(model)).load_state_dict(saved)
    return Result({"output": snr(net(x), torch.cat([model(batch) for batch in x.split(size)]))})


_STATIC = ["xnnpack", "ethos-u", "qualcomm-8a8w"]
_WEIGHT_ONLY = ["vulkan-weights", "vulkan", "xnnpack-dynamic", "openvino-weights", "litert-dynamic"]
# Each with its quantizers, and the number of its variants.
KINDS: dict[str, tuple[Callable[[int, str, Flow], Result], list[str], int]] = {
    "preprocessing": (preprocessing, _STATIC, 8),
    "unread writes": (unread_write, _STATIC, len(UNREAD_WRITES)),
    "one layer in float": (one_layer_in_float, _WEIGHT_ONLY, 6),
    "another export": (load_into_another_export, _STATIC, 9),
}


@torch.no_grad()
def attempt_ordinary(kind: str, seed: int, name: str, flow: Flow) -> Result:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return KINDS[kind][0](seed, name, flow)
        except Exception as error:
            return Result(error=repr(error)[:300])
