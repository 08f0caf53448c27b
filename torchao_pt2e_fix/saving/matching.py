"""Find, for each observer and each stored tensor of a model, its twin in a saved record.

Ops are matched by their addresses. Between two ops that compute, a tensor goes along a *path* of
views and observers. Views do not count, since two exports of one model differ in those:

    saved    linear -> A -> view -> A -> contiguous -> A -> matmul
    own      linear -> a -> view -> a -------------------> matmul        both calls of a get A

One graph may also have ops that the other lacks, as a decoder's prefill has a mask:

    saved    mul -> A ---------------> softmax
    own      mul -> a -> add -> b -> softmax                             a gets A, and b has no twin

But no op may stand in the place of another, and a path that both have must have the same observers.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..graph.addresses import kind_in, without_count
from .record import Entry, Role

_COMPUTING = (Role.OP, Role.LAYER, Role.OUTPUT)


class MismatchError(Exception):
    """The two graphs differ in a way that loading cannot bridge. The message says where."""


class Path(NamedTuple):
    source: int  # the place of an input, a stored tensor or an op that computes
    observers: list[int]  # in the order in which the tensor meets them

    def last(self) -> "Path":
        """Return the path with only the observer that its reader sees."""
        return Path(self.source, self.observers[-1:])


class Paths:
    """The entries of one graph, with the paths between its ops."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.ops = [at for at, entry in enumerate(entries) if entry.role in _COMPUTING]
        self.into: dict[int, dict[str, Path]] = {}  # for each op, by argument
        for op in self.ops:
            self.into[op] = {name: self._path_to(x) for name, x in entries[op].operands.items()}

    def _path_to(self, end: int) -> Path:
        observers = []
        while (entry := self.entries[end]).passes_on:
            if entry.role is Role.OBSERVER:
                observers.append(end)
            end = entry.operand
        return Path(end, observers[::-1])

    def dead_ends(self) -> Iterator[Path]:
        """Yield the paths whose observers feed no op, as for an unused part of a split."""
        read = {x for entry in self.entries for x in entry.operands.values()}
        for at, entry in enumerate(self.entries):
            if entry.passes_on and at not in read and (path := self._path_to(at)).observers:
                yield path

    def runs(self, observers: list[int], skips_no_ops: bool) -> list[list[int]]:
        """Split a path's observers into runs of one group.

        With `skips_no_ops`, an observer behind a view such as `x[:]` joins the run before it.
        """
        runs: list[list[int]] = []
        for at in observers:
            goes_on = runs and self.entries[runs[-1][-1]].group == self.entries[at].group
            if goes_on or (runs and skips_no_ops and self._follows_a_no_op(at)):
                runs[-1].append(at)
            else:
                runs.append([at])
        return runs

    def _follows_a_no_op(self, at: int) -> bool:
        while self.entries[at].role is Role.OBSERVER:
            at = self.entries[at].operand
        return self.entries[at].role is Role.NO_OP

    def name(self, at: int) -> str:
        """Name the tensor at this place, for a message."""
        entry = self.entries[self._path_to(at).source]
        return entry.address or next(iter(entry.keys), "an input")


def _were_renamed(own: Paths, saved: Paths) -> bool:
    """Whether the same ops now have other module paths, as in a model that was wrapped."""
    kinds = []
    layers = []
    for graph in (own, saved):
        entries = [graph.entries[op] for op in graph.ops]
        kinds.append([kind_in(entry.address) for entry in entries])
        layers.append({entry.address for entry in entries if entry.role is Role.LAYER})
    return kinds[0] == kinds[1] and layers[0].isdisjoint(layers[1])


def _like_ops(graph: Paths) -> dict[str, list[int]]:
    """Return the ops whose addresses differ only in their count."""
    found = defaultdict(list)
    for op in graph.ops:
        found[without_count(graph.entries[op].address)].append(op)
    return found


def match_ops(own: Paths, saved: Paths) -> dict[int, int]:
    """Return the saved twin of each op that has one."""
    own_like = _like_ops(own)
    saved_like = _like_ops(saved)
    if own_like.keys() != saved_like.keys() and _were_renamed(own, saved):
        return dict(zip(own.ops, saved.ops, strict=True))
    twins: dict[int, int] = {}
    undecided = []
    for name, like in own_like.items():
        if len(like) == len(saved_like[name]):
            twins.update(zip(like, saved_like[name], strict=True))
        else:
            undecided += like

    def first_source(graph: Paths, op: int) -> int | None:
        sources = (path.source for path in graph.into[op].values())
        return next((x for x in sources if x in graph.into), None)

    # Where one graph has more of these ops, the counts are shifted. So go by what they read.
    for op in sorted(undecided):
        source = first_source(own, op)
        while source is not None and source not in twins:
            source = first_source(own, source)
        candidates = saved_like[without_count(own.entries[op].address)]
        twinned = set(twins.values()) if candidates else set()
        for candidate in candidates:
            other = first_source(saved, candidate)
            while other is not None and other not in twinned:
                other = first_source(saved, other)
            if other == (None if source is None else twins[source]):
                twins[op] = candidate
                candidates.remove(candidate)
                break
    return twins


