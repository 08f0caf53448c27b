"""The choices that a caller can make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ._compat import FixedQParamsQuantizationSpec, QuantizationSpec


@dataclass(frozen=True)
class Options:
    """How `prepare` departs from its defaults.

    Attributes:
        fallback_spec: The spec for a ring of shared specs that has no other to adopt.
        isolate: Node names or module paths, with globs. The input edges of these ops take
            part in no implicit link.
        exact: An implicit link also needs equal observer constructors, and no opt-out on
            either side.
    """

    fallback_spec: QuantizationSpec | FixedQParamsQuantizationSpec | None = None
    isolate: Sequence[str] = ()
    exact: bool = False

    def __post_init__(self) -> None:
        allowed = (QuantizationSpec, FixedQParamsQuantizationSpec, type(None))
        if not isinstance(self.fallback_spec, allowed):
            raise TypeError(
                "fallback_spec must be a QuantizationSpec or a FixedQParamsQuantizationSpec from "
                f"torchao.quantization.pt2e.quantizer, not {self.fallback_spec!r}."
            )
        patterns = (self.isolate,) if isinstance(self.isolate, str) else tuple(self.isolate or ())
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise TypeError(
                    f"isolate takes node names and module paths as strings, not {pattern!r}. "
                    "For a node, pass node.name."
                )
        object.__setattr__(self, "isolate", tuple(map(str, patterns)))


def check_options(options: object) -> None:
    if options is not None and not isinstance(options, Options):
        raise TypeError(f"options must be an Options(...) or None, not {options!r}.")
