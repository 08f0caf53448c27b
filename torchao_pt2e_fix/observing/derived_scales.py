"""Ask a derived observer for its scale, and name the place if the user's function fails."""

import copy
from typing import Any

import torch
from torch.fx import Node

from ..compat.names import pt2e
from ..compat.observers import cache_qparams
from ..problems import AnnotationError
from ..sites import describe
from .statistics import is_waiting_for_calibration, qparams_of


def derived_scale(observer: torch.nn.Module, tensor: Node) -> torch.Tensor | None:
    """Return a derived observer's scale for `tensor`, or None if its sources have seen no data.

    If the user's `derive_qparams_fn` raises or gives the wrong shape, the error says where.
    """
    is_derived = isinstance(observer, pt2e.DerivedObserverOrFakeQuantize)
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
