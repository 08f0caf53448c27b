"""Decoders with a cache: a small one of our own, and transformers' in its export wrapper."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

WIDTH, LENGTH, VOCABULARY = 64, 8, 32
FAMILIES = ["llama", "qwen3", "gemma"]


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        for name in ("query", "key", "value", "out"):
            self.add_module(name, nn.Linear(WIDTH, WIDTH))
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self: Any, x: Tensor, past: tuple[Tensor, Tensor] | None) -> Any:
        h = self.norm(x)
        query, keys, values = self.query(h), self.key(h), self.value(h)
        if past is not None:
            keys = torch.cat([past[0], keys], 1)
            values = torch.cat([past[1], values], 1)
        scores = query @ keys.transpose(1, 2) * (1 / math.sqrt(WIDTH))
        if past is None:
            scores = scores + torch.full((LENGTH, LENGTH), -20.0).triu(1)
        x = x + self.out(scores.softmax(-1) @ values + h)
        return x + self.down(self.up(x).relu()), (keys, values)


class Decoder(nn.Module):
    """Without `past` it is a prefill, which has a mask. With it, it joins the cache instead."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList([_Block(), _Block()])

    def forward(self, x: Tensor, past: list[tuple[Tensor, Tensor]] | None = None) -> Any:
        caches = []
        for at, block in enumerate(self.blocks):
            x, cache = block(x, past[at] if past else None)
            caches.append(cache)
        return self.head(x), caches


def with_static_cache(family: str) -> nn.Module:
    """A tiny decoder of this family, in the wrapper with which transformers exports one."""
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = hf.AutoConfig.for_model(family, pad_token_id=0, **sizes, **heads)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config = hf.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": LENGTH},
    )
    return hf.TorchExportableModuleWithStaticCache(model).eval()


def token_steps(sequences: int) -> list[dict[str, Tensor]]:
    """The keywords of that wrapper's calls, one token at a time."""
    tokens = torch.randint(VOCABULARY, (sequences * LENGTH, 1, 1), generator=torch.manual_seed(0))
    positions = torch.arange(LENGTH).repeat(sequences)[:, None]
    return [{"input_ids": x, "cache_position": at} for x, at in zip(tokens, positions, strict=True)]
