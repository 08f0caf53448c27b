"""Replace in-place writes to an intermediate tensor by ops that make a new tensor.

    h[:, :2] = f(h[:, :2]); g(h)    becomes    g(cat([f(h[:, :2]), h[:, 2:]], 1))

Harmless writes stay, and so do writes to inputs and buffers, and all that we cannot rewrite. This
runs only with `Options(writes="rewrite")`, or where the quantizer's own passes would lose a write.

torch's own functionalization does not serve here. It traces the whole graph anew, so the nodes get
other names and the layers may be decomposed, and `keep_float` and the quantizers' patterns then
miss them. It also turns a write to a slice into `slice_scatter`, which most quantizers do not
annotate, and the writes to inputs and buffers into outputs.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.node import Argument

from ..graph import ops
from ..graph.editing import add_op, erase_unused
from ..graph.storages import Storage, find_storages
from . import counterparts, views
from .assignments import JOIN, assign_results
from .pieces import Pieces
from .views import can_be_traced, is_copy_by_strides, layout_of, memory_order

aten = torch.ops.aten

# Each write is carried back through the views above it. Past so many views for each tensor of the
# storage, that would make the graph grow quadratically.
_MOST_VIEWS = 8


def _needs_rewriting(storage: Storage) -> bool:
    return not storage.is_state and bool(storage.late_reads or is_copy_by_strides(storage))


def _root(storage: Storage) -> Node:
    """The last tensor from which all the views descend, since each of them is made anew."""
    if is_copy_by_strides(storage):
        return storage.base
    written_in_part = {tensor for tensor, op in storage.writes if op not in storage.views}
    read_late = {tensor for tensor, _ in storage.late_reads}
    return storage.common_ancestor(storage.views, stops=written_in_part | read_late)


class _AliasSet:
    """A tensor and its views, with the values that they have as the writes go by."""

    def __init__(self, storage: Storage, rewriter: _Rewriter) -> None:
        self.root = _root(storage)
        self.emit = rewriter.emit
        self.edges = {}
        self.same = {self.root: self.root}  # each tensor's first name
        for view, edge in storage.views.items():
            if edge[0] in self.same:
                self.edges[view] = edge
                self.same[view] = self.same[edge[0]] if views.is_whole(view, edge) else view
        self.writes = {op: tensor for tensor, op in storage.writes if tensor in self.same}
        self.value: Pieces | None = None  # of the root, from the first write on
        self.current: dict[Node, Node] = {}  # of views, since the last write

    def _parent(self, view: Node) -> Node:
        return self.same[self.edges[view][0]]

    def can_be_rewritten(self) -> bool:
        """Whether each write has an out-of-place op, and can be carried back through its views."""
        # Each view must be one that can be taken again from a new parent.
        for view, (_, op) in self.edges.items():
            is_span = views.span_of(view, self.edges[view])
            if "as_strided" in ops.name_of(op) or (view is not op and not is_span):
                return False
            if ops.reshapes_in_place(op.target):
                return False
        # The writes must not lie so deep below the root that the graph would grow quadratically.
        depth = {self.root: 0}
        for view in filter(lambda view: self.same[view] is view, self.edges):
            depth[view] = depth[self._parent(view)] + 1
        if sum(depth[self.same[x]] for x in self.writes.values()) > _MOST_VIEWS * len(self.same):
            return False
        # Each view between a write and the root must have an inverse.
        checked = {self.root}
        for op, tensor in self.writes.items():
            if not counterparts.has_counterpart(op):
                return False
            view = self.same[tensor]
            while view not in checked:
                checked.add(view)
                edge = self.edges[view]
                if not views.span_of(view, edge) and not views.view_inverse(view, edge):
                    return False
                view = self._parent(view)
        return bool(self.writes)

    def _pieces(self, tensor: Node) -> Pieces:
        assert self.value
        return self.value if tensor is self.root else Pieces(self.read(tensor), self.emit)

    def read(self, tensor: Node) -> Node:
        """Return a node with the value that `tensor` has now. Stale views are taken again."""
        assert self.value
        wanted = view = self.same[tensor]
        stale_views = []
        while view is not self.root and view not in self.current:
            stale_views.append(view)
            view = self._parent(view)
        for view in reversed(stale_views):
            self.current[view] = self._replay(view)
        return self.value.whole() if wanted is self.root else self.current[wanted]

    def _replay(self, view: Node) -> Node:
        """Take this view again, of its parent's present value."""
        old_parent, op = edge = self.edges[view]
        if span := views.span_of(view, edge):
            return self._pieces(self._parent(view)).read(span)
        parent = self.read(old_parent)
        args, kwargs = map_arg((op.args, op.kwargs), lambda x: parent if x is old_parent else x)
        return self.emit(ops.RESHAPE_FOR_VIEW.get(op.target, op.target), *args, **kwargs)

    def start(self) -> None:
        if self.value is None:
            self.value = Pieces(counterparts.zeros_if_unset(self.root, self.emit), self.emit)

    def write(self, tensor: Node, value: Node) -> None:
        """Give `tensor` a new value, and carry that up through each parent to the root."""
        view = self.same[tensor]
        pieces = Pieces(value, self.emit)
        while view is not self.root:
            edge = self.edges[view]
            parent = self._parent(view)
            if span := views.span_of(view, edge):
                pieces = self._pieces(parent).write(span, pieces.whole())
            else:
                invert = views.view_inverse(view, edge)
                assert invert
                joined = invert(self.emit, partial(self.read, parent), pieces.whole())
                pieces = Pieces(joined, self.emit)
            view = parent
        self.value = pieces
        self.current = {}


