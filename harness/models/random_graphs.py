"""Seeded random annotated graphs. One seed always gives the same graph and annotations."""

from __future__ import annotations

import random
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantize, MovingAverageMinMaxObserver

from harness.models.graphs import (
    FIXED,
    INT8,
    KEY,
    UINT8,
    Builder,
    Shared,
    annotate,
    aten,
    built_by,
    derived,
)

_OPS = [(aten.relu.default, 1), (aten.add.Tensor, 2), (aten.mul.Tensor, 2), (aten.cat.default, 3)]
_PLAIN = [INT8, INT8, built_by(MovingAverageMinMaxObserver), UINT8]


def _ops(rng: random.Random, builder: Builder) -> list[Node]:
    nodes = [builder.input("x"), builder.input("y"), builder.buffer("w", torch.ones(2, 4))]
    for _ in range(rng.randint(2, 8)):
        target, count = rng.choice(_OPS)
        operands = rng.choices(nodes[-5:], k=count)
        nodes.append(builder.call(target, *([operands] if count == 3 else operands)))
    return nodes


def random_graph(seed: int, is_qat: bool = False) -> GraphModule:
    """2 to 8 ops with repeated operands, every kind of spec, and opt-outs.

    Half of the seeds refer only to earlier sites, so that stock often succeeds.
    """
    rng, builder = random.Random(seed), Builder()
    nodes = _ops(rng, builder)
    return annotate_randomly(builder.finish(*rng.sample(nodes[3:], 2)), rng, is_qat)


def annotate_randomly(model: GraphModule, rng: random.Random, is_qat: bool = False) -> GraphModule:
    """Replace the annotations of `model`."""
    sites: list[Any] = []
    for node in model.graph.nodes:
        node.meta.pop(KEY, None)
        if rng.random() < (0.85 if node.op == "call_function" else 0.3):
            inputs = [item for item in node.all_input_nodes if rng.random() < 0.9]
            rng.shuffle(inputs)
            annotate(node, implicit=rng.random() < 0.8)
            sites += [(item, node) for item in inputs]
            sites += [node] * (node.op != "output" and rng.random() < 0.8)
    plain = _PLAIN
    if is_qat:
        plain = [
            built_by(FakeQuantize.with_args(observer=s.observer_or_fake_quant_ctr), s)
            for s in plain
        ]
    backwards, derived_share = rng.random() < 0.5, rng.choice([0.03, 0.03, 0.35])
    for at, site in enumerate(sites):
        reach = sites[:at] if backwards else sites
        if reach and rng.random() < derived_share:
            spec = derived(*rng.choices(reach[:4], k=rng.randint(1, 2)))
        elif reach and rng.random() < 0.4:
            spec = Shared(
                rng.choice(reach[max(0, at - 3) : at + 3] if rng.random() < 0.7 else reach)
            )
        else:
            spec = rng.choice([*plain, *plain, FIXED, None if isinstance(site, tuple) else FIXED])
        if isinstance(site, tuple):
            site[1].meta[KEY].input_qspec_map[site[0]] = spec
        else:
            site.meta[KEY].output_qspec = spec
    return model