class Matching:
    """The twins of one graph's observers and stored tensors.

    Attributes:
        twins: For an observer's call or a stored tensor, the saved entries that it stands for. If
            there are several, the caller must see that they hold the same.
        ops: The twin of each op.
    """

    def __init__(self, own: list[Entry], saved: list[Entry], is_converted: bool) -> None:
        self.own = Paths(own)
        self.saved = Paths(saved)
        self.is_converted = is_converted
        self.ops = match_ops(self.own, self.saved)
        self._twinned = set(self.ops.values())
        self.twins: dict[int, list[int]] = defaultdict(list)
        for op, twin in sorted(self.ops.items()):
            self._match_operands(op, twin)
        self._match_dead_ends()
        self._match_around_lone_ops()

    def _place(self, op: int, name: str) -> str:
        entry = self.own.entries[op]
        return "an output" if entry.role is Role.OUTPUT else f"the {name} of {entry.address}"

    def _match_operands(self, op: int, twin: int) -> None:
        own = self.own.into[op]
        saved = self.saved.into[twin]
        role = self.own.entries[op].role
        if role is Role.LAYER and own.keys() != saved.keys():
            name = min(own.keys() ^ saved.keys())
            raise MismatchError(f"only one of the two has {self._place(op, name)}")
        for name in filter(saved.__contains__, own):
            place = self._place(op, name)
            if self._is_same_source(own[name].source, saved[name].source):
                self._match_path(own[name], saved[name], place)
            elif role is not Role.OUTPUT:  # Two methods may return different things.
                self._check_for_a_lone_op(own[name].source, saved[name].source, place)
                # A layer's bias derives its scale from the input's, so the two must travel
                # together.
                if role is Role.LAYER:
                    self._match_path(own[name].last(), saved[name].last(), place)

    def _is_same_source(self, own: int, saved: int) -> bool:
        if own in self.own.into:
            return self.ops.get(own) == saved
        return self.own.entries[own].role is self.saved.entries[saved].role

    def _check_for_a_lone_op(self, own: int, saved: int, place: str) -> None:
        """Raise unless an operand's two sources differ because only one graph has some op."""
        are_ops = own in self.own.into and saved in self.saved.into
        if are_ops and (own in self.ops) == (saved in self._twinned):
            here = self.own.name(own)
            there = self.saved.name(saved)
            raise MismatchError(f"{place} comes from {here} here, and from {there} in the state")

    def _match_path(self, own: Path, saved: Path, place: str) -> None:
        """Pair the observers on a path: call by call if that works out, or else run by run."""
        if (
            self.own.entries[own.source].role
            is self.saved.entries[saved.source].role
            is Role.STORED
        ):
            self.twins[own.source].append(saved.source)
        for own_runs, saved_runs in self._ways_to_pair(own.observers, saved.observers):
            if len(own_runs) == len(saved_runs):
                for own_run, saved_run in zip(own_runs, saved_runs, strict=True):
                    for call in own_run:
                        self._pair(call, saved_run[0], place)
                return
        here = len(own.observers)
        there = len(saved.observers)
        raise MismatchError(f"{place} is {_quantized(here)} here, and {_quantized(there)} there")

    def _ways_to_pair(
        self, own: list[int], saved: list[int]
    ) -> Iterator[tuple[list[list[int]], list[list[int]]]]:
        yield [[x] for x in own], [[x] for x in saved]
        for skips_no_ops in (False, True):
            yield self.own.runs(own, skips_no_ops), self.saved.runs(saved, skips_no_ops)
        # To quantize once more with the same scale changes nothing.
        scales = {
            repr((x.qparams, x.keys, x.kind)) for x in map(self.saved.entries.__getitem__, saved)
        }
        if self.is_converted and own and len(scales) == 1:
            yield [own], [saved]

    def _pair(self, own: int, saved: int, place: str) -> None:
        here = self.own.entries[own].kind
        there = self.saved.entries[saved].kind
        if here != there:
            raise MismatchError(f"{place} has '{here}' here, and '{there}' in the state")
        self.twins[own].append(saved)

    def _match_dead_ends(self) -> None:
        saved = defaultdict(list)
        for path in self.saved.dead_ends():
            saved[self.saved.name(path.source)].append(path)
        for path in self.own.dead_ends():
            if like := saved[self.own.name(path.source)]:
                for call, twin in zip(path.observers, like.pop(0).observers, strict=False):
                    self.twins.setdefault(call, [twin])

    def _match_around_lone_ops(self) -> None:
        """Pair the groups that are left, which lie on paths that only one of the graphs has.

        Such a group takes the one saved group that is left too, and that starts at the same op, or
        else ends at the same operand.
        """
        own_paired = {self.own.entries[at].group for at in self.twins}
        saved_paired = {
            self.saved.entries[at].group for at in itertools.chain(*self.twins.values())
        }
        same_ops = {op: op for op in self._twinned}
        for ends_of in (_first_observers, _last_observers):
            saved_ends = ends_of(self.saved, same_ops)
            for end, own in ends_of(self.own, self.ops).items():
                own_left = {x: at for x, at in own.items() if x not in own_paired}
                saved_left = {x: at for x, at in saved_ends[end].items() if x not in saved_paired}
                if len(own_left) == len(saved_left) == 1:
                    own_paired.update(own_left)
                    saved_paired.update(saved_left)
                    (call,) = own_left.values()
                    (twin,) = saved_left.values()
                    self._pair(call, twin, self.own.name(call))


# For one end of some paths, a call of each group that has an observer there.
_Ends = dict[object, dict[int | None, int]]


def _first_observers(graph: Paths, twins: dict[int, int]) -> _Ends:
    found: _Ends = defaultdict(dict)
    for paths in graph.into.values():
        for source, observers in paths.values():
            if source in twins and observers:
                found[twins[source]][graph.entries[observers[0]].group] = observers[0]
    return found


def _last_observers(graph: Paths, twins: dict[int, int]) -> _Ends:
    found: _Ends = defaultdict(dict)
    for op, twin in twins.items():
        for name, (_, observers) in graph.into[op].items():
            if observers and graph.entries[op].role is not Role.OUTPUT:
                found[twin, name][graph.entries[observers[-1]].group] = observers[-1]
    return found


def _quantized(times: int) -> str:
    return {0: "in float", 1: "quantized"}.get(times, f"quantized {times} times")
