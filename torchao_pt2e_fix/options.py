"""The choices that a caller can make."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .compat.names import FixedQParamsQuantizationSpec, QuantizationSpec

PATTERN_OPTIONS = ("isolate", "keep_float")
WRITES = ("in-place", "rewrite", "buffers")
RELEASES = ("0.7", "0.6", "0.5", "0.4")  # whose states have no record
RECORD_KEY = "torchao_pt2e_fix_record"  # in a state's metadata, and an attribute of its tensors


@dataclass(frozen=True)
class SavedLayout:
    """What `Options` keeps of a state that it gets as `layout`. See `saving/record.py`."""

    record: str = field(repr=False)

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "SavedLayout":
        records = {getattr(tensor, RECORD_KEY, None) for tensor in state.values()} - {None}
        if not records:
            metadata = getattr(state, "_metadata", {})
            records = {entry.get(RECORD_KEY) for entry in metadata.values()} - {None}
        if len(records) > 1:
            raise ValueError(
                "layout got a state that holds several quantized models. Pass a dict with the "
                "entries of only the one that is being prepared."
            )
        if not records:
            raise ValueError(
                "layout got a state with no record of its groups. Stock, safetensors and our "
                f"releases before 0.8 save none. Name the release instead, as one of {RELEASES}."
            )
        return cls(str(records.pop()))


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
        layout: Puts the observers where a saved state has them, so that it loads. Give the state
            itself, which also brings its `writes`. For one from before 0.8, give its release:
            "0.7", "0.6", "0.5" or "0.4". The last also serves for stock and earlier releases.

    Raises:
        TypeError: If a pattern is no string, or `fallback_spec` is no plain or fixed spec.
        ValueError: If `writes` or `layout` has another value than those above, or if the state has
            no record of its groups.

    Example::

        prepared = prepare_pt2e(exported, quantizer, options=Options(keep_float=["head"]))
    """

    fallback_spec: QuantizationSpec | FixedQParamsQuantizationSpec | None = None
    isolate: Sequence[str] = ()
    exact: bool = False
    keep_float: Sequence[str] = ()
    writes: str = WRITES[0]
    layout: str | Mapping[str, Any] | SavedLayout | None = None

    def __post_init__(self) -> None:
        allowed = (QuantizationSpec, FixedQParamsQuantizationSpec, type(None))
        if not isinstance(self.fallback_spec, allowed):
            raise TypeError(
                "fallback_spec must be a QuantizationSpec or a FixedQParamsQuantizationSpec from "
                f"torchao.quantization.pt2e.quantizer, not {self.fallback_spec!r}."
            )
        if self.writes not in WRITES:
            raise ValueError(f"writes must be one of {WRITES}, not {self.writes!r}.")
        if isinstance(self.layout, Mapping):
            object.__setattr__(self, "layout", saved := SavedLayout.of(self.layout))
            writes = json.loads(saved.record)["options"].get("writes", WRITES[0])
            object.__setattr__(self, "writes", writes)
        if self.layout not in (None, *RELEASES) and not isinstance(self.layout, SavedLayout):
            raise ValueError(f"layout must be a state or one of {RELEASES}, not {self.layout!r}.")
        for option in PATTERN_OPTIONS:
            object.__setattr__(self, option, as_patterns(option, getattr(self, option)))

    def chosen(self) -> dict[str, Any]:
        """Return those of the options that are plain data, and differ from the defaults."""
        chosen = {}
        for name in ("isolate", "exact", "keep_float", "writes", "layout"):
            value = getattr(self, name)
            if value != getattr(Options, name) and not isinstance(value, SavedLayout):
                chosen[name] = value
        return chosen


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
