"""When two specs count as equal."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from ..compat.names import DerivedQuantizationSpec, PartialWrapper
from .annotations import Spec

COMPARED_FIELDS = (
    *("dtype", "is_dynamic", "quant_min", "quant_max"),
    *("qscheme", "ch_axis", "scale", "zero_point"),
)


def unwrap(constructor: object) -> tuple[object, dict[str, object]]:
    """The class behind any number of `with_args`, and the keywords bound to it."""
    keywords: dict[str, object] = {}
    while isinstance(constructor, PartialWrapper):
        keywords = {**constructor.p.keywords, **keywords}
        constructor = constructor.p.func
    return constructor, keywords


def fields_key(spec: Spec) -> Hashable:
    """Equal for specs that agree on the fields that an implicit link compares."""
    values = [getattr(spec, name, ...) for name in COMPARED_FIELDS]
    # A tensor compares by value but hashes by identity, and a list has no hash.
    values = [v.tolist() if hasattr(v, "tolist") else v for v in values]
    return tuple(v if isinstance(v, Hashable) else repr(v) for v in values)


def _value_key(value: object) -> Hashable:
    if isinstance(value, PartialWrapper):
        target, keywords = unwrap(value)
        keywords |= value.callable_args
        bound = frozenset((name, _value_key(item)) for name, item in keywords.items())
        return (target, bound) if bound else target
    if isinstance(value, torch.Tensor):
        return repr(value.tolist())
    return value if isinstance(value, Hashable) else repr(value)


def constructor_key(spec: Spec) -> Hashable:
    """Equal for specs whose observers are built alike, even by two calls of `with_args`."""
    if isinstance(spec, DerivedQuantizationSpec):
        return _value_key(spec.derive_qparams_fn)
    return _value_key(getattr(spec, "observer_or_fake_quant_ctr", None))
