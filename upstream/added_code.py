"""The code that the pull request adds to torchao's prepare.py. `transplant.py` applies it by name.

A function that torchao lacks goes in whole. Of one that it has, only the body is used: torchao's
signature stays, and so does its docstring unless there is one here. A body that ends in `...`
only opens torchao's.
"""

from typing import Any

from torch.fx import Node
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    EdgeOrNode,
    QuantizationSpecBase,
    SharedQuantizationSpec,
)


def _get_ordering_map(qspecs: dict[EdgeOrNode, QuantizationSpecBase]) -> dict[EdgeOrNode, int]:
    """Number the keys, which come in graph order: a node's input edges, then the node"""
    return {key: ordinal for ordinal, key in enumerate(qspecs)}


def _resolve_shared_qspecs(
    qspecs: dict[EdgeOrNode, QuantizationSpecBase],
) -> dict[EdgeOrNode, QuantizationSpecBase]:
    """Replace each SharedQuantizationSpec with the qspec that it leads to"""
    ends: dict[EdgeOrNode, EdgeOrNode] = {}
    for key in qspecs:
        path = []
        while key not in ends:
            ends[key] = key  # meeting it again on this path closes a ring
            path.append(key)
            if isinstance(qspecs[key], SharedQuantizationSpec):
                key = qspecs[key].edge_or_node
        ends.update(dict.fromkeys(path, ends[key]))
    resolved = {key: qspecs[ends[key]] for key in qspecs}

    in_rings = [k for k in qspecs if isinstance(resolved[k], SharedQuantizationSpec)]
    while in_rings:
        member, qspec = _find_qspec_to_adopt(in_rings, resolved)
        resolved.update({k: qspec for k in in_rings if ends[k] == ends[member]})
        in_rings = [k for k in in_rings if ends[k] != ends[member]]
    return resolved


def _find_qspec_to_adopt(
    in_rings: list[EdgeOrNode], resolved: dict[EdgeOrNode, QuantizationSpecBase]
) -> tuple[EdgeOrNode, QuantizationSpecBase]:
    """Find a qspec for a ring of shared qspecs, such as quantizers write for cat([x, x]).
    It is the earliest one on a tensor of the ring, or else on the output of an op of it.
    """

    def tensor(key: EdgeOrNode) -> Node:
        return key if isinstance(key, Node) else key[0]

    by_tensor = {tensor(k): k for k in reversed(in_rings)}
    by_op = {k[1]: k for k in reversed(in_rings) if not isinstance(k, Node)}
    borrowed = (SharedQuantizationSpec, DerivedQuantizationSpec, type(None))
    donors = [k for k in resolved if not isinstance(resolved[k], borrowed)]
    offers = [(by_tensor[tensor(k)], k) for k in donors if tensor(k) in by_tensor]
    offers += [(by_op[k], k) for k in donors if k in by_op]
    if not offers:
        raise ValueError(
            f"The shared qspecs of {in_rings} lead to a ring with no qspec nearby. "
            "Give one of them a QuantizationSpec of its own."
        )
    member, donor = offers[0]
    return member, resolved[donor]


def _find_root_edge_or_node(edge_or_node: Any, shared_with_map: Any) -> Any:
    root = edge_or_node
    while (parent := shared_with_map[root]) != root:
        shared_with_map[root] = shared_with_map[parent]  # shortens later searches
        root = parent
    return root


def _union(parent: Any, child: Any, shared_with_map: Any, ordering_map: Any) -> None:
    """Point the later root at the earlier one, so that no cycle can form"""
    roots = [_find_root_edge_or_node(key, shared_with_map) for key in (parent, child)]
    earlier, later = sorted(roots, key=ordering_map.__getitem__)
    shared_with_map[later] = earlier


def _union_input_edge_with(edge_or_node: Any, edge_or_node_to_qspec: Any) -> None:
    root_qspec = edge_or_node_to_qspec.get(edge_or_node)  # already resolved
    ...


def _get_edge_or_node_to_group_id(edge_or_node_to_qspec: Any) -> None:
    ordering_map = _get_ordering_map(edge_or_node_to_qspec)
    resolved = _resolve_shared_qspecs(edge_or_node_to_qspec)
    ...


def _get_obs_or_fq_map(edge_or_node_to_group_id: Any, edge_or_node_to_qspec: Any) -> None:
    # each group uses its first qspec that is not shared, or else what its ring adopted
    resolved = _resolve_shared_qspecs(edge_or_node_to_qspec)
    owned = [k for k in resolved if resolved[k] is edge_or_node_to_qspec[k]]
    by_group: dict[int, QuantizationSpecBase] = {}
    for key in [*owned, *resolved]:
        by_group.setdefault(edge_or_node_to_group_id[key], resolved[key])
    edge_or_node_to_qspec = {k: by_group[edge_or_node_to_group_id[k]] for k in resolved}
    ...
