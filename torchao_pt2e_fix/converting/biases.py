"""Raise a weight's scale in the channels whose bias would not fit its integers.

A derived bias gets the input's scale times the weight's. With 16-bit inputs and a nearly dead
channel that is so fine that an ordinary bias overflows an int32, which ruins the model. Such a
channel's weights hardly count beside its bias, so they can be rounded more coarsely.
"""

import copy
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..compat.names import DerivedObserverOrFakeQuantize
from ..compat.observers import cache_qparams, override_qparams
from ..graph import ops
from ..graph.constants import Constants
from ..graph.index import GraphIndex
from ..norms.folding import Fold
from ..norms.fused import find_fused
from ..norms.pairs import BATCH_NORM, Pair
from ..observing.statistics import is_waiting_for_calibration, limits_of, qparams_of
from ..problems import AnnotationError, Problem
from ..sites import describe

_ROOM = 0.5  # A mended bias takes so much of its range. The layer's sum needs the rest.
_MESSAGE = (
    "This bias does not fit its integer type at its derived scale, which ruins some channels of "
    "the layer. Give that 8-bit activations, or keep it in float."
)


def derived_scale(observer: torch.nn.Module, tensor: Node) -> torch.Tensor | None:
    """What a derived observer gives for `tensor`, if its sources are calibrated. If the user's
    `derive_qparams_fn` gives nothing of use, the error says where."""
    is_derived = isinstance(observer, DerivedObserverOrFakeQuantize)
    sources: Any = observer.obs_or_fqs if is_derived else [None]
    if any(x is None or is_waiting_for_calibration(x) for x in sources):
        return None
    where = f"The derive_qparams_fn of the spec on {describe(tensor)}"
    quick = copy.copy(observer)
    vars(quick)["obs_or_fqs"] = [cache_qparams(copy.copy(x)) for x in sources]
    try:
        scale, _ = map(torch.as_tensor, qparams_of(quick))
    except Exception as error:
        raise AnnotationError(
            f"{where} raised {error!r}. Have it return a scale and a zero point."
        ) from error
    is_per_channel = "channel" in str(observer.qscheme)
    shape = getattr(tensor.meta.get("val"), "shape", None)
    channels = shape[vars(observer)["ch_axis"] or 0] if shape and is_per_channel else 1
    if shape and scale.numel() not in (1, channels):
        raise AnnotationError(
            f"{where} gives {scale.numel()} scales for the shape {tuple(shape)}. Have it give "
            f"one{' for each channel' * is_per_channel}."
        )
    return scale


def _biases(index: GraphIndex) -> dict[Node, torch.Tensor]:
    """By the call of a derived observer, the constant that it will round, with any norm in it."""
    changing = [s for s in index.storages if any(op.target != BATCH_NORM for _, op in s.writes)]
    constants, values = Constants(index.model, changing), dict[Node, torch.Tensor]()
    fused = {x.conv: x for x in find_fused(index.model)}
    for call, observer in index.observer_at.items():
        layer = next((x for x in call.users if ops.arguments(x).get("bias") is call), None)
        if layer is None or not isinstance(observer, DerivedObserverOrFakeQuantize):
            continue
        if layer in fused and (found := fused[layer]).bias is not None:
            fold = Fold(Pair(layer, found.norm), found.weight, found.bias)
            if all(x in constants for x in (fold.weight, fold.bias, *fold.pair.norm_tensors)):
                values[call] = fold.compute(constants)[1]
        elif index.tensor(call) in constants:
            values[call] = constants.value(index.tensor(call))
    return values


def _load_of(bias: torch.Tensor, observer: torch.nn.Module, tensor: Node) -> torch.Tensor:
    """For each entry, the share of the integer range that it takes. Over 1 it overflows."""
    if bias.is_meta or (scale := derived_scale(observer, tensor)) is None:
        return torch.zeros(1)
    return bias.detach().double().abs() / scale.flatten().to(bias.device) / limits_of(observer)[1]


def make_room_for_biases(model: GraphModule, may_raise_scales: bool = True) -> list[Problem]:
    """Returns the biases that overflow even so."""
    if not any(isinstance(x, DerivedObserverOrFakeQuantize) for x in model.children()):
        return []
    index, problems = GraphIndex(model), []
    for call, bias in _biases(index).items():
        observer, tensor, layer = index.observer_at[call], index.tensor(call), min(call.users)
        if (load := _load_of(bias, observer, tensor)).max() <= 1:
            continue
        weight = index.observer_at.get(ops.arguments(layer).get("weight"))  # type: ignore[arg-type]
        if may_raise_scales and any(weight is source for source in vars(observer)["obs_or_fqs"]):
            scale, zero = qparams_of(weight)
            factors = (load / _ROOM).where(load > 1, 1).to(scale)
            if scale.numel() == len(factors):
                override_qparams(weight, scale * factors.view_as(scale), zero)
            elif scale.numel() == 1:
                override_qparams(weight, scale * factors.max(), zero)
        if _load_of(bias, observer, tensor).max() > 1:
            problems.append(Problem.at("bias-overflow", _MESSAGE, (tensor, layer)))
    return problems
