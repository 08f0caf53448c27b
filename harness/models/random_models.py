"""Seeded random models of ordinary ops. A model is a list of steps, so that it can shrink."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from harness.models.small import Net

Step = tuple[str, tuple[int, ...]]  # an op and its operands; 0 and 1 are the model's inputs

# Every op gives a 1×4×4×4 tensor, so any result can be any operand.
_OPS: dict[str, tuple[int, Callable[..., torch.Tensor]]] = {
    "conv": (1, lambda layer, a: layer(a)),
    "linear": (1, lambda layer, a: layer(a)),
    "relu": (1, lambda _, a: a.relu()),
    "max_pool": (1, lambda _, a: nn.functional.max_pool2d(a, 3, 1, 1)),
    "avg_pool": (1, lambda _, a: nn.functional.avg_pool2d(a, 3, 1, 1)),
    "permute": (1, lambda _, a: a.permute(0, 1, 3, 2)),
    "reshape": (1, lambda _, a: a.reshape(1, 16, 4).reshape(1, 4, 4, 4)),
    "cat": (2, lambda _, a, b: (torch.cat([a, b], 1) / 2)[:, 2:6]),
    "cat3": (3, lambda _, a, b, c: torch.cat([a, b, c]).mean(0, keepdim=True)),
    "sub": (2, lambda _, a, b: torch.sub(a, b, alpha=0.5)),
    "matmul": (2, lambda _, a, b: a @ b),
    "maximum": (2, lambda _, a, b: torch.maximum(a, b)),
    "stack": (2, lambda _, a, b: torch.stack([a, b]).mean(0)),
    "add": (2, lambda _, a, b: a + b),
    "mul": (2, lambda _, a, b: a * b),
    "minimum": (2, lambda _, a, b: torch.minimum(a, b)),
    "where": (2, lambda _, a, b: torch.where(b > 0, a, b)),
}
_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "conv": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "linear": lambda: nn.Linear(4, 4),
}


def random_steps(seed: int) -> list[Step]:
    """3 to 8 ops. Operands come from the last three values, and may repeat."""
    rng = random.Random(seed)
    names = rng.choices([*_OPS, "conv", "cat"], k=rng.randint(3, 8))
    return [
        (name, tuple(rng.choices(range(max(0, at - 1), at + 2), k=_OPS[name][0])))
        for at, name in enumerate(names)
    ]


def build(steps: list[Step], embeds: bool = False) -> Net:
    """A model of two inputs that returns each result that no op uses.

    If it `embeds`, an embedding of fixed tokens is added to its first input.
    """
    used = {operand for _, operands in steps for operand in operands}
    outputs = [at for at in range(2, len(steps) + 2) if at not in used]

    def forward(m: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = list(inputs)
        if embeds:
            values[0] = values[0] + m.table(m.tokens)
        for at, (name, operands) in enumerate(steps):
            layer = getattr(m, f"layer{at}") if name in _LAYERS else None
            values.append(_OPS[name][1](layer, *[values[operand] for operand in operands]))
        return tuple([values[at] for at in outputs])

    torch.manual_seed(0)
    layers = {f"layer{at}": _LAYERS[n]() for at, (n, _) in enumerate(steps) if n in _LAYERS}
    table = {"table": nn.Embedding(9, 4), "tokens": torch.randint(9, (1, 4, 4))} if embeds else {}
    return Net(forward, **layers, **table).eval()


def _without_one(steps: list[Step]) -> Iterator[list[Step]]:
    """Each list with one step left out. Its first operand stands in for its result."""
    for gone, (_, (stand_in, *_)) in enumerate(steps if len(steps) > 1 else (), start=2):
        yield [
            (name, tuple(stand_in if x == gone else x - (x > gone) for x in operands))
            for at, (name, operands) in enumerate(steps, start=2)
            if at != gone
        ]


def shrink(steps: list[Step], fails: Callable[[list[Step]], bool]) -> list[Step]:
    while smaller := next(filter(fails, _without_one(steps)), None):
        steps = smaller
    return steps
