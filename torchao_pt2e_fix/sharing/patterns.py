"""Find the ops that a pattern names, by node name, by module path or by address.

`graph/addresses.py` says what an address is.
"""

import bisect
import dataclasses
import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Iterable

from torch.fx import GraphModule, Node

from ..graph.addresses import find_addresses, is_address, module_in
from ..graph.index import GraphIndex
from ..graph.ops import graphs_of
from ..options import PATTERN_OPTIONS, Options
from ..problems import AnnotationError, Problem
from ..sites import module_paths, nearest

_WILDCARD = re.compile(r"[*?\[\]]")


def _starting_with(prefix: str, names: list[str]) -> range:
    """Where the sorted `names` start with `prefix`."""
    return range(bisect.bisect_left(names, prefix), bisect.bisect(names, prefix + "\U0010ffff"))


class OpIndex:
    """The nodes of a model and of its subgraphs, by node name, by module path and by address."""

    def __init__(self, model: GraphModule) -> None:
        self._model = model

    @functools.cached_property
    def _addresses(self) -> dict[Node, str]:
        indices = map(GraphIndex, graphs_of(self._model))
        return {node: at for index in indices for node, at in find_addresses(index).items()}

    @functools.cached_property
    def _at_address(self) -> dict[str, list[Node]]:
        nodes = defaultdict(list)
        for node, address in self._addresses.items():
            nodes[address].append(node)
        return dict(nodes)

    def portable(self, name: str) -> str:
        """Return the address of the node so named. Any other name is returned as it is."""
        nodes = (node for node in self._named.get(name, ()) if node.name == name)
        return next((self._addresses.get(node, name) for node in nodes), name)

    @functools.cached_property
    def _named(self) -> dict[str, list[Node]]:
        named = defaultdict(list)
        for graph in graphs_of(self._model):
            for node in graph.graph.nodes:
                for name in (node.name, *module_paths(node)):
                    named[name].append(node)
        return dict(named)

    @functools.cached_property
    def _forwards(self) -> list[str]:
        return sorted(self._named)

    @functools.cached_property
    def _backwards(self) -> list[str]:
        return sorted(name[::-1] for name in self._named)

    def _nodes(self, pattern: str) -> list[Node]:
        """Return the nodes that match. It is tried as an address only if no name matches it."""
        if (names := self._names(pattern)) or not is_address(pattern):
            return [node for name in names for node in self._named[name]]
        if pattern in self._at_address:
            return self._at_address[pattern]
        return [x for x, at in self._addresses.items() if fnmatch.fnmatchcase(at, pattern)]

    def _names(self, pattern: str) -> list[str]:
        """Return the node names and module paths that match.

        A glob is tried only on the names that have its plain start, or on those that have its
        plain end, whichever are fewer. Otherwise n globs on n names would take quadratic time.
        """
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
        return {node for pattern in patterns for node in self._nodes(pattern)}

    def why_unmatched(self, option: str, pattern: str) -> str | None:
        """Return a message for a pattern that matches nothing, or None if it matches."""
        if self._nodes(pattern):
            return None
        if is_address(pattern):
            start = f"The {option} pattern {pattern!r} is the address of no op in this graph."
            return f"{start} {nearest(pattern, self._at_address)}"
        start = f"The {option} pattern {pattern!r} matches no node name and no module path."
        return f"{start} {nearest(pattern, self._named)}"

    def require(self, option: str, patterns: Iterable[str]) -> None:
        """Raise if a pattern matches nothing. An address only warns, since exports differ."""
        absent = []
        for pattern in (pattern for pattern in patterns if not self._nodes(pattern)):
            lacks_its_module = module_in(pattern) and not self._names(module_in(pattern))
            if not is_address(pattern) or lacks_its_module:
                raise AnnotationError(self.why_unmatched(option, pattern))
            absent.append(pattern)
        if absent:
            more = f" Nor are {len(absent) - 1} more." if absent[1:] else ""
            Problem("pattern-unused", f"{self.why_unmatched(option, absent[0])}{more}").warn()

    def fitted(self, options: Options) -> tuple[Options, dict[tuple[str, str], str]]:
        """Return `options` without the patterns that match nothing here, and a message for each."""
        unmatched = {}
        for option in PATTERN_OPTIONS:
            for pattern in getattr(options, option):
                if message := self.why_unmatched(option, pattern):
                    unmatched[option, pattern] = message
        isolate = [x for x in options.isolate if ("isolate", x) not in unmatched]
        keep_float = [x for x in options.keep_float if ("keep_float", x) not in unmatched]
        return dataclasses.replace(options, isolate=isolate, keep_float=keep_float), unmatched
