"""Where a norm or a dropout goes when it is rewritten.

Stock puts the new ops just before their first user, and so do we, unless that would carry them
past a write to something that they read.
"""

from collections.abc import Iterable, Iterator

from torch.fx import GraphModule, Node

from ..compat.fx import is_erased
from ..graph import ops
from ..graph.storages import Storage


def _first_user(node: Node) -> Node:
    return min(node.users, default=node.next)


class Placement:
    """Decides where each replacement goes.

    `moving` has the nodes that will be replaced, each with the tensors that it will then read.
    """

    def __init__(
        self, model: GraphModule, storages: list[Storage], moving: dict[Node, list[Node]]
    ) -> None:
        self.moving = moving
        self.storage_of = {x: storage for storage in storages for x in storage.tensors}
        self.position = {node: at for at, node in enumerate(model.graph.nodes)}
        self.successor: dict[Node, Node] = {}

    def _between(
        self, start: Node, end: Node, inputs: Iterable[Node], reads: bool
    ) -> Iterator[Node]:
        """The ops between the two nodes that write to `inputs`, or with `reads` use them."""
        for storage in filter(None, map(self.storage_of.get, inputs)):
            uses = storage.writes + storage.reads if reads else storage.writes
            for _, op in uses:
                if self.position[start] < self.position[op]:
                    now = self.successor.get(op, op)
                    if not is_erased(now) and now < end:
                        yield now

    def _conflicts_of(self, node: Node) -> Iterator[Node]:
        """The ops that conflict with `node`, and that it would pass on its way to its user."""
        updates = bool(ops.written_operands(node))
        return self._between(node, _first_user(node), self.moving[node], reads=updates)

    def is_clear(self, start: Node, end: Node, inputs: Iterable[Node]) -> bool:
        """Whether no write to `inputs` lies between the two nodes."""
        return not any(self._between(start, end, inputs, reads=False))

    def before(self, node: Node) -> Node:
        """Return the node before which the replacement of `node` goes."""
        user = _first_user(node)
        for op in self._conflicts_of(node):
            # A later call of the same norm is no obstacle if it will follow.
            follows = op in self.moving and not _first_user(op) < user
            if not follows or not all(other in self.moving for other in self._conflicts_of(op)):
                return node.next
        return user

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        old.graph.erase_node(old)
        del self.moving[old]
        self.successor[old] = new
        if old in self.storage_of:
            self.storage_of[new] = self.storage_of[old]
