"""The small models on which `benchmarks.matrix` tries every call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from harness.models.decoders import LENGTH, with_static_cache
from harness.models.random_norms import with_statistics
from harness.models.small import Net


def _convnet(m: Any, x: Tensor) -> Tensor:
    h = m.first(x)
    h = (m.second(h) + h).relu()
    return m.last(torch.cat([m.third(h).relu(), m.side(h)], 1))


def _encoder(m: Any, x: Tensor) -> Tensor:
    weights = (m.first(x) @ m.side(x).transpose(1, 2) * 0.25).softmax(-1)
    h = m.norm(x + weights @ m.third(x))
    return m.last(m.second(h).relu())


def _with_state(m: Any, x: Tensor) -> Tensor:
    h = m.first(x) + m.state * 0.5
    m.state.copy_(h.detach())
    return m.last(m.second(h).relu())


def _streaming(m: Any, x: Tensor) -> Tensor:
    window = torch.cat([m.state[:, 4:], x], 1)
    m.state.copy_(window)
    return m.last(m.second(m.first(window)).relu())


def _pooled(m: Any, x: Tensor) -> Tensor:
    return m.last(nn.functional.max_pool2d(m.norm(m.second(x)), 2, 2).relu())


def _prefill(m: Any, x: Tensor) -> Tensor:
    return m.decoder(inputs_embeds=x, cache_position=torch.arange(LENGTH))


def small_model(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """With the shape of its input. All but the decoder have layers named `second` and `last`."""
    torch.manual_seed(0)
    if name == "convnet":
        first = nn.Sequential(
            nn.Conv2d(4, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
        )
        convs = {x: nn.Conv2d(8, 8, 3, padding=1) for x in ("second", "third", "side")}
        return with_statistics(
            Net(_convnet, first=first, last=nn.Conv2d(16, 4, 1), **convs)
        ).eval(), (2, 4, 8, 8)
    if name == "decoder":
        return Net(_prefill, decoder=with_static_cache("llama")), (1, LENGTH, 32)
    if name == "pooled":
        parts = {"second": nn.Conv2d(4, 8, 3), "last": nn.Conv2d(8, 8, 1)}
        return Net(_pooled, norm=nn.GroupNorm(2, 8), **parts).eval(), (2, 4, 10, 10)
    linears = {x: nn.Linear(16, 16) for x in ("first", "second", "last")}
    if name == "encoder":
        others = {"side": nn.Linear(16, 16), "third": nn.Linear(16, 16), "norm": nn.LayerNorm(16)}
        return Net(_encoder, **linears, **others).eval(), (2, 8, 16)
    if name == "streaming":
        return Net(_streaming, **linears, state=torch.zeros(16, 16)).eval(), (16, 4)
    return Net(_with_state, **linears, state=torch.zeros(16, 16)).eval(), (16, 16)


# These are only calibrated and lowered, since the other calls add nothing.
ONLY_SHIPPED = ["streaming", "pooled", "decoder"]
MODELS = ["convnet", "encoder", "state", *ONLY_SHIPPED]
