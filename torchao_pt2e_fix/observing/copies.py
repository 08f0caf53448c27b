"""Copy a new observer in the place of building the same one again.

Quantizers put one spec on thousands of sites, and building its observers is a third of `prepare`.
"""

from __future__ import annotations

from typing import Any

from .. import _compat
from .._compat import PartialWrapper, QuantizationSpec
from ..sharing.annotations import Spec
from .observers import Observer, ObserverBySite, create_observer


def _always_builds_the_same(constructor: Any) -> bool:
    """Whether no code but torchao's runs when `constructor` is called."""
    while isinstance(constructor, PartialWrapper) and not constructor.callable_args:
        constructor = constructor.p.func
    return _compat.is_own_observer_class(constructor)


class CopyingCreator:
    """Gives what `create_observer` would. It serves one model, before any observer has run."""

    def __init__(self) -> None:
        self._originals: dict[int, Any] = {}  # by spec

    def __call__(self, spec: Spec, of_sources: ObserverBySite, is_qat: bool) -> Observer:
        if id(spec) in self._originals:
            return _compat.copy_flat_module(self._originals[id(spec)])
        observer = create_observer(spec, of_sources, is_qat)
        if isinstance(spec, QuantizationSpec) and observer is not None:
            if _always_builds_the_same(spec.observer_or_fake_quant_ctr):
                if _compat.is_flat_module(observer):
                    self._originals[id(spec)] = observer
        return observer
