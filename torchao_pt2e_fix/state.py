"""Find the edges that must carry a buffer itself, because the model writes to it.

After `convert_pt2e`, and during QAT, an observer's result is a copy. A write to that copy
is lost, and a copy made before a write is out of date after it.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node, map_arg

from . import _compat

Edge = tuple[Node, Node]

# These ops update their running statistics, though their schemas mark no write.
_UPDATES_STATISTICS = {
    "aten::batch_norm",
    "aten::native_batch_norm",
    "aten::_batch_norm_impl_index",
    "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",
    "aten::instance_norm",
    "aten::batch_norm_update_stats",
    "aten::batch_norm_gather_stats",
    "aten::batch_norm_gather_stats_with_counts",
}
_STATISTICS = ("running_mean", "running_var")
_TRAINING_FLAGS = ("training", "use_input_stats")


class _Effects(NamedTuple):
    """What an op does to its arguments, which are named by `positions`."""

    positions: dict[str, int]
    writes: tuple[str, ...]
    returns: str | None  # the argument whose storage the result may share


@functools.lru_cache(maxsize=4096)
def _effects(target: Any) -> _Effects:
    if target is operator.getitem:
        return _Effects({"self": 0}, (), "self")
    schema = _compat.schema_of(target)
    if schema is None:
        return _Effects({}, (), None)
    marked = [argument for argument in schema.arguments if argument.alias_info]
    writes = tuple(argument.name for argument in marked if argument.alias_info.is_write)
    if schema.name in _UPDATES_STATISTICS:
        writes += _STATISTICS
    aliases = marked and any(result.alias_info for result in schema.returns)
    positions = {argument.name: at for at, argument in enumerate(schema.arguments)}
    return _Effects(positions, writes, marked[0].name if aliases else None)


def _effects_of(node: Node) -> _Effects:
    # Only operators are cached: any other callable might hold on to a model.
    known = node.target is operator.getitem or _compat.schema_of(node.target) is not None
    return _effects(node.target if known else None)


def _argument(node: Node, name: str) -> Any:
    at = _effects_of(node).positions.get(name, len(node.args))
    return node.args[at] if at < len(node.args) else node.kwargs.get(name)


def _written_inputs(node: Node) -> list[Node]:
    written: list[Node] = []
    for name in _effects_of(node).writes:
        if name in _STATISTICS and any(_argument(node, f) is False for f in _TRAINING_FLAGS):
            continue
        map_arg(_argument(node, name), written.append)
    return written


@dataclass
class Writes:
    """The edges that writes make special."""

    direct: dict[Edge, None] = field(default_factory=dict)  # must get the storage itself
    late: dict[Edge, Node] = field(default_factory=dict)  # read it after this write
    skipped: set[Edge] = field(default_factory=set)  # stock puts no edge observer here


def _stock_skips(nodes: list[Node], writers: list[Node], buffers: set[str]) -> set[Edge]:
    """Destinations of in-place ops that are computed from a buffer and from no model input."""
    from_input: set[Node] = set()
    from_buffer: set[Node] = set()
    for node in nodes:
        if node.op == "placeholder":
            from_input.add(node)
        elif node.op == "get_attr" and node.target in buffers:
            from_buffer.add(node)
        for value in (*node.args, *node.kwargs.values()):
            if isinstance(value, Node) and value.target is not getattr:
                if value in from_input:
                    from_input.add(node)
                if value in from_buffer:
                    from_buffer.add(node)
    return {
        (first, writer)
        for writer in writers
        if writer.args and isinstance(first := writer.args[0], Node)
        if first in from_buffer and first not in from_input
        if _effects_of(writer).positions.get(_effects_of(writer).writes[0]) == 0
    }


def find_writes(model: GraphModule, nodes: list[Node], behind: dict[Node, Node]) -> Writes:
    """Follow each buffer through views and writes. `behind` sees through existing observers."""
    writes = Writes()
    written = {node: inputs for node in nodes if (inputs := _written_inputs(node))}
    if not written:
        return writes
    if _compat.STOCK_SKIPS_BUFFER_WRITES:
        buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        writes.skipped = _stock_skips(nodes, list(written), buffers)
    storage: dict[Node, Any] = {}  # the attribute that a node's value is part of
    parent: dict[Node, Node] = {}
    last_write: dict[Any, Node] = {}
    made_after: dict[Node, Node | None] = {}
    for node in nodes:
        if node in behind:
            continue
        for tensor in (behind.get(item, item) for item in node.all_input_nodes):
            if tensor in storage and last_write.get(storage[tensor]) is not made_after[tensor]:
                writes.late[tensor, node] = last_write[storage[tensor]]
        for tensor in (behind.get(item, item) for item in written.get(node, ())):
            if tensor in storage:
                writes.direct[tensor, node] = None
                last_write[storage[tensor]] = node
        if node.op == "get_attr":
            storage[node] = node.target
        elif (name := _effects_of(node).returns) and isinstance(
            base := _argument(node, name), Node
        ):
            if (base := behind.get(base, base)) in storage:
                storage[node], parent[node] = storage[base], base
        if node in storage:
            made_after[node] = last_write.get(storage[node])
    # What is written, or read after a write, must be the buffer all the way back.
    for tensor, _ in [*writes.direct, *writes.late]:
        while tensor in parent:
            base = parent.pop(tensor)
            writes.direct[base, tensor] = None
            tensor = base
    writes.late = {edge: after for edge, after in writes.late.items() if edge not in writes.direct}
    return writes
