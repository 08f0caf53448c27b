"""The ordering map, the root search and the union.

Every pointer in the forest goes to a lower ordinal, so a tree's root is its first site whatever
the order of the unions. That changes no group: it is `resolution.py` that ends stock's recursion.
A search costs O(log n), amortized.

>>> import torch
>>> x, clone, eq, _ = torch.fx.symbolic_trace(lambda x: x.clone() == x).graph.nodes
>>> sites = [(x, clone), clone, (clone, eq), (x, eq)]
>>> ordering = ordering_map(sites)
>>> ordering
{x: 0, (x, clone): 1, clone: 2, (clone, eq): 3, (x, eq): 4, eq: 5, output: 6}
>>> parents = {site: site for site in sites}
>>> union((x, eq), clone, parents, ordering)
True
>>> find_root((x, eq), parents)
clone
"""

from collections import defaultdict
from collections.abc import Collection

from ..sites import EdgeOrNode, op_of


def ordering_map(sites: Collection[EdgeOrNode]) -> dict[EdgeOrNode, int]:
    """Number the graph in order: each node's input edges among `sites`, then the node."""
    if not sites:
        return {}
    edges = defaultdict(list)
    for site in sites:
        if isinstance(site, tuple):
            edges[site[1]].append(site)
    ordered: list[EdgeOrNode] = []
    for node in op_of(next(iter(sites))).graph.nodes:
        ordered += edges.get(node, ())
        ordered.append(node)
    return {site: ordinal for ordinal, site in enumerate(ordered)}


def find_root(site: EdgeOrNode, shared_with_map: dict[EdgeOrNode, EdgeOrNode]) -> EdgeOrNode:
    """Return the root of the site's tree, and shorten the path to it on the way."""
    parent = shared_with_map[site]
    while (grandparent := shared_with_map[parent]) is not parent:
        shared_with_map[site] = grandparent  # Later searches are shorter.
        site = parent
        parent = grandparent
    return parent


def union(
    a: EdgeOrNode,
    b: EdgeOrNode,
    shared_with_map: dict[EdgeOrNode, EdgeOrNode],
    ordering: dict[EdgeOrNode, int],
) -> bool:
    """Point the later root at the earlier one, and tell whether they were apart."""
    early, late = find_root(a, shared_with_map), find_root(b, shared_with_map)
    if early is late:
        return False
    # Either direction gives the same groups. This one makes the root the group's earliest site.
    if ordering[early] > ordering[late]:
        early, late = late, early
    shared_with_map[late] = early
    return True
