"""Apply in advance a write that changes its tensor only the first time.

    self.fc.weight.clamp_(-1, 1)
    self.fc.weight.mul_(self.mask)

Arm's passes drop such a write and freeze the tensor. That does no harm if the tensor already has
the value that every call would give it, and if nothing looks at it before the write.
"""

from collections.abc import Hashable

import torch
from torch.fx import GraphModule, Node

from ..graph import ops
from ..graph.constants import Constants, run_op
from ..graph.editing import Attributes, as_parameter_like, with_ancestors
from ..graph.storages import Storage


def _written_from_constants(model: GraphModule, storages: list[Storage]) -> list[Storage]:
    """Find the attributes whose new values depend on no input, and on nothing that does."""
    found = [x for x in storages if x.base.op == "get_attr"]
    # Start by taking all of them for constants. Drop each whose write then still depends on an
    # input or on another written tensor, until none drops out.
    while True:
        constants = Constants(model, set(storages) - set(found))
        still = [x for x in found if all(op in constants for _, op in x.writes)]
        if len(still) == len(found):
            return found
        found = still


@torch.no_grad()
def apply_constraints(model: GraphModule, storages: list[Storage]) -> set[Hashable]:
    """Give such tensors their final values, on copies, and return their names."""
    candidates = _written_from_constants(model, storages)
    steps = with_ancestors(op for storage in candidates for _, op in storage.writes)
    # A read before the last write would see another value in the first call than in later ones.
    for storage in candidates:
        last_write = storage.writes[-1][1]
        if any(op not in steps and op < last_write for _, op in storage.reads):
            return set()
    stored = {x.target: ops.attribute(x) for x in steps if x.op == "get_attr"}
    copies = {name: tensor.detach().clone() for name, tensor in stored.items()}

    def run() -> list[torch.Tensor]:
        values: dict[Node, torch.Tensor] = {}
        for node in sorted(steps):
            values[node] = copies[node.target] if node.op == "get_attr" else run_op(node, values)
        seen = (x for node, x in values.items() if not steps.issuperset(node.users))
        return [x.clone() for x in (*copies.values(), *seen) if isinstance(x, torch.Tensor)]

    # Run the writes twice on the copies. If the second run changes nothing, neither would a third.
    if any(x.is_meta for x in copies.values()) or not all(map(torch.equal, run(), run())):
        return set()
    names = {storage.base.target for storage in candidates}
    for name in names:
        Attributes(model).set(str(name), as_parameter_like(stored[name], copies[name]))
    return set(names)
