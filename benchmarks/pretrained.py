"""Pretrained models from the Hugging Face Hub, each with three sets of data and a score."""

from __future__ import annotations

import io
import random
import re
import subprocess
import warnings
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
from scipy.io import wavfile
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

from harness.judges.sides import snr
from harness.models.encoders import MINILM, Batch, cosine_to, sentence_encoder
from harness.models.small import Net

from .prose import DISTILGPT2, SMOL, logits_of, passages
from .sentences import REVIEWS

Model = Callable[..., Tensor]
Score = Callable[[Model], float]
PIXELS = 96
WHISPER = "openai/whisper-tiny"
_PROMPT = 4  # tokens that tell Whisper its task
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


@torch.no_grad()
def _for_crops(body: Any) -> None:
    """Resize a vision transformer's table of positions once, and not in every call."""
    embeddings = body.embeddings
    patches = (PIXELS // body.config.patch_size) ** 2
    tokens = torch.zeros(1, patches + 1, body.config.hidden_size)
    table = embeddings.interpolate_pos_encoding(tokens, PIXELS, PIXELS)
    embeddings.position_embeddings = nn.Parameter(table)
    embeddings.image_size = embeddings.patch_embeddings.image_size = (PIXELS, PIXELS)


def vit() -> Subject:
    load = transformers.AutoModelForImageClassification.from_pretrained
    _for_crops((body := load("google/vit-base-patch16-224")).vit)
    net, batches = Net(lambda m, x: m.body(x).logits, body=body).eval(), _crops(0, 16)
    return Subject(net, batches[:4], batches[4:8], batches[8:], partial(_closeness_to, net))


@torch.no_grad()
def _decibels_to(net: nn.Module, batches: Sequence[Batch]) -> Score:
    expected = torch.cat([net(*batch) for batch in batches])
    return lambda model: snr(expected, torch.cat([model(*batch) for batch in batches]))


def dinov2_layers(layers: int = 4) -> Subject:
    """It gives the class token."""
    body = transformers.AutoModel.from_pretrained("facebook/dinov2-small", num_hidden_layers=layers)
    _for_crops(body)
    net, batches = Net(lambda m, x: m.body(x).pooler_output, body=body).eval(), _crops(0, 12)
    return Subject(net, batches[:4], batches[4:8], batches[8:], partial(_decibels_to, net))


def _spoken(text: str) -> Any:
    """Return the text as espeak-ng reads it, at Whisper's 16 kHz."""
    file = subprocess.check_output(["espeak-ng", "--stdout", text])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A piped file does not know its own length.
        rate, samples = wavfile.read(io.BytesIO(file))
    return resample_poly(samples / 2**15, 16000, rate)


def whisper_encoder() -> Subject:
    """It needs the program espeak-ng."""
    features: Any = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    body = transformers.AutoModel.from_pretrained(WHISPER).encoder
    net, batches = Net(lambda m, x: m.body(x).last_hidden_state, body=body).eval(), []
    for text in REVIEWS[:8]:
        sound = features(_spoken(text), sampling_rate=16000, return_tensors="pt")
        batches.append((sound.input_features,))
    return Subject(net, batches[:4], [], batches[4:], partial(_decibels_to, net))


@torch.no_grad()
def matching_tokens(subject: Subject, encoder: Model) -> int:
    """Count the tokens that Whisper's float decoder still predicts with this encoder's results."""
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
    settings = {"language": "en", "max_new_tokens": 32, "return_dict_in_generate": True}
    count = 0
    for (sound,) in subject.unseen:
        tokens = whisper.generate(sound, **settings).sequences[:, :-1]
        expected, given = (
            whisper(encoder_outputs=(x(sound),), decoder_input_ids=tokens).logits.argmax(-1)
            for x in (subject.net, encoder)
        )
        count += int((expected == given)[:, _PROMPT - 1 :].sum())
    return count


def _negated_perplexity(text: Sequence[Batch], model: Model) -> float:
    losses = [nn.functional.cross_entropy(model(x)[0, :-1], x[0, 1:]) for (x,) in text]
    return -float(torch.stack(losses).mean().exp())


def language_model(name: str, as_loaded: bool = False) -> Subject:
    text = [(passage,) for passage in passages(name, 40)]
    return Subject(
        logits_of(name, as_loaded),
        text[:4],
        text[8:24],
        text[24:],
        lambda x: partial(_negated_perplexity, x),
    )


SUBJECTS: dict[str, Callable[[], Subject]] = {
    **{f"resnet{d}-{draw}": partial(resnet, d, draw) for d in (18, 50) for draw in range(3)},
    "minilm": minilm,
    "minilm-2-layers": minilm_layers,
    "distilbert-sst2": sentiment_classifier,
    "distilgpt2": partial(language_model, DISTILGPT2),
    "smollm2": partial(language_model, SMOL),
}
