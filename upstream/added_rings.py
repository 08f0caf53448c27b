"""The second change to torchao's prepare.py: a ring adopts a spec where the first change raises."""

import heapq
import warnings

from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    EdgeOrNode,
    SharedQuantizationSpec,
)


def _give_rings_a_qspec(qspecs: dict, resolved: dict, ends: dict) -> None:
    """Resolve each ring of shared qspecs, such as quantizers write for cat([x, x]).
    It adopts the earliest qspec on one of its tensors (rank 0), or else the output
    qspec of one of its ops (rank 1).
    """
    members: dict[EdgeOrNode, list[EdgeOrNode]] = {}
    rings_near: dict[tuple[int, EdgeOrNode], list[EdgeOrNode]] = {}
    for key in qspecs:
        if isinstance(resolved[key], SharedQuantizationSpec):
            members.setdefault(ends[key], []).append(key)
            for place in enumerate(key if isinstance(key, tuple) else (key, key)):
                rings_near.setdefault(place, []).append(ends[key])

    keys, ordinals = list(qspecs), {key: at for at, key in enumerate(qspecs)}
    offers = [(rank, at) for rank in (0, 1) for at in range(len(keys))]  # a heap
    borrowed = (SharedQuantizationSpec, DerivedQuantizationSpec, type(None))
    while offers and members:
        rank, at = heapq.heappop(offers)
        if isinstance(qspec := resolved[donor := keys[at]], borrowed):
            continue
        node = donor[0] if rank == 0 and isinstance(donor, tuple) else donor
        for ring in filter(members.__contains__, rings_near.pop((rank, node), ())):
            warnings.warn(f"The ring at {ring} adopts the qspec of {donor}", stacklevel=2)
            for key in members.pop(ring):
                resolved[key] = qspec  # and the next ring may adopt it in turn
                heapq.heappush(offers, (0, ordinals[key]))
                heapq.heappush(offers, (1, ordinals[key]))


def _let_rings_own_their_groups(qspecs: dict, resolved: dict, groups: dict) -> None:
    """Write what a ring adopted into `qspecs`, if its group has no other qspec"""
    owned = {groups[key] for key in qspecs if resolved[key] is qspecs[key]}
    qspecs.update({key: resolved[key] for key in qspecs if groups[key] not in owned})
