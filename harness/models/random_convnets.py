"""Seeded random convnets with fused activations, residuals, pools and concatenations."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.models.random_norms import with_statistics
from harness.models.small import Net, image

_ACTIVATIONS: list[Callable[[], nn.Module]] = [
    nn.ReLU,
    lambda: nn.ReLU(inplace=True),
    nn.ReLU6,
    nn.Identity,
]
# Each takes a new layer's result and an earlier tensor, and keeps the channels and the size.
_JOINS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "none": lambda new, old: new,
    "residual": lambda new, old: (new + old).relu(),
    "product": lambda new, old: new * old,
    "cat": lambda new, old: torch.cat([new, old], 1)[:, 2:6],
    "pool": lambda new, old: functional.max_pool2d(new, 3, 1, 1),
    "pool and cat": lambda new, old: torch.cat([old, functional.avg_pool2d(new, 3, 1, 1)], 1)[
        :, 2:6
    ],
    "pad": lambda new, old: functional.pad(new[..., 1:], (0, 1), value=-1.0),
}


def random_convnet(seed: int) -> Net:
    """2 to 4 blocks of a conv, perhaps a norm, an activation and a join, and perhaps a linear."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    blocks, joins = nn.ModuleList(), []
    for at in range(rng.randint(2, 4)):
        size, norms = rng.choice([1, 3]), [nn.BatchNorm2d(4)] * rng.randint(0, 1)
        conv = nn.Conv2d(4, 4, size, padding=size // 2)
        blocks.append(nn.Sequential(conv, *norms, rng.choice(_ACTIVATIONS)()))
        joins.append((rng.choice([*_JOINS]), rng.randint(0, at)))
    head = rng.choice([nn.Identity(), nn.Sequential(nn.Flatten(), nn.Linear(256, 32), nn.ReLU())])

    def step(m: Any, x: Tensor) -> Tensor:
        values = [x]
        for block, (join, earlier) in zip(m.blocks, joins, strict=True):
            values.append(_JOINS[join](block(values[-1]), values[earlier]))
        return m.head(values[-1])

    net = Net(step, blocks=blocks, head=head)
    with_statistics(net)
    return net.eval()


def images() -> list[Tensor]:
    return [image(seed, size=8) for seed in range(4)]
