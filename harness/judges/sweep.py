"""Each group's noise at the output the slow way, with no code in common with the report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node


class _OneGroup(Interpreter):
    """Runs a prepared model with one observer rounding, and the others left out."""

    def __init__(self, model: GraphModule, observer: Any) -> None:
        super().__init__(model)
        self.observer: Any = observer
        self.qparams = observer and observer.calculate_qparams()

    def run_node(self, node: Node) -> Any:
        module: Any = self.fetch_attr(str(node.target)) if node.op == "call_module" else None
        if not hasattr(module, "calculate_qparams"):
            return super().run_node(node)
        value = self.env[node.all_input_nodes[0]]
        if module is not self.observer:
            return value
        shape = [1] * value.ndim
        if "per_channel" in str(module.qscheme):
            shape[module.ch_axis] = -1
        scale, zero = (x.float().reshape(shape) for x in self.qparams)
        steps = (value / scale).round() + zero
        return (steps.clamp(module.quant_min, module.quant_max) - zero) * scale


@torch.no_grad()
def sweep(prepared: GraphModule, batches: Sequence[tuple[Any, ...]]) -> dict[Any, float]:
    """For each observer of a calibrated model with one output: its squared error there."""
    expected = [_OneGroup(prepared, None).run(*batch) for batch in batches]
    noise = {}
    for observer in (x for x in prepared.children() if hasattr(x, "calculate_qparams")):
        runner = _OneGroup(prepared, observer)
        errors = [runner.run(*batch) - x for batch, x in zip(batches, expected, strict=True)]
        total = sum(float(error.square().sum()) for error in errors)
        noise[observer] = math.inf if math.isnan(total) else total
    return noise
