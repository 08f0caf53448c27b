"""Tiny `transformers` models with seeded weights, and padded batches for them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from harness.models.small import Net

_BERT = dict(
    hidden_size=32, intermediate_size=64, num_attention_heads=2, num_hidden_layers=2, vocab_size=96
)
_LLAMA = {**_BERT, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
_GPT = dict(n_embd=32, n_head=2, n_layer=2, vocab_size=96)
_BART = {
    **{
        f"{side}_{key}": 2
        for side in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    },
    **dict(d_model=32, encoder_ffn_dim=64, decoder_ffn_dim=64, vocab_size=96, pad_token_id=1),
}
_T5 = dict(d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2, vocab_size=96)
_VIT = {**_BERT, "image_size": 32, "patch_size": 8}

# By `model_type`: what it takes, and the sizes in its config.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "bert": ("text", _BERT),
    "roberta": ("text", _BERT),
    "albert": ("text", {**_BERT, "embedding_size": 16}),
    "electra": ("text", {**_BERT, "embedding_size": 16}),
    "mpnet": ("text", _BERT),
    "deberta-v2": ("text", _BERT),
    "roformer": ("text", _BERT),
    "distilbert": ("text", dict(dim=32, hidden_dim=64, n_heads=2, n_layers=2, vocab_size=96)),
    "gpt2": ("text", _GPT),
    "gptj": ("text", {**_GPT, "rotary_dim": 8}),
    "gpt_neox": ("text", _BERT),
    "bloom": ("text", dict(hidden_size=32, n_head=2, n_layer=2, vocab_size=96)),
    "opt": ("text", {**_BERT, "ffn_dim": 64, "word_embed_proj_dim": 32}),
    "phi": ("text", _BERT),
    "llama": ("text", _LLAMA),
    "mistral": ("text", {**_LLAMA, "sliding_window": 6}),
    "qwen2": ("text", _LLAMA),
    "qwen3": ("text", _LLAMA),
    "gemma": ("text", _LLAMA),
    "gemma2": ("text", _LLAMA),
    "t5": ("two texts", _T5),
    "bart": ("two texts", _BART),
    "whisper": ("speech", {**_BART, "num_mel_bins": 8, "max_source_positions": 12}),
    "vit": ("image", _VIT),
    "dinov2": ("image", _VIT),
    "swin": ("image", dict(image_size=32, embed_dim=16, depths=[2], num_heads=[2], window_size=4)),
    "convnext": ("image", dict(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
    "resnet": ("image", dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
}
_KEYWORDS = {
    "text": ("input_ids", "attention_mask"),
    "two texts": ("input_ids", "attention_mask", "decoder_input_ids"),
    "speech": ("input_features", "decoder_input_ids"),
    "image": ("pixel_values",),
}


def tiny(name: str, attention: str = "eager") -> nn.Module:
    """It takes a `batch_for` that name, and gives the last hidden state."""
    import transformers

    torch.manual_seed(0)
    kind, sizes = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, use_cache=False, **sizes)
    body = transformers.AutoModel.from_config(config, attn_implementation=attention)

    def step(m: Any, *inputs: Tensor) -> Tensor:
        return m.body(**dict(zip(_KEYWORDS[kind], inputs, strict=True))).last_hidden_state

    return Net(step, body=body).eval()


def batch_for(name: str, seed: int) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, 13, (4, 1), generator=generator)
    inputs = {
        "input_ids": torch.randint(3, 96, (4, 12), generator=generator),
        "attention_mask": (torch.arange(12) < lengths).long(),
        "decoder_input_ids": torch.randint(3, 96, (4, 6), generator=generator),
        "input_features": torch.randn(4, 8, 24, generator=generator),
        "pixel_values": torch.randn(4, 3, 32, 32, generator=generator),
    }
    return tuple(inputs[keyword] for keyword in _KEYWORDS[ARCHITECTURES[name][0]])
