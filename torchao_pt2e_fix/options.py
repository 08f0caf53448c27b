"""The choices that a caller can make."""

from collections.abc import Sequence
from dataclasses import dataclass

from .compat.names import FixedQParamsQuantizationSpec, QuantizationSpec

PATTERN_OPTIONS = ("isolate", "keep_float")
WRITES = ("in-place", "rewrite", "buffers")
LAYOUTS = (None, "0.6", "0.5", "0.4")
BASE_LAYOUTS = (None, "0.5", "0.4")  # See `Options.base_layout`.


@dataclass(frozen=True)
class Options:
    """How `prepare` departs from its defaults.

    Attributes:
        fallback_spec: The spec for a ring of shared specs that has none nearby to adopt.
        isolate: Node names or module paths, with globs. The input edges of these ops take
            part in no implicit link.
        exact: An implicit link also needs equal observer constructors, and no opt-out on
            either side.
        keep_float: Patterns as for `isolate`. These ops are left unannotated.
        writes: What becomes of in-place writes. "in-place" clears observers out of their way.
            "rewrite" writes those to intermediates out of place, for the quantizer to annotate.
            "buffers" looks after buffers alone, and can lose the other writes as stock does.
        layout: "0.6", "0.5" or "0.4" puts the observers where that release did, faults included, so
            that a state which it saved fits. "0.4" also serves for stock and all earlier releases.
    """

    fallback_spec: QuantizationSpec | FixedQParamsQuantizationSpec | None = None
    isolate: Sequence[str] = ()
    exact: bool = False
    keep_float: Sequence[str] = ()
    writes: str = WRITES[0]
    layout: str | None = None

    def __post_init__(self) -> None:
        allowed = (QuantizationSpec, FixedQParamsQuantizationSpec, type(None))
        if not isinstance(self.fallback_spec, allowed):
            raise TypeError(
                "fallback_spec must be a QuantizationSpec or a FixedQParamsQuantizationSpec from "
                f"torchao.quantization.pt2e.quantizer, not {self.fallback_spec!r}."
            )
        if self.writes not in WRITES:
            raise ValueError(f"writes must be one of {WRITES}, not {self.writes!r}.")
        if self.layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {LAYOUTS}, not {self.layout!r}.")
        for option in PATTERN_OPTIONS:
            object.__setattr__(self, option, as_patterns(option, getattr(self, option)))

    @property
    def base_layout(self) -> str | None:
        """The layout for writes, fused kernels and scales, which are in "0.6" as they are now."""
        return None if self.layout == "0.6" else self.layout


def as_patterns(option: str, given: Sequence[str] | None) -> tuple[str, ...]:
    patterns = (given,) if isinstance(given, str) else tuple(given or ())
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{option} takes node names and module paths as strings, not {pattern!r}. "
                "For a node, pass node.name."
            )
    return tuple(map(str, patterns))


def check_options(options: object) -> None:
    if options is not None and not isinstance(options, Options):
        raise TypeError(f"options must be an Options(...) or None, not {options!r}.")
