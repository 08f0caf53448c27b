"""Find the ops that the patterns of `Options.isolate` and `Options.keep_float` name."""

from __future__ import annotations

import bisect
import dataclasses
import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Iterable

from torch.fx import GraphModule, Node

from ..options import PATTERN_OPTIONS, Options
from ..problems import AnnotationError
from ..sites import module_paths, nearest

_WILDCARD = re.compile(r"[*?\[\]]")


def _starting_with(prefix: str, names: list[str]) -> range:
    """Where the sorted `names` start with `prefix`."""
    return range(bisect.bisect_left(names, prefix), bisect.bisect(names, prefix + "\U0010ffff"))


class OpIndex:
    """The nodes of a model and of its subgraphs, by node name and by module path."""

    def __init__(self, model: GraphModule) -> None:
        self._model = model

    @functools.cached_property
    def _named(self) -> dict[str, list[Node]]:
        named = defaultdict(list)
        for module in self._model.modules():
            if isinstance(module, GraphModule):
                for node in module.graph.nodes:
                    for name in (node.name, *module_paths(node)):
                        named[name].append(node)
        return dict(named)

    @functools.cached_property
    def _forwards(self) -> list[str]:
        return sorted(self._named)

    @functools.cached_property
    def _backwards(self) -> list[str]:
        return sorted(name[::-1] for name in self._named)

    def names(self, pattern: str) -> list[str]:
        """The names that match. A glob is tried only on those with its plain start or end."""
        if pattern in self._named:
            return [pattern]
        plain = _WILDCARD.split(pattern)
        by_start = _starting_with(plain[0], self._forwards)
        by_end = _starting_with(plain[-1][::-1], self._backwards)
        if len(by_start) <= len(by_end):
            candidates = [self._forwards[at] for at in by_start]
        else:
            candidates = [self._backwards[at][::-1] for at in by_end]
        return [name for name in candidates if fnmatch.fnmatchcase(name, pattern)]

    def ops(self, patterns: Iterable[str]) -> set[Node]:
        names = {name for pattern in patterns for name in self.names(pattern)}
        return {node for name in names for node in self._named[name]}

    def require(self, option: str, patterns: Iterable[str]) -> None:
        """Raise if a pattern matches nothing."""
        for pattern in patterns:
            if not self.names(pattern):
                raise AnnotationError(
                    f"The {option} pattern {pattern!r} matches no node name and no module path. "
                    + nearest(pattern, self._named)
                )

    def with_matching_patterns(self, options: Options) -> Options:
        """`options` without the patterns that match nothing here."""
        kept = {name: list(filter(self.names, getattr(options, name))) for name in PATTERN_OPTIONS}
        return dataclasses.replace(options, isolate=kept["isolate"], keep_float=kept["keep_float"])
