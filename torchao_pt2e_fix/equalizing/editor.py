"""Edit a float graph: give an op new constants, add a linear, and erase what is left unused."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..compat.fx import is_erased
from ..compat.tensors import is_fake
from ..graph import ops
from ..graph.constants import Constants, is_pure
from ..graph.editing import Attributes, add_op_like
from ..graph.storages import find_storages

aten = torch.ops.aten

_LIKE_ANOTHER = ("type_as", "view_as", "reshape_as", "expand_as")
_PRECISE = (torch.float32, torch.float64)


def shape_of(node: Node) -> tuple[Any, ...]:
    return tuple(getattr(node.meta.get("val"), "shape", ()))


def dtype_of(node: Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def is_precise(node: Node) -> bool:
    """Whether it has at least float32's digits. In half precision, rounding anew is a change."""
    return dtype_of(node) in _PRECISE


def readers_of(tensor: Node) -> list[Node]:
    """Return the users that read its values, and not only its shape or its dtype."""
    readers = []
    for user in filter(ops.reads_values, tensor.users):
        if ops.name_of(user) not in _LIKE_ANOTHER or user.args[0] is tensor:
            readers.append(user)
    return readers


class Editor:
    """Edits one model. It replaces tensors and never writes to one, so they may be shared."""

    def __init__(self, model: GraphModule) -> None:
        self.model = model
        self.attributes = Attributes(model)
        storages = find_storages(model)
        self.storage_of = {tensor: storage for storage in storages for tensor in storage.tensors}
        self._constants = Constants(model, storages)
        self._fetches: dict[object, list[Node]] = defaultdict(list)  # by attribute
        for node in model.graph.find_nodes(op="get_attr"):
            self._fetches[node.target].append(node)
        self._versions = Counter[object]()  # how often each attribute has been replaced
        self._made: dict[Hashable, tuple[str, int]] = {}  # an attribute, and its version then

    @functools.cached_property
    def depends_on_layout(self) -> bool:
        """Whether the results can depend on the order of a tensor in memory."""
        has_aliases = any(storage.matters for storage in self.storage_of.values())
        return has_aliases or any("strided" in ops.name_of(x) for x in self.model.graph.nodes)

    def let_views_copy(self) -> None:
        """Turn each `view`, which needs a certain order in memory, into a `reshape`."""
        for view, reshape in ops.RESHAPE_FOR_VIEW.items():
            for node in self.model.graph.find_nodes(op="call_function", target=view):
                with node.graph.inserting_before(node):
                    self.replace(node, add_op_like(node, reshape, *node.args))

    def is_constant(self, node: Node | None) -> bool:
        return node in self._constants

    def value(self, constant: Node) -> Tensor:
        return self._constants.value(constant).detach()

    def identity(self, constant: Node | None) -> Hashable:
        """Return a key that is equal for nodes that fetch the same tensor."""
        if constant is None or constant.op != "get_attr":
            return constant
        return constant.target, self._versions[constant.target]

    def number(self, operand: object) -> float | None:
        """Return an operand's value if it is a number, or a fixed tensor with no axes."""
        if not isinstance(operand, Node):
            return float(operand) if isinstance(operand, int | float) else None
        if operand.op != "get_attr" or not self.is_constant(operand):
            return None
        value = ops.attribute(operand)
        is_fixed = type(value) is Tensor and not value.ndim and not value.is_meta
        return float(value) if is_fixed else None

    def is_written_later(self, node: Node) -> bool:
        storage = self.storage_of.get(node)
        return storage is not None and (storage.matters or node < storage.last_write)

    def _fetch(self, name: str, before: Node) -> Node:
        with before.graph.inserting_before(before):
            node = before.graph.get_attr(name)
        node.meta["val"] = self._fake_mode.from_tensor(ops.attribute(node), static_shapes=True)
        self._fetches[name].append(node)
        self._constants.nodes.add(node)
        return node

    @functools.cached_property
    def _fake_mode(self) -> Any:
        values = (node.meta.get("val") for node in self.model.graph.nodes if node.op != "get_attr")
        return next(filter(is_fake, values)).fake_mode

    def store(self, wanted: str, value: Tensor, before: Node) -> Node:
        """Add a parameter under a free name, and return a node that fetches it."""
        name = self.attributes.unused_name(wanted)
        self.attributes.set(name, torch.nn.Parameter(value.contiguous()))
        return self._fetch(name, before)

    def changed(
        self, old: Node, reader: Node, key: Hashable, change: Callable[[Tensor], Tensor]
    ) -> Node:
        """Return a node with the constant `old` as `change` makes it, in its old dtype.

        The result takes the old tensor's name if only `reader` needs that. Otherwise it gets a new
        one, and serves every reader that asks for a change with the same `key`.
        """
        key = self.identity(old), key
        name, version = self._made.get(key, ("", -1))
        if self._versions[name] != version:
            before = self.value(old)
            value = change(before)
            # A conv's weight may be channels-last.
            like = before if before.shape == value.shape else value.contiguous()
            result = torch.empty_like(like, dtype=before.dtype).copy_(value)
            name = self._name_for(old, reader)
            self.attributes.set(name, torch.nn.Parameter(result))
            self._versions[name] += 1
            self._made[key] = name, self._versions[name]
        return self._fetch(name, before=reader)

    def _name_for(self, old: Node, reader: Node) -> str:
        if old.op != "get_attr":
            return self.attributes.unused_name(f"{old.name}_equalized")
        users = [user for node in self._fetches[old.target] for user in node.users]
        if users == [reader] and ops.nodes_in((reader.args, reader.kwargs)).count(old) == 1:
            return str(old.target)
        return self.attributes.unused_name(f"{old.target}_equalized")

    def change(
        self, op: Node, argument: str, key: Hashable, change: Callable[[Tensor], Tensor]
    ) -> None:
        """Change the constant that an op takes under this name, if it takes one."""
        if (old := ops.arguments(op).get(argument)) is not None:
            self.set_argument(op, argument, self.changed(old, op, key, change))

    def add_to_bias(self, linear: Node, added: Tensor, key: Hashable) -> None:
        """Add a vector to a linear's bias, or make it the bias if there is none."""
        given = ops.arguments(linear)
        if given["bias"] is not None:
            self.change(linear, "bias", key, lambda old: old + added.to(old.device))
            return
        weight = given["weight"]
        stem = weight.target if weight.op == "get_attr" else weight.name
        bias = self.store(f"{stem}_bias", added.to(self.value(weight)), before=linear)
        self.set_argument(linear, "bias", bias)

    def set_argument(self, op: Node, name: str, value: Node | None) -> None:
        given = ops.arguments(op)
        position = list(given).index(name)
        if name in op.kwargs:
            op.update_kwarg(name, value)
        else:
            op.args = (*list(given.values())[:position], value, *op.args[position + 1 :])
        if isinstance(given[name], Node):
            self.erase_if_unused(given[name])

    def replace(self, old: Node, new: Node) -> None:
        """Let all users of `old` read `new`, and erase what only `old` needed."""
        old.replace_all_uses_with(new)
        if storage := self.storage_of.get(old):
            self.storage_of[new] = storage
        if self.is_constant(old):
            self._constants.nodes.add(new)
        self.erase_if_unused(old)

    def erase_if_unused(self, start: Node) -> None:
        """Erase a node that nothing needs, and in turn its operands.

        torch.fx's own removal of dead code would also drop a `no_grad` block that only writes.
        """
        worklist = [start]
        while worklist:
            node = worklist.pop()
            can_go = node.op == "get_attr" or (is_pure(node) and not ops.written_operands(node))
            checks = [x for x in node.users if ops.name_of(x) == "_assert_tensor_metadata"]
            if can_go and not is_erased(node) and len(checks) == len(node.users):
                worklist += node.all_input_nodes
                for each in (*checks, node):
                    node.graph.erase_node(each)
