"""Small models and real architectures, with seeded weights and inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class Net(nn.Module):
    """A module from a function, which gets the module first. Tensors become buffers."""

    def __init__(self, function: Callable[..., Any], **parts: Any) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                self.register_buffer(name, part)
            else:
                self.add_module(name, part)

    def forward(self, *inputs: Any) -> Any:
        return self.function(self, *inputs)


def conv_net(function: Callable[..., Any], *names: str) -> Net:
    """A `Net` with a 3×3 convolution over 4 channels under each name (by default, `conv`)."""
    torch.manual_seed(0)
    return Net(function, **{n: nn.Conv2d(4, 4, 3, padding=1) for n in names or ["conv"]}).eval()


def image(seed: int = 0, size: int = 4) -> torch.Tensor:
    return torch.randn(1, 4, size, size, generator=torch.Generator().manual_seed(seed))


def pooling_block(m: Any, x: torch.Tensor) -> torch.Tensor:
    a = m.conv(x)
    return torch.cat([nn.functional.max_pool2d(a, 3, 1, 1), a], 1)


def architecture(name: str, layers: int = 2) -> tuple[nn.Module, tuple[torch.Tensor]]:
    """A model from a transformers config, at a small width unless the name gives the size."""
    import transformers as hf

    torch.manual_seed(0)
    small: dict[str, Any] = dict(
        hidden_size=16, intermediate_size=32, num_attention_heads=2, vocab_size=64
    )
    configs = {
        "resnet": lambda: hf.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16], depths=[1, layers]
        ),
        "resnet-50": hf.ResNetConfig,
        "mobilenet-v2": lambda: hf.MobileNetV2Config(tf_padding=False, layer_norm_eps=1e-5),
        "bert": lambda: hf.BertConfig(num_hidden_layers=layers, **small),
        "bert-base": hf.BertConfig,
        "llama": lambda: hf.LlamaConfig(num_hidden_layers=layers, use_cache=False, **small),
    }
    body = hf.AutoModel.from_config(configs[name]())
    inputs = torch.randn(1, 3, 64, 64) if "net" in name else torch.randint(0, 64, (1, 8))
    return Net(lambda m, x: m.body(x).to_tuple(), body=body).eval(), (inputs,)


def detector_head(pixels: float = 640) -> Net:
    """Four box coordinates in `pixels` and two scores, in one tensor. It takes `features`."""

    def step(m: Any, x: torch.Tensor) -> torch.Tensor:
        h = m.body(x).relu()
        return torch.cat([m.box(h).sigmoid() * pixels, m.score(h).sigmoid()], 1)

    torch.manual_seed(0)
    convs = {"body": (4, 16, 3), "box": (16, 4, 1), "score": (16, 2, 1)}
    return Net(step, **{name: nn.Conv2d(*sizes) for name, sizes in convs.items()}).eval()


def features(seed: int) -> torch.Tensor:
    return image(seed, size=10) * 3


def with_tiny_gains(gain: float = 1e-4) -> nn.Module:
    """Once its norm is folded, three channels have tiny weights and a bias of 2."""
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(8)
    norm.weight.data[:3], norm.bias.data[:3] = gain, 2
    return nn.Sequential(nn.Conv2d(4, 8, 3), norm, nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
