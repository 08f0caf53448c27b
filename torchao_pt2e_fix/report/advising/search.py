"""Find a short list of ops to cure.

The groups take the cure from the noisiest on, and bisection finds how many it takes. Then the ops
that are not needed go back. `tune` bisects in the same way, over steps of its own.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from ..records import Group

Ops: TypeAlias = tuple[str, ...]
Judge: TypeAlias = Callable[[Ops], bool]


def steps_of(groups: Iterable[Group]) -> list[Ops]:
    """The names of the ops that each group adds to those of the groups before it."""
    steps, seen = [], set[str]()
    for group in groups:
        names = dict.fromkeys(site.consumer or site.tensor for site in group.sites)
        if new := tuple(name for name in names if name not in seen):
            steps.append(new)
            seen.update(new)
    return steps


def joined(steps: Iterable[Ops]) -> Ops:
    return tuple(name for step in steps for name in step)


def fewest_steps(steps: Sequence[Ops], counts: Sequence[int], passes: Judge) -> int | None:
    """The first of the rising `counts` with which so many steps pass, if more steps never harm."""
    at = bisect.bisect_left(counts, True, key=lambda count: passes(joined(steps[:count])))
    return counts[at] if at < len(counts) else None


def pruned(ops: Ops, units: Iterable[Ops], can_go: Callable[[Ops, Ops], bool]) -> Ops:
    """`ops` without each of the `units` in turn, if it `can_go` and leave the second argument."""
    for unit in units:
        fewer = tuple(name for name in ops if name not in unit)
        if len(fewer) < len(ops) and can_go(unit, fewer):
            ops = fewer
    return ops