class _Rewriter:
    """Goes through the graph in order, and gives each reader its tensor's value at that time."""

    def __init__(self, model: GraphModule, storages: list[Storage]) -> None:
        self.graph = model.graph
        self.origin: Node = model.graph.output_node()  # whose line new nodes get
        self.made: list[Node] = []
        self.computing: set[Node] = set()  # those of them that do what a write did
        self.storage_of = {x: storage for storage in storages for x in storage.tensors}
        alias_sets = [
            _AliasSet(s, self) for s in storages if _needs_rewriting(s) and can_be_traced(s)
        ]
        self.alias_sets = [aliases for aliases in alias_sets if aliases.can_be_rewritten()]
        self.alias_set_of = {x: aliases for aliases in self.alias_sets for x in aliases.same}
        self.last_write: dict[_AliasSet, Node] = {}
        strict_views = [
            x for x in self.graph.nodes if ops.name_of(x) in ("view", "view_as", "as_strided")
        ]
        self.last_strict_view = strict_views[-1] if strict_views else None

    def emit(self, target: object, *args: Argument, **kwargs: Argument) -> Node:
        self.made.append(add_op(self.origin, target, *args, **kwargs))
        return self.made[-1]

    def run(self) -> None:
        writes = {op: aliases for aliases in self.alias_sets for op in aliases.writes}
        parent_of = {op: x for aliases in self.alias_sets for x, op in aliases.edges.values()}
        for node in list(self.graph.nodes):
            with self.graph.inserting_before(node):
                if node in writes:
                    self._write(node, writes[node])
                else:
                    self._rewire(node, skipping=parent_of.get(node))
        old = {x for aliases in self.alias_sets for x in aliases.edges} | parent_of.keys()
        old |= {aliases.root for aliases in self.alias_sets if counterparts.is_unset(aliases.root)}
        erase_unused(sorted(old | {*self.made}))

    def _read(self, tensor: Node) -> Node:
        aliases = self.alias_set_of.get(tensor)
        return aliases.read(tensor) if aliases and aliases.value else tensor

    def _rewire(self, node: Node, skipping: Node | None) -> None:
        """Make the node read the present value of each operand that has been written to."""
        for tensor in node.all_input_nodes:
            aliases = self.alias_set_of.get(tensor)
            if aliases and aliases.value and tensor is not skipping:
                self.origin = self.last_write[aliases]
                value = aliases.read(tensor)
                if self.last_strict_view and node < self.last_strict_view:
                    value = self._laid_out_like(tensor, value)
                if ops.may_copy(node) and node in self.storage_of:
                    # It used to copy, and its result is written to.
                    value = self.emit(aten.clone.default, value)
                node.replace_input_with(tensor, value)

    def _laid_out_like(self, old: Node, new: Node) -> Node:
        """Give `new` the old order of axes in memory, on which a later `view` may depend."""
        wanted = layout_of(old.meta["val"])
        given = layout_of(new.meta["val"])
        order = memory_order(wanted)
        if given.stride() == wanted.stride() or given.permute(order).is_contiguous():
            return new
        if order == sorted(order):
            return self.emit(aten.contiguous.default, new)
        dense = self.emit(aten.contiguous.default, self.emit(aten.permute.default, new, order))
        return self.emit(aten.permute.default, dense, views.inverse(order))

    def _will_change(self, tensor: Node, after: Node) -> bool:
        storage = self.storage_of.get(tensor)
        if storage is None or tensor in self.alias_set_of:
            return False
        return storage.is_state or after < storage.last_write

    def _write(self, op: Node, aliases: _AliasSet) -> None:
        """Compute out of place what this op would have written."""
        self.origin = self.last_write[aliases] = op
        aliases.start()
        tensor = aliases.writes[op]
        if op.target in counterparts.ASSIGNMENTS:
            source: Any = op.args[1]
            value = self._read(source)
            if self._will_change(source, after=op):
                value = self.emit(aten.clone.default, value)
        else:
            args, kwargs = map_arg((counterparts.counterpart_arguments(op), op.kwargs), self._read)
            value = self.emit(counterparts.counterpart_of(op.target), *args, **kwargs)
            value.meta = {**op.meta, **value.meta}
            if op.target not in counterparts.FILLS:
                self.computing.add(value)
        value = counterparts.fitted(
            value, tensor.meta["val"], lambda: aliases.read(tensor), self.emit
        )
        aliases.write(tensor, value)


def write_out_of_place(model: GraphModule, storages: list[Storage], joins_in_float: bool) -> None:
    """Rewrite the writes to intermediate tensors that another alias sees.

    With `joins_in_float`, the ops that only cut and join the pieces are marked to stay in float.
    """
    if not any(map(_needs_rewriting, storages)):
        return
    rewriter = _Rewriter(model, storages)
    rewriter.run()
    if joins_in_float:
        for node in set(rewriter.made) - rewriter.computing:
            node.meta["custom"] = {**node.meta.get("custom", {}), JOIN: True}
        assign_results(filter(_needs_rewriting, find_storages(model)))
    model.recompile()
