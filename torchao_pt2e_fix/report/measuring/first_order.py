"""Estimate every group's noise at the output from a few backward passes.

Give each group a scalar t, and let its tensors be `x + t * (rounded(x) - x)`. At t = 0, the
derivative of a random ±1 projection of the outputs has, as its mean square, the squared error that
the group would cause if the model were linear. One backward pass gives that for all groups.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ...calibrating.masks import MASK
from .replica import Gate, in_float
from .simulation import Simulation, is_roundable, scored

_PROJECTIONS = 8  # a batch
_MANY_BATCHES = 4  # From so many on, each gets half the projections: their errors average out.


class _Tap(torch.autograd.Function):
    """`value + t[0] * error + t[1] * clipping` at t = 0, without computing the sum."""

    @staticmethod
    def forward(ctx: Any, value: Any, t: Any, error: Any, clipping: Any, fresh: bool) -> Any:
        ctx.parts = error, clipping
        return value.clone() if fresh else value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        flat = gradient.reshape(-1).float()
        slopes = [flat[:0].sum() if x is None else flat @ x.reshape(-1).float() for x in ctx.parts]
        return gradient, torch.stack(slopes).cpu(), None, None, None


@dataclass
class Estimates:
    """By group: squared errors from rounding, from clipping, and from both, in that order."""

    local: torch.Tensor  # in the group's own tensors
    output: torch.Tensor | None  # at the output; None if the model has no gradient

    def cause(self, group: int) -> str:
        table = self.output
        if table is None or not 0 < table[group].sum() < torch.inf:
            table = self.local
        return "clipping" if table[group, 1] > table[group, 0] else "rounding"


def _projections(
    outputs: list[torch.Tensor], most: int, generator: torch.Generator
) -> list[list[Any]]:
    """Vectors whose outer products add up to the identity: exactly, or on average."""
    sizes = [x.numel() for x in outputs]
    if sum(sizes) <= most:
        rows = torch.eye(sum(sizes))
    else:
        signs = torch.randint(2, (most, sum(sizes)), generator=generator, dtype=torch.int8)
        rows = (signs * 2 - 1) / most**0.5
    return [
        [
            part.view(x.shape).to(x) * x.isfinite()
            for part, x in zip(row.split(sizes), outputs, strict=True)
        ]
        for row in rows
    ]


def estimate(simulation: Simulation) -> Estimates:
    replica, count = simulation.replica, len(simulation.sites)
    local, output = (torch.zeros(count, 3, dtype=torch.float64) for _ in range(2))
    ts = [torch.zeros(2, requires_grad=True) for _ in range(count)]
    generator, has_gradient = torch.Generator().manual_seed(0), True
    projections = _PROJECTIONS if replica.batches.count < _MANY_BATCHES else _PROJECTIONS // 2
    unclipped_weights = set[Gate]()  # They need no second look in later batches.

    def tap(gate: Gate, value: Any) -> Any:
        if not is_roundable(value):
            return value
        rounder = simulation.everything[gate.sites[0]]
        error = simulation.rounded(gate, rounder, value) - value.detach()
        if gate.tensor in replica.masked:  # To clip a masked score costs nothing.
            error = error.where(value.detach() > MASK, 0)
        clipping = None
        if gate not in unclipped_weights:
            clipping = rounder.clipping(
                value.detach() + error if gate.tensor in replica.masked else value
            )
        if gate.is_constant and clipping is None:
            unclipped_weights.add(gate)
        total, clipped = (0 if x is None else float(x.norm()) ** 2 for x in (error, clipping))
        local[gate.group] += torch.tensor([total - clipped, clipped, total])
        return _Tap.apply(value, ts[gate.group], error, clipping, not gate.is_constant)

    def add_slopes(outputs: list[torch.Tensor]) -> None:
        for vectors in _projections(outputs, projections, generator):
            slopes = torch.autograd.grad(
                outputs, ts, vectors, retain_graph=True, allow_unused=True, materialize_grads=True
            )
            total, clipped = torch.stack(slopes).detach().double().T
            output.add_(torch.stack([total - clipped, clipped, total], 1).square())
            replica.tick()

    for batch in replica.each_batch("Ranking the groups", passes=1 + projections):
        try:
            outputs = [x for x in scored(replica.run(batch, tap, has_gradient)) if x.requires_grad]
            if has_gradient := bool(outputs):
                add_slopes(outputs)
        except Exception:  # An op has no derivative, or a write or a loop is in its way.
            has_gradient = False
            replica.run(batch, tap)
        outputs = []  # Frees this batch's activations before the next one runs.
        if replica.state:
            replica.run(batch, in_float)
    return Estimates(local, output if has_gradient else None)
