"""Quantize the tensors of a pass as the converted model will, and each weight only once."""

from collections.abc import Callable

import torch
from torch.fx import Node

from ..graph.ops import attribute
from ..observing.rounding import Rounder, is_roundable


class Quantizing:
    """Keeps what passes over one model can share: its rounders, and its quantized weights."""

    def __init__(self) -> None:
        self.fitted: dict[Node, Callable[[], torch.Tensor]] = {}  # weights, by observers' calls
        self._rounders: dict[Node, Rounder] = {}
        self._weights: dict[tuple[Rounder, Node], torch.Tensor] = {}

    def rounder_at(self, call: Node) -> Rounder:
        if call not in self._rounders:
            self._rounders[call] = Rounder(attribute(call), call.all_input_nodes[0])
        return self._rounders[call]

    def activation(self, call: Node, value: torch.Tensor) -> torch.Tensor:
        """Quantize a tensor as the observer at `call` says."""
        return self.rounder_at(call)(value) if is_roundable(value) else value

    def weight(self, call: Node, rounder: Rounder, value: torch.Tensor) -> torch.Tensor:
        """Quantize a tensor that is the same in every pass. Do not write to the result."""
        key = rounder, call.all_input_nodes[0]
        if key not in self._weights:
            fitted = self.fitted.get(call)
            self._weights[key] = fitted().to(value) if fitted else rounder(value)
        return self._weights[key]

    def forget_weights(self) -> None:
        self._weights.clear()
