"""Find the parts of an output that quantizing erases, though the output's dB may be good.

A part is what one tensor brought to a cat, or a channel. It is *erased* if it varies in float, and
its error is as large as that variation, so that a constant would do as well. The scale of the rest
must be the cause: the part is over `THRESHOLD` bits narrower than the widest of its output, and it
varies by less than one int8 step of that.

Training leaves dead channels, such as MiniLM's of 1e-32. They vary by less than a float32 resolves
beside the widest part, and do not count. No cure would bring them back, so all advice would fail.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from ...sites import Site
from ..records import THRESHOLD, Finding, show_range
from .origins import FILLED, Tail
from .scoring import Expected, Part, both

_FEWEST = 8  # entries in a part. Among thousands of channels, fewer can be narrow by chance.
_MOST_OPS = 6  # to spell out in a message


@dataclass
class _Moments:
    """Of the float values and their errors, for each of some parts."""

    sums: torch.Tensor  # the count, the values, their squares and the squared errors
    low: torch.Tensor
    high: torch.Tensor

    @classmethod
    def of(cls, x: torch.Tensor, error: torch.Tensor, mask: torch.Tensor | None) -> _Moments:
        """The parts lie along the middle of three axes."""
        count = torch.full((x.shape[1],), x.shape[0] * x.shape[2], device=x.device)
        low = high = x
        if mask is not None:
            low, high = x.where(mask, torch.inf), x.where(mask, -torch.inf)
            count, x, error = mask.sum((0, 2)), x.where(mask, 0), error.where(mask, 0)
        sums = [count, x.sum((0, 2)), x.square().sum((0, 2)), error.sum((0, 2))]
        return cls(torch.stack([s.double() for s in sums]), low.amin((0, 2)), high.amax((0, 2)))

    def __add__(self, other: _Moments) -> _Moments:
        low, high = self.low.minimum(other.low), self.high.maximum(other.high)
        return _Moments(self.sums + other.sums, low, high)

    @property
    def extent(self) -> torch.Tensor:
        return self.high.clamp(min=0) - self.low.clamp(max=0)

    def are_erased(self, widest: float) -> torch.Tensor:
        count, total, squares, noise = self.sums
        variation, step = squares - total.square() / count, widest / torch.iinfo(torch.uint8).max
        is_lost = ~(noise < variation)
        is_narrow = (self.extent * 2**THRESHOLD < widest) & (variation / count < step**2)
        is_alive = self.high - self.low > widest * torch.finfo(torch.float32).eps
        return (count >= _FEWEST) & is_alive & is_lost & is_narrow


@dataclass(frozen=True)
class Erased:
    part: Part
    name: str
    range: tuple[float, float]

    def finding(self, setter: Site | None, ops: list[str]) -> Finding:
        """`setter` is the widest tensor of the group that harms it most, which has these `ops`."""
        message = (
            f"{self.name} varies over {show_range(self.range)} in float, but is constant or all "
            "noise once converted."
        )
        if setter:
            message += f" {setter.tensor} sets its scale."
        cure = f"keep_float={ops}" if 0 < len(ops) <= _MOST_OPS else "report.suggest_float"
        message += f" Return it as an output of its own, scale the rest down, or use {cure}."
        return Finding("erased", message, (setter,) if setter else ())


def _spans(indices: list[int]) -> str:
    """[4, 5, 6, 9] is "4:7, 9"."""
    runs = [[x for _, x in run] for _, run in itertools.groupby(enumerate(indices), _offset)]
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}:{run[-1] + 1}" for run in runs]
    return ", ".join(shown[:4]) + (f" and {len(shown) - 4} more" if len(shown) > 4 else "")


def _offset(item: tuple[int, int]) -> int:
    return item[1] - item[0]


def _index(mask: torch.Tensor) -> str:
    """The smallest slice that holds the mask, such as "[:, 4:6]"."""
    slices = []
    for axis, size in enumerate(mask.shape):
        used = mask.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        slices.append(":" if used[-1] + 1 - used[0] == size else f"{used[0]}:{used[-1] + 1}")
    while slices[1:] and slices[-1] == ":":
        slices.pop()
    return f"[{', '.join(slices)}]"


class Watch:
    """Is shown the outputs of the float and of the quantized model, batch by batch."""

    def __init__(self, tail: Tail, squashed_outputs: set[str]) -> None:
        self.tail, self.squashed_outputs = tail, squashed_outputs
        self.moments: dict[tuple[Part, int], _Moments] = {}  # by kind of part, and their number
        self.names: dict[Part, str] = {}
        self.widest: dict[str, float] = {}

    def _note(self, part: Part, moments: _Moments) -> None:
        key = part, len(moments.low)
        self.moments[key] = self.moments[key] + moments if key in self.moments else moments
        widest = float(self.moments[key].extent.max())
        self.widest[part.output] = max(self.widest.get(part.output, 0), widest)

    def see(self, expected: Mapping[str, Expected], given: Mapping[str, torch.Tensor]) -> None:
        for path, output in expected.items():
            x = output.value
            if x.is_floating_point() and x.ndim and x.numel() and x.shape == given[path].shape:
                self._see(path, output, x.float(), (given[path] - x).float().square_())

    def _see(self, path: str, output: Expected, x: torch.Tensor, error: torch.Tensor) -> None:
        unsquashed = Part(path).mask(output)
        if (origins := output.origins) is not None:
            present = set(origins.unique().tolist()) - {FILLED}
            for node, number in self.tail.sources.items():
                if number in present:
                    mask = (part := Part(path, number)).mask(output)
                    assert mask is not None
                    self._note(part, _Moments.of(*(t.reshape(1, 1, -1) for t in (x, error, mask))))
                    where = path + _index(origins == number)
                    self.names.setdefault(part, f"{where}, which comes from {node.name},")
                    if self.tail.is_squashed(node):
                        unsquashed = both(unsquashed, origins != number)
        elif path in self.squashed_outputs:
            return
        for axis in sorted({min(1, x.ndim - 1), x.ndim - 1}):
            shape = x.shape[:axis].numel(), x.shape[axis], -1
            mask = None if unsquashed is None else unsquashed.reshape(shape)
            self._note(
                Part(path, axis=axis), _Moments.of(x.reshape(shape), error.reshape(shape), mask)
            )

    def erased(self) -> Iterator[Erased]:
        """Where a source is erased whole, channels are not listed too."""
        done = set()
        for (kind, _), moments in self.moments.items():
            chosen = moments.are_erased(self.widest[kind.output])
            if kind.output in done and kind.source is None or not chosen.any():
                continue
            done.add(kind.output)
            span = float(moments.low[chosen].min()), float(moments.high[chosen].max())
            if kind.source is not None:
                yield Erased(kind, self.names[kind], span)
            else:
                channels = chosen.nonzero().flatten().tolist()
                name = f"{kind.output}, at {_spans(channels)} along axis {kind.axis},"
                yield Erased(Part(kind.output, None, kind.axis, tuple(channels)), name, span)
