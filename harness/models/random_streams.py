"""Seeded programs around a residual stream, whose ops may or may not commute with a rotation.

The tokens are as many as the channels, so a mistaken axis gives a wrong result and no error. The
blocks are wide, so that a few borders do not make `equalize` leave the stream.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.models.small import Net

WIDTH = 12
Step = Callable[[Any, Tensor], Tensor]  # It takes the model and the stream, and returns the stream.


class WrittenOutNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Block(nn.Module):
    def __init__(
        self, norm: nn.Module, width: int = WIDTH, bias: bool = True, hidden: int = 32 * WIDTH
    ) -> None:
        super().__init__()
        self.norm = norm
        self.gate = nn.Linear(width, hidden, bias=bias)
        self.up = nn.Linear(width, hidden, bias=bias)
        self.down = nn.Linear(hidden, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        return self.down(F.silu(self.gate(h)) * self.up(h))


def with_random_norms(model: nn.Module) -> nn.Module:
    """Draw every vector anew. Gains of one and biases of zero would hide most mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) / 2)
    return model


def _written_through_a_view(m: Any, x: Tensor) -> Tensor:
    x = x.clone()
    x[..., :2] = 0
    return x


def _in_a_block(m: Any, x: Tensor) -> Tensor:
    with torch.enable_grad():
        return x + m.fc(x)


def _with_state(m: Any, x: Tensor) -> Tensor:
    m.state.mul_(0.5).add_(x.detach())
    return x + m.state


STEPS: list[Step] = [
    lambda m, x: x + m.first(x),
    lambda m, x: x + m.second(x),
    lambda m, x: x.clone().add_(m.second(x)),
    lambda m, x: torch.sub(x, m.first(x), alpha=0.5),
    lambda m, x: x + m.second(x) * m.vector,
    lambda m, x: x + m.fc(x),
    lambda m, x: x + m.fc(m.first.norm(x)),
    lambda m, x: x + m.fc(m.second.norm(x) * 2),
    lambda m, x: x + m.fc(m.second.norm(x).mT),
    lambda m, x: x + m.fc(m.first.norm(x).mean(1, keepdim=True)),
    lambda m, x: x + F.linear(m.second.norm(x), m.fc.weight.T),
    lambda m, x: x + F.linear(m.first.norm(x), m.table.weight),
    lambda m, x: x + m.fc(x.mT).mT,
    lambda m, x: x + m.conv(x.mT).mT,
    lambda m, x: x + m.conv(x),
    lambda m, x: x + m.first(x.mT),
    lambda m, x: x + torch.addmm(m.vector, x.flatten(0, 1), m.fc.weight).view_as(x),
    lambda m, x: x + m.first.norm(x),
    lambda m, x: m.second.norm(x),
    lambda m, x: x + m.vector,
    lambda m, x: x + m.vector[:, None],
    lambda m, x: x + m.table.weight,
    lambda m, x: x * m.vector,
    lambda m, x: x * m.vector[:, None],
    lambda m, x: (1 - x) / 3,
    lambda m, x: 1 / (x * x + 1),
    lambda m, x: x * x[..., :1].sigmoid(),
    lambda m, x: x + x[..., 3, None],
    lambda m, x: x - x.mean(-1, keepdim=True),
    lambda m, x: x - x.mean(1, keepdim=True) / 2,
    lambda m, x: x + x.sum() / 1000,
    lambda m, x: x + x.mT,
    lambda m, x: x.mT.contiguous(),
    lambda m, x: x.flip(1) + x.roll(1, 1),
    lambda m, x: x.roll(1, -1),
    lambda m, x: x.roll(1),
    lambda m, x: torch.cat([x[:, 4:], x[:, :4]], 1),
    lambda m, x: torch.cat([x[..., 4:], x[..., :4]], -1),
    lambda m, x: torch.cat([m.vector.expand(2, 1, -1), x[:, 1:]], 1),
    lambda m, x: x.reshape(2, 3, 4, WIDTH).transpose(1, 2).reshape(x.shape),
    lambda m, x: x.reshape(2, WIDTH, 3, 4).transpose(2, 3).reshape(x.shape),
    lambda m, x: x.relu(),
    lambda m, x: x.double().float(),
    lambda m, x: F.dropout(x, training=False),
    lambda m, x: F.layer_norm(x, (WIDTH, WIDTH)),
    lambda m, x: x + m.fc(F.layer_norm(x, (WIDTH,), x[0, 0])),
    _written_through_a_view,
    _in_a_block,
    _with_state,
]


def random_stream(seed: int) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    draw = random.Random(seed)
    steps = [*STEPS[:2], *draw.choices(STEPS, k=draw.randint(1, 4))]
    draw.shuffle(steps)
    return stream_of(steps, seed)


def stream_of(steps: list[Step], seed: int) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """Return a program of these steps, and its inputs. It may return any of its tensors, too."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    returned = draw.randrange(3 * len(steps))
    embeds = draw.random() < 0.5

    def forward(m: Any, x: Tensor, tokens: Tensor) -> list[Tensor]:
        tensors = [m.table(tokens) if embeds else x]
        for step in steps:
            tensors.append(step(m, tensors[-1]))
        return [m.head(m.last(tensors[-1])), *tensors[returned : returned + 1]]

    def norm() -> nn.Module:
        return draw.choice([nn.LayerNorm, nn.LayerNorm, nn.RMSNorm, WrittenOutNorm])(WIDTH)

    table = nn.Embedding(WIDTH, WIDTH)
    head = nn.Linear(WIDTH, WIDTH, bias=False)
    if draw.random() < 0.5:
        head.weight = table.weight
    net = Net(
        forward,
        table=table,
        head=head,
        last=norm(),
        first=Block(norm()),
        second=Block(norm(), bias=False),
        fc=nn.Linear(WIDTH, WIDTH),
        conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
        vector=torch.randn(WIDTH),
        state=torch.zeros(2, WIDTH, WIDTH),
    )
    inputs = torch.randn(2, WIDTH, WIDTH), torch.randint(WIDTH, (2, WIDTH))
    return with_random_norms(net).eval(), inputs
