"""Keep a clip that lowering deletes out of groups whose range goes beyond its bounds.

    cat([relu(conv(x)), other], 1)

Some backends leave this relu to the conv's integer result, which saturates at the ends of its
range. Once the relu shares its observer with `other`, that range reaches below zero, and the clip
is lost. `compat/backends.py` says which backend deletes which clips.

So such a clip shares only with tensors that stay within its bounds. The links that we leave out
are between two sites of one tensor, where they cost one requantization and no op needs them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable

import networkx as nx
from torch.fx import Node

from ..compat.backends import Backend
from ..compat.names import QuantizationSpec
from ..compat.observers import integer_limits
from ..graph import ops
from ..graph.bounds import Bounds, BoundsChecker, clip_bounds
from ..graph.index import GraphIndex
from ..problems import Problem
from ..sites import EdgeOrNode, tensor_of
from .implicit import Rule
from .resolution import Resolution

_CANNOT_SATURATE = (
    "This backend's lowering leaves this clip to the saturation of its integer result. But with "
    "this spec the least integer does not stand for the clip's lower bound, so the lowered model "
    "loses it. Use affine activations over the whole range of their dtype, or keep it in float."
)


def fused_clips(resolution: Resolution, backend: Backend) -> dict[Node, Bounds]:
    """Those that the backend deletes, with the bounds that it assumes of their ranges. They have an
    observer after them, and none before."""
    specs, clips = resolution.specs, {}
    for clip in specs if backend.deleted_clips else ():
        if isinstance(clip, Node) and ops.plain_name(clip) in backend.deleted_clips and specs[clip]:
            operand, bounds = clip.all_input_nodes[0], clip_bounds(clip)
            if bounds and backend.only_from_zero:
                bounds = (0, math.inf) if bounds[0] == 0 else None
            is_fused = not specs.get(operand) and not specs.get((operand, clip))
            if bounds and is_fused and ops.plain_name(operand) not in backend.keeps_clips_after:
                clips[clip] = bounds
    return clips


def sites_around(
    clips: list[Node], resolution: Resolution, rule: Rule, is_safe: Callable[[Node], bool]
) -> set[EdgeOrNode]:
    """The clips, with all that they can share with and have only safe tensors in their groups."""
    # An op such as cat needs one scale for several tensors. Those links must stay.
    tied = nx.utils.UnionFind(resolution.specs)
    on_one_tensor = rule.agreeing(resolution.specs)
    for site, target in resolution.shared.items():
        if tensor_of(site) is tensor_of(target):
            on_one_tensor.append([site, target])
        else:
            tied.union(site, target)
    members, links = defaultdict(list), defaultdict(list)
    for site in resolution.specs:
        members[tied[site]].append(site)
    for sites in on_one_tensor:
        for site in sites:
            links[tied[site]].append(sites)
    found: set[EdgeOrNode] = set()
    worklist: list[EdgeOrNode] = list(clips)
    while worklist:
        root = tied[worklist.pop()]
        if (sites := members.pop(root, [])) and all(is_safe(tensor_of(site)) for site in sites):
            found.update(sites)
            for linked in links[root]:
                worklist += linked
                linked.clear()  # Each is followed once.
    return found


def sides_of_clips(
    index: GraphIndex, resolution: Resolution, rule: Rule, backend: Backend
) -> dict[EdgeOrNode, Hashable]:
    """For each site that may share with fused clips, their bounds. See `Rule.sides`."""
    by_bounds = defaultdict(list)
    for clip, bounds in fused_clips(resolution, backend).items():
        by_bounds[bounds].append(clip)
    sides: dict[EdgeOrNode, Hashable] = {}
    for bounds, clips in by_bounds.items():
        is_safe = BoundsChecker(index, bounds).stays_within
        for site in sites_around(clips, resolution, rule, is_safe):
            sides[site] = sides.get(site), bounds
    return sides


def find_lost_clips(resolution: Resolution, backend: Backend) -> list[Problem]:
    """The fused clips whose own specs defeat the saturation, whatever they share with."""
    lost = []
    for clip, (low, _) in fused_clips(resolution, backend).items():
        if isinstance(spec := resolution.specs[clip], QuantizationSpec):
            least, _ = integer_limits(spec.dtype) or (None, None)
            has_room_below = (
                spec.quant_min not in (None, least) and not backend.saturates_at_quant_min
            )
            if low > 0 or low == 0 and (has_room_below or "symmetric" in str(spec.qscheme)):
                lost.append(clip)
    return [Problem.at("clip-lost", _CANNOT_SATURATE, *lost)] if lost else []
