"""The change "ordering" to torchao's prepare.py. `transplant.py` applies it by name.

A function that torchao lacks goes in whole. Of one that it has, only the body is used: torchao's
signature stays, and so does its docstring unless there is one here. A body that ends in `...`
only opens torchao's.
"""

from typing import Any

from torchao.quantization.pt2e import ObserverOrFakeQuantize
from torchao.quantization.pt2e.prepare import _create_obs_or_fq_from_qspec
from torchao.quantization.pt2e.quantizer import (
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
    for key, qspec in resolved.items():
        if isinstance(qspec, SharedQuantizationSpec):
            raise ValueError(
                f"The shared qspec of {ends[key]} leads round a ring, back to itself. "
                "Give it a QuantizationSpec of its own."
            )
    return resolved


def _find_root_edge_or_node(edge_or_node: Any, shared_with_map: Any) -> Any:
    root = edge_or_node
    while (parent := shared_with_map[root]) != root:
        shared_with_map[root] = shared_with_map[parent]  # shortens later searches
        root = parent
    return root


def _union(parent: Any, child: Any, shared_with_map: Any, ordering_map: Any) -> None:
    """Point the later root at the earlier one. No parent comes after its child, so
    a group's root is its earliest member, in whatever order the unions come.
    """
    roots = [_find_root_edge_or_node(key, shared_with_map) for key in (parent, child)]
    earlier, later = sorted(roots, key=ordering_map.__getitem__)
    shared_with_map[later] = earlier


def _union_input_edge_with(edge_or_node: Any, resolved_qspecs: Any) -> None:
    root_qspec = resolved_qspecs.get(edge_or_node)
    ...


def _get_edge_or_node_to_group_id(edge_or_node_to_qspec: Any) -> None:
    ordering_map = _get_ordering_map(edge_or_node_to_qspec)
    resolved = _resolve_shared_qspecs(edge_or_node_to_qspec)
    ...


def _get_obs_or_fq_map(
    edge_or_node_to_group_id: Any, edge_or_node_to_qspec: Any, is_qat: Any
) -> Any:
    members: dict[int, list[EdgeOrNode]] = {}
    for key, group_id in edge_or_node_to_group_id.items():
        members.setdefault(group_id, []).append(key)
    # a group's observer is made at its first qspec that is not shared
    made: dict[EdgeOrNode, ObserverOrFakeQuantize] = {}
    for key, qspec in edge_or_node_to_qspec.items():
        if key not in made and not isinstance(qspec, SharedQuantizationSpec):
            obs_or_fq = _create_obs_or_fq_from_qspec(qspec, made, is_qat)
            group = members[edge_or_node_to_group_id[key]]
            made.update(dict.fromkeys(group, obs_or_fq))
    return {key: made[key] for key in edge_or_node_to_qspec}
