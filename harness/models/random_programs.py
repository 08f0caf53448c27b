"""Seeded random programs that mix ordinary ops, norms and in-place writes.

Their values have very different sizes side by side, in float32, float64 and float16. Every tensor
has one shape, so that each output can be cut into the parts that the writes cover.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.models.random_norms import with_statistics
from harness.models.small import Net

SHAPE = (2, 4, 8, 8)
INPUT, BUFFER = 0, 1  # the first two values

_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "linear": lambda: nn.Linear(8, 8),
    "conv": lambda: nn.Conv2d(4, 4, 1),
    "conv_norm": lambda: nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)),
    "norm": lambda: nn.BatchNorm2d(4),
}
_OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda a, b: a.relu(),
    "sigmoid": lambda a, b: a.sigmoid(),
    "softmax": lambda a, b: a.softmax(-1),
    "pool": lambda a, b: nn.functional.max_pool2d(a, (3, 1), 1, (1, 0)),
    "view": lambda a, b: a.view(8, 8, 8).view(SHAPE),
    "clone": lambda a, b: a.clone(),
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "zeros": lambda a, b: torch.zeros(SHAPE),
    "double": lambda a, b: a.double(),
    "half": lambda a, b: a.half(),
}
_PARTS: dict[str, Callable[[Tensor], Tensor]] = {
    "all": lambda a: a,
    "column": lambda a: a[..., 0],
    "left": lambda a: a[..., :2],
    "middle": lambda a: a[..., 2:4],
    "strided": lambda a: a[..., ::4],
    "channel": lambda a: a[:, 1],
    "channels": lambda a: a[:, :2],
    "transposed": lambda a: a.transpose(2, 3)[:, :, 6:],
}
# The new value of a part, from its old one and the same part of another tensor.
_VALUES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mask": lambda part, other: torch.full_like(part, -1e4),
    "fill": lambda part, other: torch.full_like(part, -20),
    "zero": lambda part, other: torch.zeros_like(part),
    "copy": lambda part, other: other * 2,
    "enlarge": lambda part, other: part * 640,
    "shrink": lambda part, other: part * 0.01,
    "exp": lambda part, other: part.clamp(max=4).exp(),
    "increase": lambda part, other: part + other * 30,
    "relu_": lambda part, other: part.relu(),
    "bernoulli": lambda part, other: torch.bernoulli(part, 0.5),
}
# The others are assigned.
_IN_PLACE: dict[str, Callable[[Tensor, Tensor], object]] = {
    "mask": lambda part, other: part.fill_(-1e4),
    "fill": lambda part, other: part.fill_(-20),
    "zero": lambda part, other: part.zero_(),
    "shrink": lambda part, other: part.mul_(0.01),
    "increase": lambda part, other: part.add_(other * 30),
    "relu_": lambda part, other: part.relu_(),
    "bernoulli": lambda part, other: part.bernoulli_(),
}


class Step(NamedTuple):
    """Each step but a write adds a value. `first` and `second` are earlier values."""

    kind: str
    first: int
    second: int
    part: str = "all"


class Program(NamedTuple):
    steps: list[Step]
    results: list[int]
    dtype: torch.dtype = torch.float32

    @property
    def has_norms(self) -> bool:
        return any("norm" in step.kind for step in self.steps)

    @property
    def is_random(self) -> bool:
        return any(step.kind == "bernoulli" for step in self.steps)

    @property
    def written_state(self) -> list[int]:
        """The input and the buffer, if the program writes to them."""
        written = {step.first for step in self.steps if step.kind in _VALUES}
        return [value for value in (INPUT, BUFFER) if value in written]


def random_program(seed: int) -> Program:
    """A layer, and then 2 to 6 steps, of which at least one writes."""
    rng, count = random.Random(seed), 3
    steps, length = [Step(rng.choice(["linear", "conv"]), INPUT, INPUT)], rng.randint(3, 7)
    while len(steps) < length or not any(step.kind in _VALUES for step in steps):
        first = rng.choices([count - 1, rng.randrange(count)], [4, 1])[0]
        kinds = rng.choices([[*_LAYERS, "linear"], [*_OPS], [*_VALUES]], [2, 4, 4])[0]
        steps.append(Step(rng.choice(kinds), first, rng.randrange(count), rng.choice([*_PARTS])))
        count += steps[-1].kind not in _VALUES
    dtype = rng.choices([torch.float32, torch.float64, torch.float16], [18, 1, 1])[0]
    return Program(steps, sorted({count - 1, rng.randrange(2, count)}), dtype)


@torch.library.custom_op("harness::written", mutates_args=())
def _written(tensor: Tensor, value: Tensor, part: str) -> Tensor:
    """A copy with `value` in that part. No quantizer knows this op, so it stays in float."""
    result = tensor.clone()
    _PARTS[part](result).copy_(value)
    return result


_written.register_fake(lambda first, *_: torch.empty_like(first))


@torch.library.custom_op("harness::unknown", mutates_args=())
def _unknown(tensor: Tensor, x: Tensor) -> Tensor:
    """A copy that seems to depend on `x`. No pass may fold a written buffer into a constant."""
    return tensor.clone()


_unknown.register_fake(lambda first, *_: torch.empty_like(first))


def build(program: Program, in_place: bool = True) -> Net:
    """Unless `in_place`, an opaque op puts each new value in a copy, and state is returned."""

    def forward(m: Any, x: Tensor) -> tuple[Tensor, ...]:
        values, memory = [x, m.state], [INPUT, BUFFER]
        if not in_place and BUFFER in program.written_state:
            values[BUFFER] = _unknown(m.state, x)
        for at, step in enumerate(program.steps):
            first, second = values[step.first], values[step.second]
            if step.kind in _VALUES:
                part, other = map(_PARTS[step.part], (first, second))
            if step.kind in _IN_PLACE and in_place:
                _IN_PLACE[step.kind](part, other)
            elif step.kind in _VALUES and in_place:
                part.copy_(_VALUES[step.kind](part, other))
            elif step.kind in _VALUES:
                new = _written(first, _VALUES[step.kind](part, other), step.part)
                same = [memory[step.first] == other for other in memory]
                values = [
                    new if is_same else old for is_same, old in zip(same, values, strict=True)
                ]
            elif step.kind in _OPS:
                values.append(_OPS[step.kind](first, second))
            else:
                cast = first if first.dtype == program.dtype else first.to(program.dtype)
                values.append(getattr(m, f"layer{at}")(cast))
            if len(memory) < len(values):
                is_view = step.kind == "view" or values[-1] is first
                memory.append(memory[step.first] if is_view else len(memory))
        state = [] if in_place else program.written_state
        return tuple([values[at] for at in (*program.results, *state)])

    torch.manual_seed(0)
    kinds = enumerate(step.kind for step in program.steps)
    layers = {f"layer{at}": _LAYERS[kind]() for at, kind in kinds if kind in _LAYERS}
    net = Net(forward, **layers, state=torch.randn(SHAPE))
    with_statistics(net)
    return net.to(program.dtype)


def parts_of(program: Program) -> list[Tensor]:
    """A mask for each set of places that the same writes cover. One may be covered by none."""
    labels = torch.zeros(SHAPE, dtype=torch.int64)
    for at, step in enumerate(program.steps):
        if step.kind in _VALUES:
            _PARTS[step.part](labels).add_(2**at)
    return [labels == label for label in labels.unique()]
