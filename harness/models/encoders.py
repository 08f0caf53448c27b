"""A pretrained sentence encoder, from the Hugging Face Hub."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness.models.small import Net

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
Batch = tuple[Tensor, ...]


def sentence_encoder(sentences: Sequence[str], size: int = 4) -> tuple[nn.Module, list[Batch]]:
    """One vector a sentence, the mean over its tokens, and the sentences in batches."""
    import transformers

    def step(m: Any, tokens: Tensor, mask: Tensor) -> Tensor:
        weights = mask[..., None].float()
        return (m.body(tokens, mask).last_hidden_state * weights).sum(1) / weights.sum(1)

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MINILM)
    encoded = tokenizer(list(sentences), padding=True, return_tensors="pt")
    batches = zip(encoded.input_ids.split(size), encoded.attention_mask.split(size), strict=True)
    return Net(step, body=transformers.AutoModel.from_pretrained(MINILM)).eval(), list(batches)


@torch.no_grad()
def cosine_to(net: nn.Module, batches: Sequence[Batch]) -> Callable[[Callable[..., Tensor]], float]:
    """A score: the mean cosine between a model's vectors and those of `net`."""
    expected = torch.cat([net(*batch) for batch in batches])

    def score(model: Callable[..., Tensor]) -> float:
        given = torch.cat([model(*batch) for batch in batches])
        return float(torch.cosine_similarity(given, expected).mean())

    return score
