"""Where releases 0.4 to 0.7 put the observers, which `Options.layout` brings back.

0.4   `keep_float` may split a fused kernel, and a fused clip shares with anything.
0.5   Any spec on an input starts a kernel. Only Arm's relus are kept apart, by lists of names.
0.6   What may share with a fused clip is decided by trial runs, in `trial_bounds.py`.
0.7   A fused clip whose result is later written to shares with anything.
"""

import operator
from collections.abc import Callable, Hashable, Iterable

from torch.fx import Node

from ..compat.backends import ARM, Backend
from ..graph import ops
from ..graph.bounds import ANY, Bounds, bounds_of
from ..graph.index import GraphIndex
from ..sharing.annotations import SpecBySite
from ..sharing.clips import IsSafe, lies_within, sides_of_clips
from ..sharing.fusion import FusedKernels
from ..sharing.implicit import Rule
from ..sharing.layout import Flag, Layout
from ..sharing.resolution import Resolution
from ..sites import Edge, EdgeOrNode, tensor_of
from .trial_bounds import BoundsChecker

# Release 0.5 did not adjust every scale that we do now. But its converted states bring their own.
_OF_0_5 = frozenset({Flag.ASSIGNED_WRITES, Flag.ADJUSTED_SCALES})
_OF_0_6 = _OF_0_5 | {Flag.BYPASSED_COPIES, Flag.SETTLED_BUFFERS}
FLAGS = {
    "0.4": frozenset[Flag](),
    "0.5": _OF_0_5,
    "0.6": _OF_0_6,
    "0.7": _OF_0_6 | {Flag.FOLDED_BIASES},
}
_NEVER_NEGATIVE = {"relu", "relu6", "sigmoid", "hardsigmoid", "softmax", "exp", "abs", "sqrt"}
_LOWER_BOUNDS = {"hardtanh": "min_val", "clamp": "min", "clamp_min": "min"}
_KEEP_THE_SIGN = {"add", "mul", "div", "mean", "sum", "amax", "amin", "maximum", "minimum"}


def _kernels_of_0_5(edges: Iterable[Edge], *annotations: SpecBySite) -> FusedKernels:
    """Find the fused kernels as release 0.5 did, for which any spec was a border."""
    with_borders = []
    for specs in annotations:
        borders = [site for site, spec in specs.items() if spec is not None]
        with_borders.append((specs, borders))
    return FusedKernels(edges, with_borders)


def _keeps_the_sign(node: Node) -> bool:
    name = ops.plain_name(node)
    numbers = map(ops.arguments(node).get, ("self", "other", "value", "alpha"))
    if any(isinstance(x, int | float) and x < 0 for x in numbers):
        return False
    if name in _KEEP_THE_SIGN or "pool" in name or name.startswith(("upsample_n", "upsample_bil")):
        return True
    return node.target is operator.getitem or ops.moves_entries(node)


def _non_negative(index: GraphIndex) -> set[Node]:
    """Return the tensors that release 0.5 took to be never negative."""
    found: set[Node] = set()
    for node in index.nodes:
        name = ops.plain_name(node)
        bound = ops.arguments(node).get(_LOWER_BOUNDS.get(name, ""))
        if name in _NEVER_NEGATIVE or (isinstance(bound, int | float) and bound >= 0):
            found.add(node)
        elif node.op == "call_function" and _keeps_the_sign(node):
            if found.issuperset(x for x in node.all_input_nodes if index.carries_floats(x)):
                found.add(node)
    return found


# Given a clip's bounds, it gives the function that tells whether a tensor stays within them.
_TestFor = Callable[[Bounds], Callable[[Node], bool]]


def _test_of_0_5(index: GraphIndex) -> _TestFor:
    non_negative = _non_negative(index)
    return lambda _: non_negative.__contains__


def _test_of_0_6(index: GraphIndex) -> _TestFor:
    return lambda bounds: BoundsChecker(index, bounds).stays_within


def _test_of_0_7(index: GraphIndex) -> _TestFor:
    """A tensor that any write can change had no bounds, even before that write."""
    unknown = {x for storage in index.storages if storage.matters for x in storage.tensors}
    known: dict[Node, Bounds] = {}
    for node in index.nodes:
        known[node] = ANY if node in unknown or node in index.not_float else bounds_of(node, known)
    return lambda bounds: lambda tensor: lies_within(known[tensor], bounds)


_TESTS = {"0.5": _test_of_0_5, "0.6": _test_of_0_6, "0.7": _test_of_0_7}


class ReleaseLayout(Layout):
    """The layout of one of the releases in `FLAGS`."""

    def __init__(self, release: str) -> None:
        self.release = release
        self.flags = FLAGS[release]

    def ops_in_float(self, index: GraphIndex, matching: set[Node], specs: SpecBySite) -> set[Node]:
        if self.release == "0.4":
            return matching
        if self.release == "0.5":
            return _kernels_of_0_5(index.float_edges(), specs).whole(matching)
        return super().ops_in_float(index, matching, specs)

    def wide_ops(self, index: GraphIndex, matching: set[Node], *both: SpecBySite) -> set[Node]:
        if self.release in ("0.4", "0.5"):
            return _kernels_of_0_5(index.edges(), *both).whole(matching)
        return super().wide_ops(index, matching, *both)

    def sides(
        self, index: GraphIndex, resolution: Resolution, rule: Rule, backend: Backend
    ) -> dict[EdgeOrNode, Hashable]:
        if not backend.deleted_clips or self.release == "0.4":
            return {}
        if self.release == "0.5" and backend != ARM:
            return {}
        test_for = _TESTS[self.release](index)

        def test_of_sites(bounds: Bounds) -> IsSafe:
            is_safe = test_for(bounds)
            return lambda site: is_safe(tensor_of(site))

        return sides_of_clips(resolution, rule, backend, test_of_sites)
