"""Save a converted model's per-tensor scales with its `state_dict`, and load them with it.

Convert writes those scales into the graph, as arguments. So a state alone would put one model's
integers behind another's scales. They go into the metadata that torch keeps beside a state, which
adds no key.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..compat.fx import add_state_hooks
from ..graph import ops
from ..problems import Problem

_KEY = "torchao_pt2e_fix_scales"
_quantized = torch.ops.quantized_decomposed
_PER_TENSOR = (_quantized.quantize_per_tensor.default, _quantized.dequantize_per_tensor.default)
_MISSING = (
    "This state has no per-tensor scales, so the model keeps its own. That is right only if both "
    "were calibrated alike. Stock torchao and our earlier releases do not save them, nor does a "
    "plain dict or safetensors, nor use_reference_representation. Load the prepared model's state "
    "instead, and convert that."
)


def _with_scales(model: GraphModule) -> list[Node]:
    return [node for node in model.graph.nodes if node.target in _PER_TENSOR]


def _describe(node: Node) -> str:
    """What all exports of one model have in common, whatever their batch size, names and scales."""
    if node.op == "get_attr":
        return str(tuple(getattr(ops.attribute(node), "shape", ())))
    computes = ops.reads_values(node) and not ops.is_size(node.meta.get("val"))
    return ops.name_of(node) if computes and "assert" not in ops.name_of(node) else ""


def _digest(model: GraphModule) -> str:
    """Only the quantize ops count in their order, since a switch of mode moves other ops."""
    nodes = [node for module in ops.graphs_of(model) for node in module.graph.nodes]
    in_order = [
        (_describe(node.all_input_nodes[0]), _describe(node), node.args[3:])
        for node in nodes
        if node.target in _PER_TENSOR
    ]
    others = sorted(filter(None, map(_describe, nodes)))
    return hashlib.sha256(repr([in_order, others]).encode()).hexdigest()


def _save(model: GraphModule, state: object, prefix: str, metadata: dict[str, object]) -> None:
    if nodes := _with_scales(model):
        metadata[_KEY] = {"graph": _digest(model), "qparams": [list(x.args[1:3]) for x in nodes]}


def _load(
    model: GraphModule, state: object, prefix: str, metadata: Mapping[str, Any], *_: object
) -> None:
    if (saved := metadata.get(_KEY)) is None:
        return Problem("scales-missing", _MISSING).warn()
    if saved["graph"] != _digest(model):
        raise RuntimeError(
            "This state was saved from another converted graph, so its scales do not fit. Nothing "
            "was loaded. Prepare and convert the same model, with the same quantizer and options."
        )
    for node, qparams in zip(_with_scales(model), saved["qparams"], strict=True):
        node.args = (node.args[0], *qparams, *node.args[3:])
    model.recompile()


def save_scales_with_the_state(model: GraphModule) -> None:
    if _with_scales(model):
        add_state_hooks(model, _save, _load)
