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
    """The choices for `prepare_pt2e`, `prepare_qat_pt2e` and `install`. It is immutable.

    A pattern is a node name, a module path or an address, and may have globs.

    Args:
        fallback_spec: The spec for a ring of shared specs that has none nearby to adopt.
        isolate: Patterns. The inputs of these ops get their own observers, unless the quantizer
            explicitly asks to share them.
        exact: Two sites then share implicitly only if their observers are built alike, and
            neither op has opted out.
        keep_float: Patterns. These ops are not quantized.
        writes: What becomes of in-place writes. "in-place" moves observers out of their way.
            "rewrite" turns writes to intermediate tensors into out-of-place ops, which the
            quantizer can annotate. "buffers" protects only buffers, and can lose other writes.
        layout: "0.6", "0.5" or "0.4" prepares and converts as that release did, faults included, so
            that a state which it saved fits. "0.4" also serves for stock and earlier releases.

    Raises:
        TypeError: If a pattern is no string, or `fallback_spec` is no plain or fixed spec.
        ValueError: If `writes` or `layout` has another value than those above.

    Example::

        prepared = prepare_pt2e(exported, quantizer, options=Options(keep_float=["head"]))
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
    """Return an option's value as a tuple of strings. A single string is one pattern."""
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
