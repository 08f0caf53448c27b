"""The error and the warning."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence

_SHOWN = 3


class AnnotationError(ValueError):
    """The annotations or the options cannot be applied. `prepare` has not changed the graph."""


class RefusedError(AnnotationError, AssertionError):
    """An `AnnotationError` for input that stock refuses with an `AssertionError`."""


class AnnotationWarning(UserWarning):
    """A step guessed, corrected stock's result, or saw the model lose something."""


def _caller_level() -> int:
    """The `stacklevel` of the first frame outside this package, torch and torchao."""
    frame, level = inspect.currentframe(), 0
    inside = (__package__, "torch", "torchao", "contextlib")
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in inside:
        frame, level = frame.f_back, level + 1
    return level


def warn(
    kind: str,
    message: str,
    places: Sequence[object] = (),
    category: type[Warning] = AnnotationWarning,
) -> None:
    """Emit one warning, with a count and the first few places, at the user's own line."""
    lines = [f"{kind}: {message}", *map(str, places[:_SHOWN])]
    if places:
        lines[0] += f" {len(places)} place{'s' * (len(places) > 1)}:"
    if len(places) > _SHOWN:
        lines.append(f"and {len(places) - _SHOWN} more")
    warnings.warn("\n  ".join(lines), category, stacklevel=_caller_level())
