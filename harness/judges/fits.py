"""Try both fits on data as people have them, and judge them on fresh data of the same kind."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from harness.backends.quantizers import BACKENDS
from harness.judges.sides import snr
from torchao_pt2e_fix import calibrate, convert_pt2e, fit_ranges, prepare_pt2e
from torchao_pt2e_fix.fitting import ranges
from torchao_pt2e_fix.observing.copying import copy_model

WIDTH = 32
MOST_LOSS = 1.0  # dB
WORTH_KEEPING = 3.0  # dB
Draw = Callable[[], Tensor]  # gives the samples of one data set, in their order


def _centres(count: int) -> Tensor:
    return torch.randn(count, WIDTH) * 2


def _sorted(count: int) -> Draw:
    """Four classes, one after the other. The last is three times as loud."""
    means = _centres(4).repeat_interleave(count // 4, 0) / 2
    sizes = torch.tensor([1.0, 1, 1, 3]).repeat_interleave(count // 4)[:, None]
    return lambda: (means + torch.randn(count, WIDTH)) * sizes


def _clustered() -> Draw:
    centres = _centres(5)
    return lambda: centres[torch.randint(5, (80,))] + torch.randn(80, WIDTH) * 0.3


def _repeated() -> Draw:
    return lambda: torch.randn(24, WIDTH).repeat(4, 1)


def _rare_and_loud() -> Draw:
    """Two of 64 samples are alike, and six times as loud as the others."""
    loud = torch.randn(WIDTH)

    def draw() -> Tensor:
        samples = torch.randn(64, WIDTH)
        samples[torch.randperm(64)[:2]] = (loud + torch.randn(2, WIDTH) * 0.1) * 6
        return samples

    return draw


# Each with its batch size.
DATA: dict[str, tuple[Callable[[], Draw], int]] = {
    "sorted": (lambda: _sorted(96), 4),
    "clustered": (_clustered, 4),
    "repeated": (_repeated, 4),
    "rare and loud": (_rare_and_loud, 1),
    "more batches than steps": (lambda: _sorted(400), 1),
}


class Gains(NamedTuple):
    """In dB, on fresh data."""

    ranges: float
    ranges_found: float  # of the fitted ranges, whether or not they were kept
    weights: float
    loses_on_its_batches: bool

    @property
    def is_worth_keeping(self) -> bool:
        """Ranges that lose on all the user's samples together must never be kept."""
        return self.ranges_found >= WORTH_KEEPING and not self.loses_on_its_batches

    @property
    def was_missed(self) -> bool:
        return self.is_worth_keeping and self.ranges != self.ranges_found


def _mlp(seed: int) -> nn.Module:
    """Every other one has large hidden channels that count for little, and so much to gain."""
    first, last = nn.Linear(WIDTH, 64), nn.Linear(64, 8)
    if seed % 2:
        first.weight.data[:2] *= 30
        last.weight.data[:, :2] /= 300
    return nn.Sequential(first, nn.GELU() if seed % 4 == 3 else nn.ReLU(), last).eval()


@torch.no_grad()
def gains_on(kind: str, seed: int) -> Gains:
    torch.manual_seed(seed)
    make, size = DATA[kind]
    net, draw, backend = _mlp(seed), make(), BACKENDS["xnnpack"]
    batches = list(draw().split(size))
    fresh = torch.cat([draw() for _ in range(8)])
    prepared = prepare_pt2e(backend.export(net, (batches[0],)), backend.quantizer())
    calibrate(prepared, batches)

    def figure(
        model: torch.fx.GraphModule, fit_weights: list[Tensor] | None = None, data: Tensor = fresh
    ) -> float:
        return snr(net(data), convert_pt2e(copy_model(model), fit_weights=fit_weights)(data))

    plain = figure(prepared)
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        with mock.patch.object(ranges, "_judged", wraps=ranges._judged) as judged:
            fitted = fit_ranges(copy_model(prepared), batches)
        ranges.apply_ranges(found := copy_model(prepared), judged.call_args.args[0])
        given = torch.cat(batches)
        return Gains(
            ranges=figure(fitted) - plain,
            ranges_found=figure(found) - plain,
            weights=figure(prepared, batches) - plain,
            loses_on_its_batches=figure(found, data=given) < figure(prepared, data=given),
        )
