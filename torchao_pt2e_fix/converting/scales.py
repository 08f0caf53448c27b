"""Notice when convert will round a tensor otherwise than QAT did.

A fused fake quantize computes its scale in its kernel, but convert asks its observer, which has
another formula and a floor of `eps`. At 8 bits that is as if each value were rounded afresh, which
any QAT model bears. With fewer bits it can undo the training.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule

from ..compat.names import FakeQuantize
from ..compat.observers import behaves_as_torchaos
from ..graph.index import GraphIndex
from ..observing.statistics import calibrated_range, inner, limits_of
from ..problems import Problem

_PROBES = 101  # evenly spread over each channel's range
_MESSAGE = (
    "Convert gives this tensor another scale than training used, so the converted model is not the "
    "one that was trained. {cause} Train with FakeQuantize in the place of "
    "FusedMovingAvgObsFakeQuantize in this spec: it uses convert's scale."
)
_FORMULA = "The fused kernel fits a symmetric range to the integers otherwise than the observer."
_FLOOR = "The observer's eps is a floor on the scale, which the fused kernel ignores."


def _rounded(
    values: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, limits: tuple[int, int]
) -> torch.Tensor:
    scale, zero = (x.detach().reshape(-1, 1).to(values) for x in (scale, zero))
    return (((values / scale).round() + zero).clamp(*limits) - zero) * scale


def _cause(module: FakeQuantize) -> str | None:
    """Why the two roundings lie, on average, over one step of an int8 apart, if they do."""
    observer, (scale, zero) = inner(module), module.calculate_qparams()
    low, high = (x.detach().reshape(-1, 1).float() for x in (observer.min_val, observer.max_val))
    if not module.scale.numel() == scale.numel() == len(low):
        return None  # It has not run since its state was loaded, or has a scale for each block.
    values = low + (high - low) * torch.linspace(0, 1, _PROBES, device=low.device)
    trained = _rounded(values, module.scale, module.zero_point, limits_of(module))
    converted = _rounded(values, scale, zero, limits_of(module))
    step = values.abs().amax(1) / torch.iinfo(torch.int8).max
    if (trained - converted).square().mean() <= step.square().mean():
        return None
    return _FLOOR if (scale <= observer.eps).all() else _FORMULA


def find_changed_scales(model: GraphModule) -> list[Problem]:
    if not any(isinstance(module, FakeQuantize) for module in model.children()):
        return []
    index, problems = GraphIndex(model), []
    for module, node in {x: node for node, x in reversed(index.observer_at.items())}.items():
        is_trained = isinstance(module, FakeQuantize) and calibrated_range(module)
        if is_trained and behaves_as_torchaos(module) and (cause := _cause(module)):
            tensor = index.tensor(node)
            site = (tensor, min(node.users)) if tensor.op == "get_attr" and node.users else tensor
            problems.append(Problem.at("scale-changed", _MESSAGE.format(cause=cause), site))
    return problems[::-1]
