"""Seeded random programs with views, slices and writes on inputs, intermediates and buffers."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.judges.sides import Flow, export, verdict_or_crash
from harness.models.graphs import every_op, fine_spec
from harness.models.small import Net

# Each keeps a 4×4 tensor 4×4. Some give a view, some a copy, and some either.
_ALIASES: dict[str, Callable[[Tensor], Tensor]] = {
    "t": lambda a: a.t(),
    "permute": lambda a: a.permute(1, 0),
    "reshape": lambda a: a.reshape(2, 8).reshape(4, 4),
    "unsqueeze": lambda a: a.unsqueeze(0)[0],
    "contiguous": lambda a: a.contiguous(),
    "type_as": lambda a: a.type_as(a),
    "to": lambda a: a.to(torch.float32),
    "einsum": lambda a: torch.einsum("ij->ji", a),
    "broadcast": lambda a: torch.broadcast_tensors(a, a[0] * 2)[0],
    "dropout": lambda a: nn.functional.dropout(a, 0.3, training=False),
    "clone": lambda a: a.clone(),
    "expanded": lambda a: a[:1].expand(4, 4).contiguous(),
}
_PARTS: dict[str, Callable[[Tensor], Tensor]] = {
    "all": lambda a: a,
    "rows": lambda a: a[:2],
    "columns": lambda a: a[:, 1:3],
    "row": lambda a: a[-1],
    "column": lambda a: a[:, 0],
    "strided": lambda a: a[::2],
    "block": lambda a: a[1:, :2],
    "chunk": lambda a: a.chunk(2, 1)[1],
    "narrow": lambda a: a.narrow(0, 1, 2),
    "diagonal": lambda a: a.diagonal(),
}
_WRITES: dict[str, Callable[[Tensor, Tensor], object]] = {
    "copy": lambda part, value: part.copy_(value),
    "increase": lambda part, value: part.add_(value),
    "mul": lambda part, value: part.mul_(value.tanh()),
    "scale": lambda part, value: part.mul_(0.5),
    "relu": lambda part, value: part.relu_(),
    "zero": lambda part, value: part.zero_(),
    "fill": lambda part, value: part.fill_(1.5),
    "decode": lambda part, value: part.copy_(part.sigmoid() * 4),
}
_BLOCKS: dict[str, Callable[[], Any]] = {
    "plain": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu", enabled=False),
}


class Step(NamedTuple):
    """Values 0 and 1 are the inputs, and 2 and 3 the buffers. Each step but a write adds one."""

    kind: str  # "fc", "add", "zeros", or a key of _ALIASES or _WRITES
    first: int
    second: int
    part: str = "all"
    block: str = "plain"


def random_program(seed: int) -> tuple[list[Step], list[int]]:
    """4 to 10 steps, at least one of which writes, and the values that it returns."""
    rng, count = random.Random(seed), 4
    steps: list[Step] = []
    length = rng.randint(4, 10)
    while len(steps) < length or not any(step.kind in _WRITES for step in steps):
        first, second = (rng.randrange(rng.choice([0, max(count - 3, 0)]), count) for _ in "ab")
        kinds = rng.choices([["fc", "fc", "add", "zeros"], [*_ALIASES], [*_WRITES]], [4, 2, 4])[0]
        kind = rng.choice(kinds)
        if kind in _WRITES:
            block = rng.choices([*_BLOCKS], [14, 1, 1])[0]
            steps.append(Step(kind, first, second, rng.choice([*_PARTS, "all", "all"]), block))
        else:
            steps.append(Step(kind, first, second))
            count += 1
    return steps, sorted({count - 1, *rng.sample(range(count), 2)})


def build(steps: list[Step], results: list[int]) -> Net:
    def forward(m: Any, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        values = [x, y, m.a, m.b]
        for step in steps:
            first, second = values[step.first], values[step.second]
            if step.kind in _WRITES:
                part = _PARTS[step.part]
                value = part(second) * 0.75  # A new tensor, so that the two never overlap.
                with _BLOCKS[step.block]():
                    _WRITES[step.kind](part(first), value)
            elif step.kind in _ALIASES:
                values.append(_ALIASES[step.kind](first))
            elif step.kind == "zeros":
                values.append(torch.zeros(4, 4))
            else:
                values.append(m.fc(first) if step.kind == "fc" else first + second)
        return tuple([m.fc(values[at]) if at % 2 else values[at] + 1 for at in results])

    return example_net(forward)


def example_net(forward: Callable[..., Any]) -> Net:
    """A model of two 4×4 inputs, with a linear layer `fc` and the buffers `a` and `b`."""
    torch.manual_seed(0)
    net = Net(forward, fc=nn.Linear(4, 4), a=torch.randn(4, 4), b=torch.randn(4, 4))
    return net.requires_grad_(False).eval()


def _slice_of_an_intermediate(m: Any, x: Tensor, y: Tensor) -> Tensor:
    h = m.fc(x)
    h[:, :2] = h[:, :2].sigmoid() * 4
    return m.fc(h)


def _into_zeros(m: Any, x: Tensor, y: Tensor) -> Tensor:
    v = torch.zeros(4, 4)
    v[:2] = m.fc(x)[:2]
    return m.fc(v)


def _into_an_input(m: Any, x: Tensor, y: Tensor) -> Tensor:
    x[:2] = m.fc(y)[:2]
    return m.fc(x)


def _read_before_the_write(m: Any, x: Tensor, y: Tensor) -> Tensor:
    v = m.fc(m.a) + x
    m.a.add_(x)
    return v


def _in_a_block(block: str, m: Any, x: Tensor, y: Tensor) -> Tensor:
    with _BLOCKS[block]():
        m.a[:2] = x[:2]
    return m.fc(m.a)


def _through_type_as(m: Any, x: Tensor, y: Tensor) -> Tensor:
    m.a.type_as(x).add_(x)
    return m.fc(m.a)


# Ways of writing in place that stock gets wrong, for `example_net`.
EXAMPLES: dict[str, Callable[..., Tensor]] = {
    "a slice of an intermediate": _slice_of_an_intermediate,
    "a slice of zeros": _into_zeros,
    "a slice of an input": _into_an_input,
    "a buffer read before its write": _read_before_the_write,
    "a buffer under no_grad": partial(_in_a_block, "no_grad"),
    "a buffer under autocast": partial(_in_a_block, "autocast"),
    "a buffer through type_as": _through_type_as,
}


def _reset(model: nn.Module, values: dict[str, Tensor]) -> None:
    for name, buffer in model.named_buffers():
        if name in values:
            buffer.copy_(values[name])


def _three_calls(model: nn.Module, start: dict[str, Tensor] | None, count: int) -> list[Tensor]:
    """The outputs, the inputs and the buffers after each call. `start` resets the buffers."""
    buffers = dict(sorted(model.named_buffers()))
    _reset(model, start or {})
    seen, generator = [], torch.Generator().manual_seed(1)
    for _ in range(3):
        inputs = [torch.randn(4, 4, generator=generator) for _ in range(count)]
        outputs = model(*inputs)
        seen += [x.clone() for x in ([outputs] if isinstance(outputs, Tensor) else outputs)]
        seen += inputs + [x.clone() for name, x in buffers.items() if name in (start or ())]
    return seen


def _agree(expected: list[Tensor], seen: list[Tensor], tolerance: float) -> bool:
    limit = tolerance * max(float(x.abs().max()) for x in expected)
    return len(seen) == len(expected) and all(
        x.shape == y.shape and float((x - y).abs().max()) <= limit
        for x, y in zip(expected, seen, strict=True)
    )


@torch.no_grad()
def is_right(
    net: nn.Module, prepared: Any, flow: Flow, count: int = 2, tolerance: float = 2e-3
) -> bool:
    """Whether the prepared and the converted model follow `net` over three calls."""
    start = {name: value.clone() for name, value in net.named_buffers()}
    reference = copy.deepcopy(net)
    _three_calls(reference, None, count)
    # A buffer that the float model never changes may be frozen.
    start = {k: v for k, v in start.items() if not torch.equal(v, reference.get_buffer(k))}
    expected = _three_calls(reference, start, count)
    _three_calls(prepared, start, count)  # calibrates
    if not _agree(expected, _three_calls(prepared, start, count), tolerance):
        return False
    _reset(prepared, start)
    converted = flow.convert(prepared)
    return _agree(expected, _three_calls(converted, _kept(converted, start), count), tolerance)


def _kept(model: nn.Module, names: Any) -> dict[str, Tensor]:
    """The model's own values of those buffers, so that a change made by convert shows."""
    return {name: value.clone() for name, value in model.named_buffers() if name in names}


def outcomes(seed: int, flows: dict[str, Flow]) -> dict[str, str]:
    """A third of the seeds use QAT. Half annotate every op, and half a random half of them."""
    net, is_qat = build(*random_program(seed)), seed % 3 == 0
    program = export(net, torch.ones(4, 4), torch.zeros(4, 4))
    quantizer = every_op(fine_spec(is_qat), share=[1, 0.5][seed % 2], seed=seed)

    def check(flow: Flow) -> bool:
        return is_right(net, flow.prepare(copy.deepcopy(program), quantizer, is_qat), flow)

    return {side: verdict_or_crash(partial(check, flow)) for side, flow in flows.items()}
