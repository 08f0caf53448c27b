"""Hold `calibrate` to stock with a plain loop, on inputs that neither has seen."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.backends.quantizers import BACKENDS
from harness.judges.sides import OURS, STOCK, snr
from harness.models.architectures import batch_for, tiny
from harness.models.small import Net
from torchao_pt2e_fix import calibrate

MARGIN = 1.0  # dB
_IN_FLOAT = 130.0  # dB. Only a model that computes in float comes so close.
QUANTIZERS = ["xnnpack", "ethos-u", "qualcomm-8a8w"]
_SEEN, _UNSEEN = range(4), range(4, 12)


class Subject(NamedTuple):
    name: str
    net: nn.Module
    batch: Callable[[int], tuple[Tensor, ...]]  # by seed


def architecture(name: str, attention: str = "eager") -> Subject:
    return Subject(name, tiny(name, attention), partial(batch_for, name))


def random_softmax(seed: int) -> Subject:
    """Data at any offset and scale, with or without a second operand and a mask of any depth."""
    rng = random.Random(seed)
    scale = 10 ** rng.uniform(-1, 3)
    offset = rng.choice([0, -1, -1, 1]) * 10 ** rng.uniform(0, 4)
    by_row = rng.choice([0, 0, 1]) * 10 ** rng.uniform(0, 3)
    depth = rng.choice([None, None, -30.0, -100.0, -200.0, -1e4, -1e9, -math.inf])
    way, size = rng.choice(["prior", "product", "alibi", "filled"]), rng.choice([8, 32])
    hidden = torch.ones(size, size, dtype=torch.bool).triu(1)

    def step(m: Any, x: Tensor, data: Tensor) -> Tensor:
        scores = data * -100.0 if way == "product" else m.fc(x) + data
        if way == "alibi":
            scores = scores + m.slope
        if depth is not None:
            scores = scores.masked_fill(m.hidden, depth) if way == "filled" else scores + m.mask
        return scores.softmax(-1)

    def batch(seed: int) -> tuple[Tensor, ...]:
        randn = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
        data = randn(2, size, size) * scale + offset + randn(2, size, 1) * by_row
        return randn(2, size, size), data / -100 if way == "product" else data

    torch.manual_seed(seed)
    slope, mask = torch.arange(1.0 - size, 1) * rng.uniform(0, 8), hidden * 0.0
    mask = mask.masked_fill(hidden, depth or 0)
    net = Net(step, fc=nn.Linear(size, size), hidden=hidden, mask=mask, slope=slope)
    name = f"{way}, randn * {scale:.3g} + {offset:.3g}, rows ± {by_row:.3g}, mask {depth}"
    return Subject(name, net, batch)


@torch.no_grad()
def decibels(subject: Subject, backend: str, is_ours: bool, **settings: bool) -> float:
    flow, batches = OURS if is_ours else STOCK, map(subject.batch, _SEEN)
    exported = BACKENDS[backend].export(subject.net, subject.batch(0))
    model = flow.prepare(exported, BACKENDS[backend].quantizer())
    if is_ours:
        calibrate(model, batches, **settings)
    else:
        for batch in batches:
            model(*batch)
    sides = subject.net, flow.convert(model)
    figure = snr(*(torch.cat([x(*subject.batch(seed)) for seed in _UNSEEN]) for x in sides))
    return -math.inf if math.isnan(figure) else figure


class Outcome(NamedTuple):
    loop: float | None  # None if stock fails
    ours: float | None
    error: str = ""  # of ours

    @property
    def fault(self) -> str:
        """Under 0 dB a model is worse than all zeros, and its figure is chance."""
        if self.loop is None or self.loop <= 0:
            return ""
        if self.ours is None:
            return f"refused, where the loop has {self.loop:.1f} dB: {self.error}"
        if self.ours > _IN_FLOAT > self.loop:
            return f"nothing is quantized: {self.ours:.0f} dB, and {self.loop:.1f} with a loop"
        is_worse = self.ours < self.loop - MARGIN
        return f"{self.ours:.1f} dB, and {self.loop:.1f} with a loop" if is_worse else ""


def compare(subject: Subject, backend: str) -> Outcome:
    figures: list[float | None] = []
    failure = ""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for is_ours in (False, True):
            try:
                figures.append(decibels(subject, backend, is_ours))
            except Exception as error:
                figures.append(None)
                failure = repr(error)[:300] if is_ours else ""
    return Outcome(figures[0], figures[1], failure)
