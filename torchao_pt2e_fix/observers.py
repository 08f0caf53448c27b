"""From a spec to its observer or fake quantize."""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
from collections.abc import Hashable
from typing import Any

import torch

from ._compat import (
    DerivedObserverOrFakeQuantize,
    DerivedQuantizationSpec,
    EdgeOrNode,
    FakeQuantize,
    FixedQParamsFakeQuantize,
    FixedQParamsObserver,
    FixedQParamsQuantizationSpec,
    FusedMovingAvgObsFakeQuantize,
    PartialWrapper,
    QuantizationSpec,
)
from .errors import AnnotationError, describe
from .sharing import _make_observers, _Resolution, _resolve

PER_CHANNEL = (
    torch.per_channel_affine,
    torch.per_channel_symmetric,
    torch.per_channel_affine_float_qparams,
)
_IMMUTABLE = (
    *(int, float, str, type(None), type, enum.Enum, types.FunctionType),
    *(torch.dtype, torch.qscheme, torch.device),
)


def _unwrap(constructor: Any) -> tuple[Any, dict[str, Any]]:
    """The class behind any number of `with_args`, and the keywords bound to it."""
    keywords: dict[str, Any] = {}
    while isinstance(constructor, PartialWrapper):
        keywords = {**constructor.p.keywords, **keywords}
        constructor = constructor.p.func
    return constructor, keywords


def _is_immutable(value: Any) -> bool:
    if isinstance(value, PartialWrapper):
        target, keywords = _unwrap(value)
        return _is_immutable(target) and all(map(_is_immutable, keywords.values()))
    return isinstance(value, _IMMUTABLE)


def _arguments(spec: Any) -> dict[str, Any]:
    """A spec's fields. What could be changed in place is copied, so observers never share it."""
    fields = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    return {k: v if _is_immutable(v) else copy.deepcopy(v) for k, v in fields.items()}


def _value_key(value: Any) -> Hashable:
    if isinstance(value, PartialWrapper):
        target, keywords = _unwrap(value)
        keywords |= value.callable_args
        bound = frozenset((name, _value_key(item)) for name, item in keywords.items())
        return (target, bound) if bound else target
    if isinstance(value, torch.Tensor):
        return repr(value.tolist())
    return value if isinstance(value, Hashable) else repr(value)


def constructor_key(spec: Any) -> Hashable:
    """Equal for specs whose observers are built alike, even by two calls of `with_args`."""
    if isinstance(spec, DerivedQuantizationSpec):
        return _value_key(spec.derive_qparams_fn)
    return _value_key(getattr(spec, "observer_or_fake_quant_ctr", None))


def _named_per_channel(constructor: Any) -> bool:
    return "PerChannel" in getattr(_unwrap(constructor)[0], "__name__", "")


def _sets_axis(constructor: Any) -> bool:
    keywords = _unwrap(constructor)[1]
    inner = _unwrap(keywords.get("observer"))[1]
    return "ch_axis" in {**keywords, **inner, **getattr(constructor, "callable_args", {})}


def stock_drops_axis(spec: Any) -> bool:
    """Whether the spec has a channel axis that stock never hands to the constructor."""
    return (
        isinstance(spec, QuantizationSpec)
        and spec.ch_axis is not None
        and spec.qscheme in PER_CHANNEL
        and not _named_per_channel(spec.observer_or_fake_quant_ctr)
    )


def axis_is_ours_to_set(spec: Any) -> bool:
    return stock_drops_axis(spec) and not _sets_axis(spec.observer_or_fake_quant_ctr)


def _create_plain(spec: Any) -> Any:
    arguments = _arguments(spec)
    constructor = arguments.pop("observer_or_fake_quant_ctr")
    if not _named_per_channel(constructor):
        del arguments["ch_axis"]
    observer = constructor.with_args(**arguments)()
    if not axis_is_ours_to_set(spec) or getattr(observer, "ch_axis", spec.ch_axis) == spec.ch_axis:
        return observer
    if isinstance(observer, FusedMovingAvgObsFakeQuantize):
        # The fused kernel knows only axis 0. Its base class has the same arguments and state.
        if type(observer) is not FusedMovingAvgObsFakeQuantize:
            return observer
        constructor = FakeQuantize.with_args(**_unwrap(constructor)[1])
    try:
        return constructor.with_args(**arguments, ch_axis=spec.ch_axis)()
    except TypeError:
        return observer  # The class fixes its own axis. A warning says so.


def _create_obs_or_fq_from_qspec(spec: Any, sources: dict[EdgeOrNode, Any], is_qat: bool) -> Any:
    """The observer for a spec that is not shared. `sources` serves derived specs."""
    if spec is None:
        return None
    if isinstance(spec, DerivedQuantizationSpec):
        names = ("dtype", "derive_qparams_fn", "quant_min", "quant_max", "qscheme", "ch_axis")
        return DerivedObserverOrFakeQuantize(
            obs_or_fqs=[sources[site] for site in spec.derived_from],
            **{name: getattr(spec, name) for name in names},
        )
    if isinstance(spec, FixedQParamsQuantizationSpec):
        fixed = FixedQParamsObserver.with_args(**_arguments(spec))
        return FixedQParamsFakeQuantize(observer=fixed) if is_qat else fixed()
    if not isinstance(spec, QuantizationSpec):
        raise TypeError(f"torchao has no observer for a {type(spec).__name__}")
    return _create_plain(spec)


def make_observers(
    groups: dict[EdgeOrNode, int], resolution: _Resolution, is_qat: bool
) -> dict[EdgeOrNode, Any]:
    """One observer a group, by site. A constructor that fails is reported with its site."""

    def create(site: EdgeOrNode, sources: dict[EdgeOrNode, Any]) -> Any:
        try:
            return _create_obs_or_fq_from_qspec(resolution.specs[site], sources, is_qat)
        except (TypeError, ValueError, AttributeError, AssertionError, RuntimeError) as error:
            raise AnnotationError(
                f"No observer can be made for {describe(site)}: {error!r}. Give it a spec whose "
                f"fields suit its observer class. The spec is {resolution.specs[site]!r}."
            ) from error

    return _make_observers(groups, resolution, create)


def _get_obs_or_fq_map(
    edge_or_node_to_group_id: dict[EdgeOrNode, int],
    edge_or_node_to_qspec: dict[EdgeOrNode, Any],
    is_qat: bool,
) -> dict[EdgeOrNode, Any]:
    """Make one observer for each group, from the spec of its first owner."""
    resolution = _resolve(edge_or_node_to_qspec)

    def create(site: EdgeOrNode, sources: dict[EdgeOrNode, Any]) -> Any:
        return _create_obs_or_fq_from_qspec(resolution.specs[site], sources, is_qat)

    return _make_observers(edge_or_node_to_group_id, resolution, create)
