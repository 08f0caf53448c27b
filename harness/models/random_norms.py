"""Seeded random models of convs, linears and norms, with reuse, branches and odd settings."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e import FakeQuantize, PerChannelMinMaxObserver

from harness.judges.sides import Flow, export, snr, verdict_or_crash
from harness.models.graphs import ByFunction, annotate, aten, built_by, fine_spec
from harness.models.small import Net

# Each keeps a 3×4×4×4 tensor at that shape.
_LAYERS: dict[str, Callable[[bool], nn.Module]] = {
    "conv": lambda bias: nn.Conv2d(4, 4, 3, padding=1, bias=bias),
    "depthwise": lambda bias: nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=bias),
    "conv1d": lambda bias: nn.Conv1d(4, 4, 1, bias=bias),
    "transposed": lambda bias: nn.ConvTranspose2d(4, 4, 3, padding=1, bias=bias),
    "linear": lambda bias: nn.Linear(4, 4, bias=bias),
    "same": lambda bias: nn.Conv2d(4, 4, 3, padding="same", bias=bias),
    "grouped": lambda bias: nn.ConvTranspose2d(4, 4, 1, groups=2, bias=bias),
    "conv3d": lambda bias: nn.Conv3d(4, 4, 1, bias=bias),
    "linear3d": lambda bias: nn.Linear(16, 16, bias=bias),
}
_SHAPES = {
    "conv1d": (3, 4, 16),
    "linear": (48, 4),
    "conv3d": (3, 4, 2, 2, 4),
    "linear3d": (3, 4, 16),
}
_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_ORDINARY = 6  # So many of the layers, with default settings and no reuse, stock gets right.


def with_statistics(model: nn.Module) -> nn.Module:
    """Move each norm away from its defaults, at which a wrong fold would not show."""
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            for tensor in (norm.weight, norm.running_var):
                if tensor is not None:
                    tensor.data.uniform_(0.5, 1.5)
            for tensor in (norm.bias, norm.running_mean):
                if tensor is not None:
                    tensor.data.normal_()
    return model


def _norm_settings(rng: random.Random) -> dict[str, Any]:
    return {
        "eps": rng.choice([1e-5, 1e-3, 0.1]),
        "momentum": rng.choice([0.1, 0.03]),
        "affine": rng.random() < 0.85,
        "track_running_stats": rng.random() < 0.9,
    }


def random_norm_model(seed: int, ordinary: bool) -> Net:
    """2 to 5 blocks. An ordinary model has none of the cases that stock gets wrong."""
    rng, parts, blocks = random.Random(seed), dict[str, nn.Module](), list[dict[str, Any]]()
    torch.manual_seed(seed)
    for at in range(rng.randint(2, 5)):
        kind = rng.choice([*_LAYERS][: _ORDINARY if ordinary else None] + ["conv"] * 3)
        block = {"kind": kind, "layer": f"layer{at}", "norm": f"norm{at}"}
        if blocks and not ordinary and rng.random() < 0.4:
            earlier = rng.choice(blocks)
            shared = rng.choice([["layer"], ["norm"], ["layer", "norm"]])
            block |= {key: earlier[key] for key in ("kind", *shared)}
        shape = _SHAPES.get(block["kind"], (3, 4, 4, 4))
        parts.setdefault(block["layer"], _LAYERS[block["kind"]](rng.random() < 0.5))
        settings = {} if ordinary else _norm_settings(rng)
        parts.setdefault(block["norm"], _NORMS[len(shape)](4, **settings))
        endings = ["none", "relu", "relu_", "residual"] + ["branch", "twice"] * (not ordinary)
        reads = {"input": rng.randint(max(at - 1, 0), at), "ending": rng.choice(endings)}
        blocks.append(block | reads | {"shape": shape})

    def forward(m: Any, x: Tensor) -> Tensor:
        values = [x]
        for block in blocks:
            source, norm = values[block["input"]], getattr(m, block["norm"])
            flat = source if len(block["shape"]) == 4 else source.reshape(block["shape"])
            before = getattr(m, block["layer"])(flat)
            after = norm(before)
            if block["ending"] in ("relu", "relu_"):
                after = getattr(after, block["ending"])()
            elif block["ending"] == "twice":
                after = norm(after)
            elif block["ending"] != "none":
                after = after + (before if block["ending"] == "branch" else flat)
            values.append(after if len(block["shape"]) == 4 else after.reshape(x.shape))
        return torch.cat(values[1:], 1)

    net = Net(forward, **parts)
    with_statistics(net)
    return net


def batch(seed: int = 0) -> Tensor:
    return torch.randn(3, 4, 4, 4, generator=torch.Generator().manual_seed(seed))


def layer_quantizer(is_qat: bool, per_channel: bool = False, bias: bool = False) -> ByFunction:
    """Rounds, very finely, each layer's input and weight and each norm's output."""
    spec = weights = fine_spec(is_qat)
    if per_channel:
        inner = PerChannelMinMaxObserver.with_args(eps=2**-30)
        constructor = FakeQuantize.with_args(observer=inner) if is_qat else inner
        weights = built_by(constructor, spec, qscheme=torch.per_channel_symmetric, ch_axis=0)

    def annotator(nodes: dict[str, Any]) -> None:
        for node in nodes.values():
            if node.target is aten.batch_norm.default:
                annotate(node, output=spec)
            elif any(word in str(node.target) for word in ("aten.conv", "aten.linear")):
                x, weight, *others = node.all_input_nodes
                annotate(node, {x: spec, weight: weights, **dict.fromkeys(others * bias, weights)})

    return ByFunction(annotator)


def follows_in_training(net: nn.Module, prepared: Any, steps: int = 2) -> bool:
    """Train both, with fake quantization off. Outputs and running statistics must agree."""
    prepared.apply(pt2e.disable_fake_quant)
    optimizers = [torch.optim.SGD(model.parameters(), 0.05) for model in (net, prepared)]
    for step in range(steps):
        outputs = []
        for model, optimizer in zip((net, prepared), optimizers, strict=True):
            optimizer.zero_grad()
            torch.manual_seed(step)
            outputs.append(model(batch(step)))
            outputs[-1].sin().mean().backward()
            optimizer.step()
        if not snr(*outputs) > 70:
            return False
    kept = [(name, x) for name, x in prepared.named_buffers() if name.endswith(("_mean", "_var"))]
    return all(torch.allclose(x, net.get_buffer(name), atol=1e-4) for name, x in kept)


def is_right(net: nn.Module, flow: Flow, is_qat: bool, per_channel: bool = False) -> bool:
    """Whether the prepared model is `net`, and the converted one is `net` in eval mode."""
    net = copy.deepcopy(net).train(is_qat)
    prepared = flow.prepare(export(net, batch()), layer_quantizer(is_qat, per_channel), is_qat)
    if is_qat:
        if not follows_in_training(net, prepared):
            return False
        flow.to_eval(prepared)
    with torch.no_grad():
        expected = net.eval()(batch())
        if not snr(expected, prepared(batch())) > 70:
            return False
        return snr(expected, flow.convert(prepared)(batch())) > 55


def outcomes(seed: int, flows: dict[str, Flow], is_qat: bool) -> dict[str, str]:
    net = random_norm_model(seed, ordinary=False)
    return {
        side: verdict_or_crash(partial(is_right, net, flow, is_qat, per_channel=seed % 2 == 1))
        for side, flow in flows.items()
    }
