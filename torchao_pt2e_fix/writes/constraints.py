"""Apply in advance a write that changes its tensor only the first time.

    self.fc.weight.clamp_(-1, 1)
    self.fc.weight.mul_(self.mask)
    self.fc.weight.div_(self.fc.weight.norm(dim=1, keepdim=True))

Arm's passes drop such a write and freeze the tensor. That does no harm if the tensor already has
the value that every read in every later call would see.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from ..graph import ops
from ..graph.constants import Constants, run_op
from ..graph.editing import Attributes, as_parameter_like, with_ancestors
from ..graph.storages import Storage
from ..problems import Problem

# Normalizing again moves a weight by a rounding or two, and no further however often it is done. A
# slow decay adds up. So the writes run so many times, and may move an entry by so many roundings.
_CALLS = 16
_ROUNDINGS = 8
_FIRST_CALL = (
    "The quantizer's own passes would drop this write, which changes its tensor only once. So it "
    "was applied in advance. The float model's first call reads the tensor before the write, and "
    "the prepared model computes what its later calls do."
)


class Constrained(NamedTuple):
    names: frozenset[Hashable]  # of the tensors that have their final values
    problems: Sequence[Problem]


def _written_from_constants(model: GraphModule, storages: list[Storage]) -> list[Storage]:
    """Find the attributes whose new values depend on no input, and on nothing that does."""
    found = [x for x in storages if x.base.op == "get_attr"]
    # Start by taking all of them for constants. Drop each whose write then still depends on an
    # input or on another written tensor, until none drops out.
    while True:
        constants = Constants(model, set(storages) - set(found))
        still = []
        for storage in found:
            if all(op in constants for _, op in storage.writes):
                still.append(storage)
        if len(still) == len(found):
            return found
        found = still


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not first.is_floating_point():
        return torch.equal(first, second)
    return torch.allclose(first, second, rtol=_ROUNDINGS * torch.finfo(first.dtype).eps, atol=0)


class _Trial:
    """Runs the writes on copies of their tensors."""

    def __init__(self, storages: list[Storage]) -> None:
        self.steps = with_ancestors(op for storage in storages for _, op in storage.writes)
        self.copies = {}
        for node in self.steps:
            if node.op == "get_attr":
                self.copies[node.target] = ops.attribute(node).detach().clone()
        # The reads whose results go to the rest of the model, and not only into a write.
        self.reads: dict[Node, list[Storage]] = {}
        for storage in storages:
            for edge in set(storage.reads) - set(storage.writes):
                if edge[1] not in self.steps or not self.steps.issuperset(edge[1].users):
                    self.reads.setdefault(edge[1], []).append(storage)

    def call(self) -> list[tuple[Storage, torch.Tensor]]:
        """Run the writes of one call, and return the value of the tensor at each read."""
        values: dict[Node, torch.Tensor] = {}
        seen = []
        for node in sorted(self.steps | self.reads.keys()):
            for storage in self.reads.get(node, ()):
                seen.append((storage, self.copies[storage.base.target].clone()))
            if node.op == "get_attr":
                values[node] = self.copies[node.target]
            elif node in self.steps:
                values[node] = run_op(node, values)
        return seen


@torch.no_grad()
def apply_constraints(model: GraphModule, storages: list[Storage]) -> Constrained:
    """Give such tensors their final values. The float model keeps its own."""
    candidates = _written_from_constants(model, storages)
    trial = _Trial(candidates)
    if any(x.is_meta for x in trial.copies.values()):
        return Constrained(frozenset(), ())
    first_reads = trial.call()
    final = {storage: trial.copies[storage.base.target].clone() for storage in candidates}
    for _ in range(_CALLS):
        reads = trial.call() + [(x, trial.copies[x.base.target]) for x in candidates]
        if not all(_is_same(value, final[storage]) for storage, value in reads):
            return Constrained(frozenset(), ())
    for storage, value in final.items():
        old = ops.attribute(storage.base)
        Attributes(model).set(str(storage.base.target), as_parameter_like(old, value))
    early = [storage for storage, value in first_reads if not _is_same(value, final[storage])]
    problems = [Problem.at("write-lost", _FIRST_CALL, x.last_write) for x in early]
    return Constrained(frozenset(storage.base.target for storage in candidates), problems)
