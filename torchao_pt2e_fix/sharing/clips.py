"""Keep a clip that lowering deletes out of groups whose range goes beyond its bounds.

    cat([relu(conv(x)), other], 1)

Some backends leave this relu to the conv's integer result, which saturates at the ends of its
range. Once the relu shares its observer with `other`, that range reaches below zero, and the clip
is lost. `compat/backends.py` says which backend deletes which clips.

So such a clip shares only with tensors that stay within its bounds. The links that we leave out
are between two sites of one tensor, where they cost one requantization and no op needs them. A link
that stays in error ruins the model, so a tensor whose bounds are in doubt counts as passing them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TypeAlias

import networkx as nx
from torch.fx import Node

from ..compat.backends import Backend
from ..graph import ops
from ..graph.bounds import Bounds, clip_bounds, find_bounds, late_reads
from ..graph.index import GraphIndex
from ..sites import EdgeOrNode, tensor_of
from .implicit import Rule
from .resolution import Resolution

IsSafe: TypeAlias = Callable[[EdgeOrNode], bool]


def fused_clips(resolution: Resolution, backend: Backend) -> dict[Node, Bounds]:
    """Return the clips that the backend deletes, with the bounds that it assumes of their ranges.

    Such a clip has an observer after it, and none before it.
    """
    if not backend.deleted_clips:
        return {}
    specs = resolution.specs
    clips = {}
    for clip in specs:
        if isinstance(clip, Node) and ops.plain_name(clip) in backend.deleted_clips and specs[clip]:
            operand = clip.all_input_nodes[0]
            bounds = clip_bounds(clip)
            if bounds and backend.only_from_zero:
                bounds = (0, math.inf) if bounds[0] == 0 else None
            is_fused = not specs.get(operand) and not specs.get((operand, clip))
            if bounds and is_fused and ops.plain_name(operand) not in backend.keeps_clips_after:
                clips[clip] = bounds
    return clips


def sites_around(
    clips: list[Node], resolution: Resolution, rule: Rule, is_safe: IsSafe
) -> set[EdgeOrNode]:
    """Return the sites that may share with these clips, because all their tensors are safe."""
    # An op such as cat needs one scale for several tensors. Those links must stay.
    tied = nx.utils.UnionFind(resolution.specs)
    on_one_tensor = rule.agreeing(resolution.specs)
    for site, target in resolution.shared.items():
        if tensor_of(site) is tensor_of(target):
            on_one_tensor.append([site, target])
        else:
            tied.union(site, target)
    members = defaultdict(list)
    links = defaultdict(list)
    for site in resolution.specs:
        members[tied[site]].append(site)
    for sites in on_one_tensor:
        for site in sites:
            links[tied[site]].append(sites)
    # Spread from the clips over the optional links, one tied set at a time. A set with an unsafe
    # tensor is left out whole, and the search does not go on through it.
    found: set[EdgeOrNode] = set()
    worklist: list[EdgeOrNode] = list(clips)
    while worklist:
        root = tied[worklist.pop()]
        if (sites := members.pop(root, [])) and all(map(is_safe, sites)):
            found.update(sites)
            for linked in links[root]:
                worklist += linked
                linked.clear()  # Each is followed once.
    return found


def sides_of_clips(
    resolution: Resolution,
    rule: Rule,
    backend: Backend,
    test_for: Callable[[Bounds], IsSafe],
) -> dict[EdgeOrNode, Hashable]:
    """Label each site that may share with fused clips by those clips' bounds. See `Rule.sides`.

    `test_for(bounds)` gives the function that tells whether a site's tensor stays within them.
    """
    by_bounds = defaultdict(list)
    for clip, bounds in fused_clips(resolution, backend).items():
        by_bounds[bounds].append(clip)
    sides: dict[EdgeOrNode, Hashable] = {}
    for bounds, clips in by_bounds.items():
        for site in sites_around(clips, resolution, rule, test_for(bounds)):
            sides[site] = sides.get(site), bounds
    return sides


def present_sides(
    index: GraphIndex, resolution: Resolution, rule: Rule, backend: Backend
) -> dict[EdgeOrNode, Hashable]:
    """Call `sides_of_clips` with the bounds that follow from the graph alone."""
    if not backend.deleted_clips:
        return {}
    known = find_bounds(index)
    late = late_reads(index)

    def test_for(bounds: Bounds) -> IsSafe:
        return lambda site: site not in late and lies_within(known[tensor_of(site)], bounds)

    return sides_of_clips(resolution, rule, backend, test_for)


def lies_within(interval: Bounds, bounds: Bounds) -> bool:
    """Whether an interval stays within a clip's bounds, once those include zero as a range does."""
    return min(bounds[0], 0) <= interval[0] and interval[1] <= max(bounds[1], 0)
