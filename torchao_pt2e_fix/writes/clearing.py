"""After annotation, clear the observers out of the way of writes to intermediate tensors.

The views and the writes run in float, on the dequantized tensor, and so do the ops that would only
pass its scale on. A later reader takes an alias that is made after the write, and so has its own
observer. No value from before a write shares a scale with one from after it. A write that no
observer is in the way of stays as it is.
"""

from collections import defaultdict
from collections.abc import Container, Iterator

import networkx as nx
import torch
from torch.fx import GraphModule, Node

from ..compat.names import FixedQParamsQuantizationSpec, SharedQuantizationSpec
from ..graph import ops
from ..graph.editing import add_op
from ..graph.storages import Storage
from ..observing.keep_float import write_annotations
from ..observing.write_edges import is_exposed, is_quantized
from ..options import Options
from ..problems import Problem
from ..sharing import floating
from ..sharing.annotations import Spec, SpecBySite, checked_specs, redirected
from ..sharing.layout import Flag, Flags
from ..sharing.resolution import Resolution, resolve
from ..sites import Edge, EdgeOrNode, op_of, tensor_of
from .assignments import JOIN, is_our_copy
from .counterparts import is_unset
from .views import is_copy_by_strides

aten = torch.ops.aten

_IN_FLOAT = (
    "An observer was in the way of this write, so it and its views run in float. To keep them on "
    "an integer-only accelerator, on one scale, use Options(writes='rewrite')."
)


class _Clearing:
    """Chooses the ops that go to float, and gives readers their new operands."""

    def __init__(self, resolution: Resolution, floated: set[Node]) -> None:
        self.specs, self.ends, self.floated = resolution.specs, resolution.ends, floated
        self.moved: dict[EdgeOrNode, Edge] = {}  # each edge that now comes from a new node
        self.unobserved: set[EdgeOrNode] = set()  # edges into the model's output

    def run(self, model: GraphModule, storages: list[Storage]) -> None:
        """Choose the ops that go to float, and move the later reads behind the writes."""
        # Inputs and buffers stay quantized. Only their later reads move.
        for state in (storage for storage in storages if storage.is_state):
            if _is_one_update_of_an_input(state) and self.specs.get(state.writes[0]):
                self._update_a_copy(*state.writes[0])
            else:
                self._separate_late_reads(state)
        # For an intermediate with an observer in the way, the writes and their views go to float.
        storages = [storage for storage in storages if not storage.is_state]
        exposed = [x for x in storages if x.late_reads and is_exposed(x, self.specs)]
        for storage in exposed:
            self.floated.update(_ops_on_the_way(storage))
        for base in (storage.base for storage in storages):
            if is_unset(base) and is_quantized(base, self.specs):
                self.floated.add(base)  # Its observer could meet a NaN.
        late_reads = {edge: write for x in exposed for edge, write in x.late_reads.items()}
        self._propagate_float(model, late_reads)
        for storage in filter(is_copy_by_strides, storages):
            self._keep_it_a_copy(storage.base)
        self._read_after_the_writes(
            {
                (tensor, user): write
                for (tensor, user), write in late_reads.items()
                if user not in self.floated and is_quantized(user, self.specs)
            }
        )

    def ties_between_values(self, storage: Storage) -> Iterator[Node]:
        """Yield the ops that would give a new value of an input or a buffer an older value's scale.

        Those are the copies, and the views on the way to a later write. A buffer that stock gets
        right, such as a cache, keeps its ties.
        """
        writes = [op for _, op in storage.writes]
        if storage.base.op == "placeholder" or (storage.is_state and any(map(is_our_copy, writes))):
            views = [op for _, op in storage.views_behind(storage.ends) if writes[0] < op]
            for op in (*writes, *views):
                sites: list[EdgeOrNode] = [op, *((tensor, op) for tensor in op.all_input_nodes)]
                owners = [self.ends.get(x, x) for x in sites if self.specs.get(x)]
                if len(set(owners)) < len(owners) and (
                    op in views or op.target is aten.copy_.default
                ):
                    yield op

    def _update_a_copy(self, tensor: Node, write: Node) -> None:
        """Let the op write to a clone of the input, and copy its result back.

        The op then stays quantized, as `x.add_(conv(y))` does with stock.
        """
        with tensor.graph.inserting_before(write):
            write.replace_input_with(tensor, clone := add_op(write, aten.clone.default, tensor))
        with tensor.graph.inserting_after(write):
            add_op(write, aten.copy_.default, tensor, write)
        self.moved[tensor, write] = (clone, write)

    def _separate_late_reads(self, state: Storage) -> None:
        """Give the reads of an input or a buffer after a write their own observer.

        `prepare` would otherwise let them share one with the reads before the write.
        """
        alias_edges = {*state.writes, *state.views_behind(state.ends)}
        self._read_after_the_writes(
            {
                edge: write
                for edge, write in state.late_reads.items()
                if edge not in alias_edges and (self.specs.get(edge) or self.specs.get(edge[0]))
            }
        )

    def _propagate_float(self, model: GraphModule, late_reads: Container[Edge]) -> None:
        """Put in float each op that would only pass on the scale of a float tensor."""
        ends = self.ends
        for node in model.graph.nodes:
            for edge in ((tensor, node) for tensor in node.all_input_nodes):
                if self.specs.get(edge) and (edge[0] in self.floated or edge in late_reads):
                    if node.op == "output":
                        self.unobserved.add(edge)
                    elif ends.get(node, node) == ends.get(edge, edge):
                        self.floated.add(node)

    def _read_after_the_writes(self, late_reads: dict[Edge, Node]) -> None:
        """Give each late reader an alias that is made after the write, and so is observed then."""
        readers = defaultdict(list)
        for (tensor, user), write in late_reads.items():
            readers[tensor, write].append(user)
        for (tensor, write), users in readers.items():
            with tensor.graph.inserting_before(write.next):
                alias = add_op(write, aten.alias.default, tensor)
            for user in users:
                user.replace_input_with(tensor, alias)
                self.moved[tensor, user] = (alias, user)

    def _keep_it_a_copy(self, copy: Node) -> None:
        """Put a clone before an op such as `contiguous`, if an observer would make it a view."""
        operand = copy.all_input_nodes[0]
        is_observed = self.specs.get(operand) or self.specs.get((operand, copy))
        if is_observed and (copy in self.floated or not self.specs.get(copy)):
            with copy.graph.inserting_before(copy):
                copy.replace_input_with(operand, add_op(copy, aten.clone.default, operand))
            self.floated.add(copy)


