"""Find the parts of an output that quantizing erases, though the output's dB may be good.

A part is what one tensor brought to a cat, as a detector's scores beside its boxes. It is *erased*
if its error is as large as its variation, so that a constant would do as well, and its range is
several times narrower than that of its output.

The channels of one tensor are not judged. A quiet one cannot be told from an idle one.
"""

from __future__ import annotations

from ...sites import Site
from ..records import Finding, show_range
from .entries import Part
from .origins import OutputOps
from .scoring import Score
from .signal import Signal

_NARROWER = 4  # times
_MOST_OPS = 6  # to spell out in a message


def _is_erased(part: Part, score: Score) -> bool:
    whole = Part(part.output)
    low, high = score.signal.ranges[part]
    least, greatest = score.signal.ranges[whole]
    is_narrow = (max(high, 0) - min(low, 0)) * _NARROWER < max(greatest, 0) - min(least, 0)
    # An output that is ruined as a whole says so by its own figure.
    return low < high and is_narrow and score.sqnr_of(part) <= 0 < score.sqnr_of(whole)


def find_erased(score: Score) -> list[Part]:
    return [part for part in score.noise if part.source and _is_erased(part, score)]


def describe_erased(
    part: Part, signal: Signal, output_ops: OutputOps, setter: Site | None, ops: list[str]
) -> Finding:
    """`setter` is the widest tensor of the group that harms it most, which has these `ops`."""
    source = next(node for node, number in output_ops.sources.items() if number == part.source)
    message = (
        f"{part.output}{signal.places[part]}, which comes from {source.name}, varies over "
        f"{show_range(signal.ranges[part])} in float, but is constant or all noise once converted."
    )
    if setter:
        message += f" {setter.tensor} sets its scale."
    cure = f"keep_float={ops}" if 0 < len(ops) <= _MOST_OPS else "tune"
    message += f" Return it as an output of its own, scale the rest down, or use {cure}."
    return Finding("erased", message, (setter,) if setter else ())
