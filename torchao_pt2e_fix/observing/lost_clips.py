"""Find the fused clips whose own observers defeat the saturation, whatever they share with.

The observer is asked, and not the spec, since an argument such as `reduce_range` changes its grid.
"""

from collections.abc import Mapping

import torch

from ..compat.backends import Backend
from ..compat.names import pt2e
from ..compat.observers import integer_limits
from ..graph.bounds import Bounds
from ..problems import Problem
from ..sharing.clips import fused_clips
from ..sharing.resolution import Resolution
from ..sites import EdgeOrNode
from .observers import Observer
from .statistics import dtype_of, inner, levels_of, limits_of, range_of_grid

_CANNOT_SATURATE = (
    "This backend's lowering leaves this clip to the saturation of its integer result. But with "
    "this spec the range reaches beyond the clip's bounds, so the lowered model {}"
)
_LOSES_IT = (
    "loses the clip, or fails. Clip at bounds that enclose zero, use affine activations over the "
    "whole range of their dtype, or keep the clip in float."
)
_CLIPS_LOWER = (
    "clips {} of its {} quantization steps lower than in Python. One step costs a few dB, and "
    "many ruin the model. To avoid that, let quant_min be the least integer of the dtype, and do "
    "not use reduce_range."
)


def saturates_at(observer: torch.nn.Module, bounds: Bounds) -> bool:
    """Whether the ends of the observer's present grid lie within a clip's bounds, once rounded."""
    low, high = range_of_grid(observer)
    half_step = (high - low) / (levels_of(observer) - 1) / 2
    return bounds[0] - half_step <= low and high <= bounds[1] + half_step


def _may_pass(observer: torch.nn.Module, bounds: Bounds) -> bool:
    """Whether the observer's range can reach beyond the bounds, though no value does."""
    if isinstance(inner(observer), pt2e.FixedQParamsObserver):
        return not saturates_at(observer, bounds)
    low, high = bounds
    is_symmetric = "symmetric" in str(getattr(inner(observer), "qscheme", ""))
    return low > 0 or high < 0 or (is_symmetric and low != -high)


def find_lost_clips(
    resolution: Resolution, observers: Mapping[EdgeOrNode, Observer], backend: Backend
) -> list[Problem]:
    problems = []
    for clip, bounds in fused_clips(resolution, backend).items():
        observer = observers.get(clip)
        if observer is None or not (limits := integer_limits(dtype_of(observer))):
            continue
        least, most = limits
        spare = limits_of(observer)[0] - least
        if _may_pass(observer, bounds):
            problems.append(Problem.at("clip-lost", _CANNOT_SATURATE.format(_LOSES_IT), clip))
        elif bounds[0] == 0 and spare > 0 and not backend.saturates_at_quant_min:
            effect = _CLIPS_LOWER.format(spare, most - least + 1)
            problems.append(Problem.at("clip-lost", _CANNOT_SATURATE.format(effect), clip))
    return problems
