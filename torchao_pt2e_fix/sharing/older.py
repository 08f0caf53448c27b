"""The rules of sharing of earlier releases, which `Options.layout` brings back.

0.4   `keep_float` may split a fused kernel, and a fused clip shares with anything.
0.5   Any spec on an input starts a kernel. Only Arm's relus are kept apart, by lists of names.
0.6   What may share with a fused clip is decided by trial runs, in `older_bounds.py`.

The rules for clips run only under their layout. The one for kernels also runs for any model with
`keep_float` or a `MixedQuantizer`, to tell whether that model can load a state from 0.5.
"""

import operator
from collections.abc import Hashable

from torch.fx import Node

from ..compat.backends import ARM, Backend
from ..graph import ops
from ..graph.index import GraphIndex
from ..sites import Edge, EdgeOrNode
from .annotations import SpecBySite
from .clips import sides_of_clips
from .fusion import FusedKernels
from .implicit import Rule
from .older_bounds import BoundsChecker
from .resolution import Resolution

_NEVER_NEGATIVE = {"relu", "relu6", "sigmoid", "hardsigmoid", "softmax", "exp", "abs", "sqrt"}
_LOWER_BOUNDS = {"hardtanh": "min_val", "clamp": "min", "clamp_min": "min"}
_KEEP_THE_SIGN = {"add", "mul", "div", "mean", "sum", "amax", "amin", "maximum", "minimum"}


def older_kernels(edges: list[Edge], *annotations: SpecBySite) -> FusedKernels:
    """Find the fused kernels as release 0.5 did, for which any spec was a border."""
    sites = [[site for site, spec in specs.items() if spec is not None] for specs in annotations]
    return FusedKernels(edges, list(zip(annotations, sites, strict=True)))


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


def older_sides(
    index: GraphIndex, resolution: Resolution, rule: Rule, backend: Backend, layout: str
) -> dict[EdgeOrNode, Hashable]:
    """Return what `clips.present_sides` gave in the release `layout`."""
    if layout == "0.6":
        return sides_of_clips(
            resolution, rule, backend, lambda bounds: BoundsChecker(index, bounds).stays_within
        )
    if layout == "0.5" and backend == ARM:
        return sides_of_clips(resolution, rule, ARM, lambda _: _non_negative(index).__contains__)
    return {}
