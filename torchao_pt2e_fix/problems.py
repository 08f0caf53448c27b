"""One record for whatever deserves a look. It becomes a warning, an error or a finding."""

from __future__ import annotations

import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from .sites import EdgeOrNode, Site

_SHOWN = 3


class AnnotationError(ValueError):
    """Raised if the annotations or the options cannot be applied.

    The message names the op, the line of the model and the remedy. No observer has been inserted,
    but the quantizer's passes have run, so export again before you retry.

    Example::

        try:
            prepared = prepare_pt2e(exported, quantizer)
        except AnnotationError as error:
            print(error)
    """


class RefusedError(AnnotationError, AssertionError):
    """An `AnnotationError` for input that stock refuses with an `AssertionError`."""


class AnnotationWarning(UserWarning):
    """Tells that a step guessed, corrected stock's result, or saw the model lose something.

    The message starts with the warning's kind. docs/usage.md lists the kinds.

    Example::

        warnings.simplefilter("error", AnnotationWarning)  # a strict mode
    """


@dataclass(frozen=True)
class Problem:
    """Something that deserves the user's attention. A report calls it a `Finding`.

    Attributes:
        kind: A stable name, such as "ring". docs/usage.md and docs/explain.md list them.
        message: What is the matter, and what to do.
        sites: Where it is.
    """

    kind: str
    message: str
    sites: tuple[Site, ...] = ()
    is_fatal: bool = field(default=False, repr=False, compare=False)  # The model cannot run.

    @classmethod
    def at(cls, kind: str, message: str, *places: EdgeOrNode, is_fatal: bool = False) -> Problem:
        return cls(kind, message, tuple(map(Site.of, places)), is_fatal)

    def __str__(self) -> str:
        return self._text(self.message)

    def _text(self, message: str) -> str:
        more = [f"and {len(self.sites) - _SHOWN} more"] if len(self.sites) > _SHOWN else []
        return "\n  ".join([f"{self.kind}: {message}", *map(str, self.sites[:_SHOWN]), *more])

    def error(self) -> AnnotationError:
        return AnnotationError(f"At {self.sites[0]}: {self.message}")

    def warn(self, category: type[Warning] = AnnotationWarning) -> None:
        """Emit a warning with a count and the first few places, at the user's own line."""
        count = f" {len(self.sites)} place{'s' * (len(self.sites) > 1)}:" if self.sites else ""
        warnings.warn(self._text(self.message + count), category, stacklevel=_caller_level())


def merged(problems: Iterable[Problem]) -> list[Problem]:
    """Merge the problems that have the same message into one, with all of their places."""
    places: dict[tuple[str, str], dict[Site, None]] = defaultdict(dict)
    for problem in problems:
        places[problem.kind, problem.message] |= dict.fromkeys(problem.sites)
    return [Problem(*key, tuple(sites)) for key, sites in places.items()]


def warn_of(problems: Iterable[Problem]) -> None:
    """Raise the first problem that is fatal, or else emit one warning for each kind."""
    by_kind = defaultdict(list)
    for problem in problems:
        if problem.is_fatal:
            raise problem.error()
        by_kind[problem.kind].append(problem)
    for kind, same in by_kind.items():
        message = " ".join(list(dict.fromkeys(problem.message for problem in same))[:_SHOWN])
        Problem(kind, message, tuple(site for problem in same for site in problem.sites)).warn()


def _caller_level() -> int:
    """The `stacklevel` of the first frame outside this package, torch and torchao."""
    frame = inspect.currentframe()
    level = 0
    inside = (__package__, "torch", "torchao", "contextlib")
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in inside:
        frame = frame.f_back
        level = level + 1
    return level
