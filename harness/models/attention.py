"""One attention block, masked in each of the ways that models use."""

from __future__ import annotations

import torch
from torch import Tensor, nn

TOKENS, WIDTH = 16, 32
WAYS = ["added constant", "added input", "masked_fill", "where", "product", "scaled after"]


class Attention(nn.Module):
    """It takes the tokens, and a mask that `batch` makes for its way."""

    def __init__(self, way: str, value: float) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.way, self.value = way, value
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.register_buffer("causal", torch.full((TOKENS, TOKENS), value).triu(1))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        scores = self.q(x) @ self.k(x).transpose(1, 2)
        if self.way == "scaled after":
            return self.out(((scores + mask) * 0.25).softmax(-1) @ self.v(x))
        scores = scores * 0.25
        if self.way == "added constant":
            scores = scores + self.causal
        elif self.way == "added input":
            scores = scores + mask
        elif self.way == "masked_fill":
            scores = scores.masked_fill(mask, self.value)
        elif self.way == "where":
            scores = torch.where(mask, self.value, scores)
        else:
            scores = scores + mask * self.value
        return self.out(scores.softmax(-1) @ self.v(x))

    def batch(self, seed: int, empty_row: bool = False) -> tuple[Tensor, Tensor]:
        x = torch.randn(4, TOKENS, WIDTH, generator=torch.Generator().manual_seed(seed)) * 1.5
        hidden = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
        hidden[0] |= empty_row
        if self.way in ("masked_fill", "where", "added constant"):
            return x, hidden
        return x, hidden * 1.0 if self.way == "product" else torch.where(hidden, self.value, 0.0)
