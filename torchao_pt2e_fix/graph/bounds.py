"""Bound each tensor's values from the graph alone, whatever the inputs and the stored tensors are.

    avg_pool2d(relu(x))        lies in [0, inf)
    pad(relu(x), value=-1)     lies in [-1, inf)
    cat([relu(x), buffer])     has no bounds, since loading may give a buffer any value

One pass over the graph carries an interval from op to op. It runs no op and reads no tensor. An op
that is not listed here has no bounds, so a doubt never passes for a guarantee. Every interval
includes zero, as every observer's range does.
"""

import math
from collections.abc import Mapping
from typing import TypeAlias

from torch.fx import Node

from ..compat.tensors import tree_leaves
from ..sites import Edge
from . import ops
from .index import GraphIndex

Bounds: TypeAlias = tuple[float, float]

ANY = (-math.inf, math.inf)
_NOT_NEGATIVE = (0, math.inf)
_FIXED_CLIPS = {"relu": _NOT_NEGATIVE, "relu6": (0, 6), "hardsigmoid": (0, 1)}
_FIXED: dict[str, Bounds] = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1)}
_FIXED |= dict.fromkeys(("exp", "abs", "sqrt"), _NOT_NEGATIVE)
# Each entry of their result is one of their operands' entries, or an average of some.
_SELECTING = {
    *("cat", "concat", "concatenate", "stack", "where", "masked_fill", "pad", "constant_pad_nd"),
    *("max", "min", "amax", "amin", "maximum", "minimum", "mean", "tile", "repeat_interleave"),
    *("pixel_shuffle", "pixel_unshuffle", "upsample_nearest2d", "upsample_bilinear2d"),
    *("view_copy", "permute_copy", "transpose_copy", "slice_copy", "select_copy", "expand_copy"),
    *("squeeze_copy", "unsqueeze_copy", "alias_copy", "detach_copy", "t_copy", "unfold_copy"),
    *("split_copy", "split_with_sizes_copy", "unbind_copy"),
}
_KEEPING_THE_SIGN = {"add", "mul", "div", "sum", *ops.DROPOUTS}
_OPERANDS = ("self", "input", "other", "tensors", "value", "alpha")  # by their names in a schema


def clip_bounds(node: Node) -> Bounds | None:
    """Return the bounds of a relu, a clamp or the like, if they are plain numbers."""
    name = ops.plain_name(node)
    given = ops.arguments(node)
    if name not in ("hardtanh", "clamp"):
        return _FIXED_CLIPS.get(name)
    if len(node.all_input_nodes) > 1:
        return None
    _, low, high = given.values()
    return -math.inf if low is None else low, math.inf if high is None else high


def _hull_of_operands(node: Node, known: Mapping[Node, Bounds]) -> Bounds:
    """Return the least interval that holds zero and all the op's operands, numbers included."""
    operands = tree_leaves(list(map(ops.arguments(node).get, _OPERANDS)))
    ends = [end for x in operands if x for end in (known[x] if isinstance(x, Node) else [x])]
    return min([0, *ends]), max([0, *ends])


def bounds_of(node: Node, known: Mapping[Node, Bounds]) -> Bounds:
    """Return the interval of an op's result, given those of its operands."""
    name = ops.plain_name(node)
    given = ops.arguments(node)
    if ops.only_rearranges(node) or name in ops.DROPOUTS and not given["train"]:
        return known[node.all_input_nodes[0]]
    if name in ("hardtanh", "clamp", "relu", "relu6") and (clip := clip_bounds(node)):
        # A clip maps the ends of its operand's interval to the ends of its own.
        low, high = (min(max(end, clip[0]), clip[1]) for end in known[node.all_input_nodes[0]])
        return min(low, 0), max(high, 0)
    is_pool = name.startswith(("max_pool", "avg_pool", "adaptive_"))
    if name in _SELECTING or is_pool and not given.get("divisor_override"):
        return _hull_of_operands(node, known)
    if name in _KEEPING_THE_SIGN and "alpha" not in name:  # An alpha dropout shifts its values.
        return _NOT_NEGATIVE if _hull_of_operands(node, known)[0] == 0 else ANY
    return _FIXED.get(name) or _FIXED_CLIPS.get(name, ANY)


def late_reads(index: GraphIndex) -> set[Edge]:
    """Return the edges on which a write may have changed the tensor since it was made."""
    return {edge for storage in index.storages for edge in storage.late_reads}


def find_bounds(index: GraphIndex) -> dict[Node, Bounds]:
    """Return an interval for each node's result as it is made. A later write may leave that."""
    late = late_reads(index)
    known: dict[Node, Bounds] = {}
    for node in index.nodes:
        operands = {x: ANY if (x, node) in late else known[x] for x in node.all_input_nodes}
        known[node] = ANY if node in index.not_float else bounds_of(node, operands)
    return known
