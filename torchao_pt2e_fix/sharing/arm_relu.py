"""Keep a relu that Arm's lowering fuses into a conv or linear out of groups with negative values.

    cat([relu(conv(x)), other], 1)

That lowering deletes the relu, and leaves the clipping to the int8 result, which saturates at its
least integer. This works only if that integer stands for zero. Once the relu shares its observer
with `other`, the range reaches below zero and the clip is lost. A `hardtanh` from zero is fused
alike.

So the relu shares only with tensors that cannot be negative. The links that we leave out are
between two sites of one tensor, where they cost one requantization and no op needs them.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable

import networkx as nx
import torch
from torch.fx import Node

from ..compat.backends import is_annotated_by_arm
from ..graph import ops
from ..sites import EdgeOrNode, tensor_of
from .implicit import Rule
from .resolution import Resolution

_NEVER_NEGATIVE = {"relu", "relu6", "sigmoid", "hardsigmoid", "softmax", "exp", "abs", "sqrt"}
_LOWER_BOUNDS = {"hardtanh": "min_val", "clamp": "min", "clamp_min": "min"}
# These give no negative value unless they are given one. Nor do pools, resizing and views.
_KEEP_THE_SIGN = {"add", "mul", "div", "mean", "sum", "amax", "amin", "maximum", "minimum"}
_NUMBER_OPERANDS = ("self", "other", "value", "alpha")


def _name(node: Node) -> str:
    return ops.name_of(node).removesuffix("_")


def _lower_bound(node: Node) -> float | None:
    if _name(node) not in _LOWER_BOUNDS:
        return None
    bound = ops.arguments(node)[_LOWER_BOUNDS[_name(node)]]
    return bound if isinstance(bound, int | float) else None


def clips_at_zero(node: Node) -> bool:
    return _name(node) == "relu" or (_name(node) == "hardtanh" and _lower_bound(node) == 0)


def _keeps_the_sign(node: Node) -> bool:
    name, given = _name(node), ops.arguments(node)
    numbers = [x for x in map(given.get, _NUMBER_OPERANDS) if isinstance(x, int | float)]
    if any(number < 0 for number in numbers):
        return False
    if name in _KEEP_THE_SIGN or "pool" in name or name.startswith(("upsample_n", "upsample_bil")):
        return True
    return node.target is operator.getitem or ops.moves_entries(node)


def _is_float(node: Node) -> bool:
    value = node.meta.get("val")
    return value.is_floating_point() if isinstance(value, torch.Tensor) else not ops.is_size(value)


def _non_negative(nodes: Iterable[Node]) -> set[Node]:
    """The tensors that no input can make negative."""
    found: set[Node] = set()
    for node in nodes:
        bound = _lower_bound(node)
        if _name(node) in _NEVER_NEGATIVE or (bound is not None and bound >= 0):
            found.add(node)
        elif node.op == "call_function" and _keeps_the_sign(node):
            if found.issuperset(x for x in node.all_input_nodes if _is_float(x)):
                found.add(node)
    return found


def _is_fused_clip(site: EdgeOrNode, resolution: Resolution) -> bool:
    """Whether it is the output of a clip with no observer before it."""
    if not isinstance(site, Node) or not clips_at_zero(site) or not is_annotated_by_arm(site):
        return False
    operand = site.all_input_nodes[0]
    return not resolution.specs.get(operand) and not resolution.specs.get((operand, site))


def sites_to_keep_apart(resolution: Resolution, rule: Rule) -> set[EdgeOrNode]:
    """The fused clips, with all that they can share with and still saturate at zero."""
    clips = [site for site in resolution.specs if _is_fused_clip(site, resolution)]
    if not clips:
        return set()
    non_negative = _non_negative(tensor_of(clips[0]).graph.nodes)
    # An op such as cat needs one scale for several tensors. Those links must stay.
    connected = nx.utils.UnionFind(resolution.specs)
    on_one_tensor = rule.agreeing(resolution.specs)
    for site, target in resolution.shared.items():
        if tensor_of(site) is tensor_of(target):
            on_one_tensor.append([site, target])
        else:
            connected.union(site, target)
    negative_roots = {connected[x] for x in resolution.specs if tensor_of(x) not in non_negative}
    safe = {site for site in resolution.specs if connected[site] not in negative_roots}
    for sites in on_one_tensor:
        connected.union(*(site for site in sites if site in safe))
    roots = {connected[clip] for clip in clips if clip in safe}
    return {site for site in safe if connected[site] in roots}
