"""A tensor's value after writes to its slices, held as pieces along one axis.

A slice is read from the piece that holds it, not from the joined tensor. So a detection head's
scores are never quantized at the scale of its boxes, and the whole comes out as one `cat`.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass

import torch
from torch.fx import Node

from .counterparts import Emit
from .views import Span

aten = torch.ops.aten

_MOST_PIECES = 32  # A read of more joins them for good, so that no loop is quadratic.


@dataclass
class _Piece:
    start: int
    stop: int
    source: Node
    offset: int  # where `start` is in `source`

    def part(self, start: int, stop: int) -> _Piece:
        start = max(start, self.start)
        stop = min(stop, self.stop)
        return _Piece(start, stop, self.source, self.offset + start - self.start)


class Pieces:
    """The present value of one tensor. It emits the ops that read a part of it, or all."""

    def __init__(self, value: Node, emit: Emit) -> None:
        self.emit = emit
        self.joined: Node | None = value
        self.axis = 0
        self.pieces: list[_Piece] = []  # in order; none while `joined` is all that there is

    def _overlap(self, start: int, stop: int) -> slice:
        first = bisect.bisect(self.pieces, start, key=lambda piece: piece.stop)
        return slice(first, bisect.bisect_left(self.pieces, stop, key=lambda piece: piece.start))

    def _cut(self, piece: _Piece) -> Node:
        length = piece.stop - piece.start
        if length == piece.source.meta["val"].shape[self.axis]:
            return piece.source
        end = piece.offset + length
        return self.emit(aten.slice.Tensor, piece.source, self.axis, piece.offset, end)

    def _put(self, new: _Piece) -> None:
        """Put a piece in, and trim or drop those that it overlaps."""
        overlap = self._overlap(new.start, new.stop)
        first = self.pieces[overlap.start]
        last = self.pieces[overlap.stop - 1]
        parts = [first.part(first.start, new.start), new, last.part(new.stop, last.stop)]
        self.pieces[overlap] = [piece for piece in parts if piece.start < piece.stop]

    def _join(self, start: int, stop: int) -> Node:
        """Return a node with the positions from `start` to `stop`."""
        parts = [self._cut(p.part(start, stop)) for p in self.pieces[self._overlap(start, stop)]]
        if len(parts) == 1:
            return parts[0]
        joined = self.emit(aten.cat.default, parts, self.axis)
        if len(parts) > _MOST_PIECES:
            self._put(_Piece(start, stop, joined, 0))
        return joined

    def whole(self) -> Node:
        if self.joined is None:
            self.joined = self._join(0, self.pieces[-1].stop)
        return self.joined

    def read(self, span: Span) -> Node:
        if self.pieces and span.axis == self.axis:
            if not span.drops_axis:
                return self._join(span.start, span.stop)
            piece = self.pieces[self._overlap(span.start, span.stop).start]
            piece = piece.part(span.start, span.stop)
            return self.emit(aten.select.int, piece.source, span.axis, piece.offset)
        if span.drops_axis:
            return self.emit(aten.select.int, self.whole(), span.axis, span.start)
        return self.emit(aten.slice.Tensor, self.whole(), span.axis, span.start, span.stop)

    def write(self, span: Span, value: Node) -> Pieces:
        if span.drops_axis:
            value = self.emit(aten.unsqueeze.default, value, span.axis)
        if not self.pieces or span.axis != self.axis:
            whole = self.whole()
            self.axis = span.axis
            self.pieces = [_Piece(0, whole.meta["val"].shape[span.axis], whole, 0)]
        self._put(_Piece(span.start, span.stop, value, 0))
        self.joined = None
        return self