def _is_one_update_of_an_input(storage: Storage) -> bool:
    """Whether one addition changes all of an input, and only its result is read afterwards."""
    if storage.base.op != "placeholder" or storage.late_reads or len(storage.writes) > 1:
        return False
    return storage.writes[0][0] is storage.base and storage.writes[0][1].target is aten.add_.Tensor


def _ops_on_the_way(storage: Storage) -> Iterator[Node]:
    """The writes, the views that lead to them or to a later read, and the views made after one."""
    on_the_way = {op for _, op in (*storage.writes, *storage.edges_from_root)}
    yield from on_the_way
    for view, (_, op) in storage.views.items():
        if op in on_the_way or storage.writes[0][1] < view:
            yield from (op, view)


def _connected_components(sites: list[EdgeOrNode]) -> Iterator[list[EdgeOrNode]]:
    """The sets of sites that hang together by their ops and their tensors, each in order."""
    connected = nx.utils.UnionFind()
    for site in sites:
        connected.union(op_of(site), tensor_of(site))
    parts = defaultdict(list)
    for site in sites:
        parts[connected[op_of(site)]].append(site)
    yield from parts.values()


def _without_links_across(resolution: Resolution, clearing: _Clearing) -> SpecBySite:
    """Move the specs to the new edges, and cut each shared spec that crosses an op in float."""

    def moved(site: EdgeOrNode) -> EdgeOrNode:
        return clearing.moved.get(site, site)

    written = {moved(site): redirected(spec, moved) for site, spec in resolution.written.items()}
    sites_by_owner = defaultdict(list)  # the sites whose shared specs lead to one owner
    for site in resolution.specs:
        sites_by_owner[resolution.ends.get(site, site)].append(site)
    for owner, sites in sites_by_owner.items():
        staying = [
            moved(site)
            for site in sites
            if op_of(site) not in clearing.floated and site not in clearing.unobserved
        ]
        if staying == sites:
            continue
        spec: Spec = redirected(resolution.specs[owner], moved)
        written |= dict.fromkeys(map(moved, sites), spec)
        # The sites that shared one spec may have fallen into parts. Each part gets its own owner.
        for part in _connected_components(staying):
            head = owner if owner in part else part[0]
            if isinstance(spec, FixedQParamsQuantizationSpec) and head != owner and sites[1:]:
                written[head] = None  # The fixed range was meant for other values.
            written |= {site: SharedQuantizationSpec(head) for site in part if site != head}
    return written | dict.fromkeys(map(moved, clearing.unobserved))


def _take_joins(model: GraphModule) -> list[Node]:
    """Return the ops that `out_of_place.py` has marked as joins, and remove their marks."""
    joins = [node for node in model.graph.nodes if JOIN in node.meta.get("custom", ())]
    for node in joins:
        node.meta["custom"] = {k: v for k, v in node.meta["custom"].items() if k != JOIN}
    return joins


def clear_observers(
    model: GraphModule, written: list[Storage], options: Options, flags: Flags
) -> list[Problem]:
    """Change the annotations so that no observer stands in the way of a write.

    Return the writes to intermediate tensors that now run in float.
    """
    storages = [
        x
        for x in written
        if x.late_reads
        or is_copy_by_strides(x)
        or is_unset(x.base)
        or _is_one_update_of_an_input(x)
    ]
    joins = _take_joins(model)
    if not storages and not joins and not any(x.is_state for x in written):
        return []
    resolution = resolve(checked_specs(model), options.fallback_spec)
    clearing = _Clearing(resolution, set(joins))
    ties = {op for storage in written for op in clearing.ties_between_values(storage)}
    clearing.run(model, storages)
    nodes, floated = list(model.graph.nodes), clearing.floated
    writes = [node for node in nodes if node in floated and ops.written_operands(node)]
    if Flag.BYPASSED_COPIES in flags:
        floated |= ties
    if floated or clearing.moved:
        apart = resolve(_without_links_across(resolution, clearing), options.fallback_spec)
        write_annotations(nodes, floating.without_ops(apart, floated), floated)
        model.recompile()
    return [Problem.at("write-in-float", _IN_FLOAT, op) for op in (*writes, *joins)]
