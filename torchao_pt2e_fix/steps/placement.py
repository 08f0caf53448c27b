"""Where a norm or a dropout goes when it is rewritten.

Stock puts the new ops just before their first user, and so do we, unless that would carry them
past a write to something that they read.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import GraphModule, Node

from ..aliasing import ops
from ..aliasing.storages import find_storages


def _first_user(node: Node) -> Node:
    return min(node.users, default=node.next)


class Placement:
    def __init__(self, model: GraphModule, moving: Iterable[Node]) -> None:
        self.moving = set(moving)
        self.storage_of = {x: storage for storage in find_storages(model) for x in storage.tensors}
        self.successor: dict[Node, Node] = {}

    def _conflicts(self, inputs: Iterable[Node], writes: bool) -> Iterable[Node]:
        for storage in filter(None, map(self.storage_of.get, inputs)):
            for _, op in storage.writes + storage.reads if writes else storage.writes:
                yield self.successor.get(op, op)

    def is_clear(self, start: Node, end: Node, inputs: Iterable[Node]) -> bool:
        """Whether no write to `inputs` lies between the two nodes."""
        return not any(start < op < end for op in self._conflicts(inputs, writes=False))

    def before(self, node: Node, inputs: Iterable[Node]) -> Node:
        """The node before which the replacement of `node`, which reads `inputs`, goes."""
        user = _first_user(node)
        for op in self._conflicts(inputs, bool(ops.written_operands(node))):
            # A later call of the same norm is no obstacle if it will move at least as far.
            if node < op < user and not (op in self.moving and not _first_user(op) < user):
                return node.next
        return user

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        old.graph.erase_node(old)
        self.moving.discard(old)
        self.successor[old] = new
        if old in self.storage_of:
            self.storage_of[new] = self.storage_of[old]
