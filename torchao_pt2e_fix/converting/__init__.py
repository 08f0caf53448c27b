"""What we add to torchao's convert, apart from what `writes/` and `norms/` do there.

trained_scales.py   keeps the scales that QAT trained
clip_ranges.py      keeps the ranges that a backend's fused clips rely on
folded_biases.py    quantizes the bias that QAT's folding gives a conv
biases.py           makes room for a bias that would overflow
fences.py           dq -> pool (kept in float)    becomes    dq -> alias -> pool
dropped.py          drops the float weights that are no longer read
"""

from torch.fx import GraphModule

from ..observing.records import recorded_flags
from ..problems import Problem
from ..sharing.layout import Flag
from .biases import make_room_for_biases
from .clip_ranges import reach_the_middle_of_hardsigmoids


def adjust_scales(prepared: GraphModule) -> list[Problem]:
    """Give the observers the scales that convert will use, and return what could not be fixed.

    The report and the fits call it on their copies, to see the same scales. Calling it a second
    time changes nothing.
    """
    may_change = Flag.ADJUSTED_SCALES in recorded_flags(prepared)
    if may_change:
        reach_the_middle_of_hardsigmoids(prepared)
    return make_room_for_biases(prepared, may_change)
