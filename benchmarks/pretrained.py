"""Pretrained models from the Hugging Face Hub, each with three sets of data and a score."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from matplotlib.cbook import get_sample_data
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

from harness.models.encoders import MINILM, Batch, cosine_to, sentence_encoder
from harness.models.small import Net

from .prose import DISTILGPT2, SMOL, logits_of, passages
from .sentences import REVIEWS

Model = Callable[..., Tensor]
Score = Callable[[Model], float]
PIXELS = 96
# From timm's names to those of the same network in transformers.
_TIMM_NAMES = [
    (r"^conv1", "resnet.embedder.embedder.convolution"),
    (r"^bn1", "resnet.embedder.embedder.normalization"),
    (r"^fc", "classifier.1"),
    *((rf"^layer{at + 1}", f"resnet.encoder.stages.{at}.layers") for at in range(4)),
    *((rf"conv{at + 1}", f"layer.{at}.convolution") for at in range(2)),
    *((rf"bn{at + 1}", f"layer.{at}.normalization") for at in range(2)),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
]


class Subject(NamedTuple):
    net: nn.Module
    calibration: Sequence[Batch]
    tuning: Sequence[Batch]
    unseen: Sequence[Batch]
    score_on: Callable[[Sequence[Batch]], Score]  # Higher is better.


def _resnet18() -> nn.Module:
    sizes: dict[str, Any] = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4}
    config = transformers.ResNetConfig(layer_type="basic", num_labels=1000, **sizes)
    net, state = transformers.ResNetForImageClassification(config), {}
    for name, value in load_file(
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    ).items():
        for old, new in _TIMM_NAMES:
            name = re.sub(old, new, name)
        state[name] = value
    net.load_state_dict(state)
    return net


def _crops(seed: int, batches: int, size: int = 4) -> list[Batch]:
    """Random squares of the three photographs that matplotlib and scikit-learn ship."""
    photos = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    photos.append(Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB"))
    rng, crops = random.Random(seed), []
    for photo in rng.choices(photos, k=batches * size):
        side = rng.randint(150, 400)
        left, top = (rng.randint(0, length - side) for length in photo.size)
        crops.append(
            np.array(photo.resize((PIXELS, PIXELS), box=(left, top, left + side, top + side)))
        )
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    images = (torch.tensor(np.stack(crops)) / 255 - mean) / deviation
    return [(batch,) for batch in images.permute(0, 3, 1, 2).contiguous().split(size)]


@torch.no_grad()
def _closeness_to(net: nn.Module, batches: Sequence[Batch]) -> Score:
    """The relative error of the centred logits, negated."""

    def centred(model: Model) -> Tensor:
        logits = torch.cat([model(*batch) for batch in batches])
        return logits - logits.mean(1, keepdim=True)

    expected = centred(net)
    return lambda model: -float((centred(model) - expected).norm() / expected.norm())


def resnet(depth: int, draw: int) -> Subject:
    load = transformers.AutoModelForImageClassification.from_pretrained
    body = _resnet18() if depth == 18 else load("microsoft/resnet-50")
    net, batches = Net(lambda m, x: m.body(x).logits, body=body).eval(), _crops(draw, 16)
    return Subject(net, batches[:4], batches[4:8], batches[8:], partial(_closeness_to, net))


def minilm() -> Subject:
    net, batches = sentence_encoder(REVIEWS)
    return Subject(net, batches[:4], batches[4:8], batches[8:], partial(cosine_to, net))


@torch.no_grad()
def minilm_layers(layers: int = 2) -> Subject:
    """The encoder from its embeddings on, which an accelerator gets, and the mean over tokens."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MINILM)
    body = transformers.AutoModel.from_pretrained(MINILM, num_hidden_layers=layers)
    encoded = tokenizer(REVIEWS, padding=True, return_tensors="pt")
    masks = (encoded.attention_mask[:, None, None, :] - 1) * 1e4
    batches = list(zip(body.embeddings(encoded.input_ids).split(4), masks.split(4), strict=True))
    net = Net(lambda m, x, mask: m.encoder(x, mask).last_hidden_state.mean(1), encoder=body.encoder)
    return Subject(net.eval(), batches[:4], batches[4:8], batches[8:], partial(cosine_to, net))


def sentiment_classifier() -> Subject:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    body = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    encoded = tokenizer(REVIEWS, padding=True, return_tensors="pt")
    batches = list(zip(encoded.input_ids.split(4), encoded.attention_mask.split(4), strict=True))
    net = Net(lambda m, tokens, mask: m.body(tokens, mask).logits, body=body).eval()
    return Subject(net, batches[:4], batches[4:8], batches[8:], partial(_closeness_to, net))


def _negated_perplexity(text: Sequence[Batch], model: Model) -> float:
    losses = [nn.functional.cross_entropy(model(x)[0, :-1], x[0, 1:]) for (x,) in text]
    return -float(torch.stack(losses).mean().exp())


def language_model(name: str) -> Subject:
    text = [(passage,) for passage in passages(name, 40)]
    return Subject(
        logits_of(name), text[:4], text[8:24], text[24:], lambda x: partial(_negated_perplexity, x)
    )


SUBJECTS: dict[str, Callable[[], Subject]] = {
    **{f"resnet{d}-{draw}": partial(resnet, d, draw) for d in (18, 50) for draw in range(3)},
    "minilm": minilm,
    "minilm-2-layers": minilm_layers,
    "distilbert-sst2": sentiment_classifier,
    "distilgpt2": partial(language_model, DISTILGPT2),
    "smollm2": partial(language_model, SMOL),
}
