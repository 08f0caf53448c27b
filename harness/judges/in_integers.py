"""Compare a convnet's figure after its backend's lowering with its figure in Python."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from harness.backends.lowering import lowering_for
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import Flow, quantized_operands, snr
from harness.models.random_convnets import images

MARGIN = 3.0  # The lowered model may have so many dB less than the converted one has in Python.


class Figures(NamedTuple):
    in_python: float
    in_integers: float  # -inf if lowering fails
    quantized: int  # inputs and weights of layers
    lowering_error: str = ""

    @property
    def lost(self) -> float:
        return self.in_python - self.in_integers


@torch.no_grad()
def figures_of(net: nn.Module, name: str, flow: Flow, quantizer: Any = None) -> Figures:
    """An error in prepare or convert is raised. Only one in lowering becomes a result."""
    backend, lower = BACKENDS[name], lowering_for(name)
    assert lower
    batches = [backend.laid_out((x,)) for x in images()]
    model = flow.prepare(backend.export(net, batches[0]), quantizer or backend.quantizer())
    for batch in batches:
        model(*batch)
    expected, converted = net(*batches[0]), flow.convert(model)
    in_python, quantized = snr(expected, converted(*batches[0])), quantized_operands(converted)
    try:
        lowered = lower(converted, batches[0])(*batches[0])
    except Exception as error:
        return Figures(in_python, -torch.inf, quantized, repr(error)[:200])
    return Figures(in_python, snr(expected, lowered), quantized)
