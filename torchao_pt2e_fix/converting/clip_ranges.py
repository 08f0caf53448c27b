"""The ranges that a backend relies on when it deletes a fused clip.

`sharing/clips.py` keeps such a clip's observer from seeing values beyond the clip's bounds. Any
step that later changes the observer's scale must stay within them too.
"""

from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from ..compat.names import Q_ANNOTATION_KEY
from ..compat.observers import override_qparams
from ..graph import ops
from ..graph.bounds import ANY, Bounds, clip_bounds
from ..graph.index import GraphIndex
from ..observing.records import recorded_backend
from ..observing.statistics import calibrated_range, limits_of, qparams_of
from ..sharing.annotations import is_annotated


def _fused_clips(index: GraphIndex) -> Iterator[tuple[Node, torch.nn.Module]]:
    """Yield each clip that the backend may delete, with the observer of its result."""
    deleted = recorded_backend(index.model).deleted_clips
    for call, observer in index.observer_at.items():
        clip = call.all_input_nodes[0]
        if ops.plain_name(clip) not in deleted or clip.all_input_nodes[0] in index.observer_at:
            continue
        # Behind an op in float, the observer is only that of the next op's input.
        if is_annotated(clip) and clip.meta[Q_ANNOTATION_KEY].output_qspec is not None:
            yield clip, observer


def widest_ranges(index: GraphIndex) -> dict[torch.nn.Module, Bounds]:
    """For each observer behind a fused clip, return the bounds that its range must stay within."""
    widest: dict[torch.nn.Module, Bounds] = {}
    for clip, observer in _fused_clips(index):
        (low, high) = clip_bounds(clip) or ANY
        (least, most) = widest.get(observer, ANY)
        widest[observer] = max(low, least), min(high, most)
    return widest


def reach_the_middle_of_hardsigmoids(model: GraphModule) -> None:
    """Extend the range of a fused hardsigmoid to 0.5, if calibration stayed below that.

    Cortex-M turns `x / 6 + 0.5` into a scale and a zero point for the layer before it. That zero
    point is the integer that stands for 0.5, so the range must have one.
    """
    if "hardsigmoid" not in recorded_backend(model).deleted_clips:
        return
    for clip, observer in _fused_clips(GraphIndex(model)):
        if ops.plain_name(clip) == "hardsigmoid" and calibrated_range(observer):
            scale, zero = qparams_of(observer)
            least = 0.5 / (limits_of(observer)[1] - zero).clamp(min=1)
            override_qparams(observer, scale.maximum(least.to(scale)), zero)
