"""Find the observers that calibration never reached, as those of an expert that got no input."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from ..graph.index import GraphIndex
from ..graph.ops import graphs_of
from ..observing.statistics import calibrated_range, inner, is_waiting_for_calibration
from ..problems import Problem

_MESSAGE = (
    "This tensor's observer has seen no data, so convert gives it a scale of 1. Calibrate on "
    "inputs that reach this part of the model, or keep it in float."
)


def _needs_data(observer: torch.nn.Module, tensor: Node) -> bool:
    value = tensor.meta.get("val")
    if isinstance(value, torch.Tensor):
        is_always_empty = any(isinstance(size, int) and not size for size in value.shape)
        if is_always_empty or value.is_meta:
            return False
    is_dynamic = getattr(inner(observer), "is_dynamic", False)
    return not is_dynamic and is_waiting_for_calibration(observer)


def find_observers_without_data(model: GraphModule) -> list[Problem]:
    """None if no observer has seen any: such a model is simply not calibrated yet."""
    indices = [GraphIndex(x) for x in graphs_of(model)]
    calls = [(x, index.tensor(call)) for index in indices for call, x in index.observer_at.items()]
    tensors = [tensor for observer, tensor in calls if _needs_data(observer, tensor)]
    if not tensors or not any(calibrated_range(observer) for observer, _ in calls):
        return []
    return [Problem.at("no-data", _MESSAGE, *dict.fromkeys(tensors))]
