"""Time `prepare_pt2e` on models whose cost a new rule could make depend on their tensors' sizes."""

from __future__ import annotations

import math
import time
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.backends.quantizers import BACKENDS
from harness.judges.sides import Flow
from harness.models.small import Net

_ENOUGH_SECONDS, _MOST_RUNS = 3, 5


def _u_net(m: Any, x: Tensor) -> Tensor:
    top = m.convs[1](m.convs[0](x).relu()).relu()
    low = m.convs[3](m.convs[2](functional.max_pool2d(top, 2)).relu()).relu()
    up = functional.interpolate(m.convs[5](m.convs[4](low).relu()).relu(), scale_factor=2)
    return m.convs[7](m.convs[6](torch.cat([up, top], 1)).relu())


def u_net(pixels: int) -> tuple[nn.Module, Tensor]:
    sizes = [(3, 32), *[(32, 32)] * 5, (64, 32), (32, 2)]
    convs = nn.ModuleList(nn.Conv2d(*each, 3, padding=1) for each in sizes)
    return Net(_u_net, convs=convs).eval(), torch.randn(1, 3, pixels, pixels)


def deep_convnet(blocks: int) -> tuple[nn.Module, Tensor]:
    def block() -> nn.Module:
        return nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(1))

    return nn.Sequential(*(block() for _ in range(blocks))).eval(), torch.randn(1, 8, 8, 8)


WORKLOADS = {"U-Net at 768²": lambda: u_net(768), "40 conv blocks": lambda: deep_convnet(40)}
QUANTIZERS = ["ethos-u", "cortex-m", "cadence-fused", "xnnpack"]


def seconds_to_prepare(workload: str, name: str, flow: Flow) -> float:
    """The least CPU time of a few runs, with the quantizer's own time in it."""
    (net, x), backend = WORKLOADS[workload](), BACKENDS[name]
    least, spent = math.inf, 0.0
    for _ in range(_MOST_RUNS):
        exported, quantizer = backend.export(net, backend.laid_out((x,))), backend.quantizer()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            start = time.process_time()
            flow.prepare(exported, quantizer)
        seconds = time.process_time() - start
        least, spent = min(least, seconds), spent + seconds
        if spent > _ENOUGH_SECONDS and least < spent:
            break
    return least


def is_too_slow(ours: float, others: list[float]) -> bool:
    """Times move by a third between runs, and short ones by more."""
    return ours > 1.5 * min(others) + 0.25
