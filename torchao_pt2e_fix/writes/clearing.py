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
        self.specs = resolution.specs
        self.ends = resolution.ends
        self.floated = floated
        self.moved: dict[EdgeOrNode, Edge] = {}  # each edge that now comes from a new node
        self.unobserved: set[EdgeOrNode] = set()  # edges into the model's output

    def run(self, model: GraphModule, storages: list[Storage]) -> None:
        """Choose the ops that go to float, and move the later reads behind the writes."""
        intermediates = []
        for storage in storages:
            if not storage.is_state:
                intermediates.append(storage)
            # Inputs and buffers stay quantized. Only their later reads move.
            elif _is_one_update_of_an_input(storage) and self.specs.get(storage.writes[0]):
                self._update_a_copy(storage.base, storage.first_write)
            else:
                self._separate_late_reads(storage)

        # For an intermediate with an observer in the way, the writes and their views go to float.
        late_reads: dict[Edge, Node] = {}
        for storage in intermediates:
            if storage.late_reads and is_exposed(storage, self.specs):
                self.floated.update(_ops_on_the_way(storage))
                late_reads |= storage.late_reads
            if is_unset(storage.base) and is_quantized(storage.base, self.specs):
                self.floated.add(storage.base)  # Its observer could meet a NaN.
        self._propagate_float(model, late_reads)
        for storage in filter(is_copy_by_strides, intermediates):
            self._keep_it_a_copy(storage.base)

        # The readers that stay quantized must observe the tensor as it is after the write.
        quantized_reads = {}
        for (tensor, user), write in late_reads.items():
            if user not in self.floated and is_quantized(user, self.specs):
                quantized_reads[tensor, user] = write
        self._read_after_the_writes(quantized_reads)

    def ties_between_values(self, storage: Storage) -> list[Node]:
        """Return the ops that would give a new value of an input or a buffer an older one's scale.

        Those are the copies, and the views on the way to a later write. A buffer that stock gets
        right, such as a cache, keeps its ties.
        """
        writes = [op for _, op in storage.writes]
        is_an_input = storage.base.op == "placeholder"
        is_an_assigned_buffer = storage.is_state and any(map(is_our_copy, writes))
        if not is_an_input and not is_an_assigned_buffer:
            return []
        copies = [op for op in writes if op.target is aten.copy_.default]
        views = [op for _, op in storage.views_behind(storage.ends) if storage.first_write < op]
        return list(filter(self._ties_scales, copies + views))

    def _ties_scales(self, op: Node) -> bool:
        """Whether two of the op's sites get their spec from one owner."""
        edges = [(tensor, op) for tensor in op.all_input_nodes]
        sites: list[EdgeOrNode] = [op, *edges]
        owners = [self._owner(site) for site in sites if self.specs.get(site)]
        return len(set(owners)) < len(owners)

    def _owner(self, site: EdgeOrNode) -> EdgeOrNode:
        return self.ends.get(site, site)

    def _update_a_copy(self, tensor: Node, write: Node) -> None:
        """Let the op write to a clone of the input, and copy its result back.

        The op then stays quantized, as `x.add_(conv(y))` does with stock.
        """
        with tensor.graph.inserting_before(write):
            clone = add_op(write, aten.clone.default, tensor)
        write.replace_input_with(tensor, clone)
        with tensor.graph.inserting_after(write):
            add_op(write, aten.copy_.default, tensor, write)
        self.moved[tensor, write] = (clone, write)

    def _separate_late_reads(self, state: Storage) -> None:
        """Give the reads of an input or a buffer after a write their own observer.

        `prepare` would otherwise let them share one with the reads before the write.
        """
        alias_edges = {*state.writes, *state.views_behind(state.ends)}
        observed_reads = {}
        for edge, write in state.late_reads.items():
            is_observed = self.specs.get(edge) or self.specs.get(tensor_of(edge))
            if is_observed and edge not in alias_edges:
                observed_reads[edge] = write
        self._read_after_the_writes(observed_reads)

    def _propagate_float(self, model: GraphModule, late_reads: Container[Edge]) -> None:
        """Put in float each op that would only pass on the scale of a float tensor."""
        for node in model.graph.nodes:
            for tensor in node.all_input_nodes:
                edge = (tensor, node)
                comes_in_float = tensor in self.floated or edge in late_reads
                if not comes_in_float or not self.specs.get(edge):
                    continue
                if node.op == "output":
                    self.unobserved.add(edge)
                elif self._owner(node) == self._owner(edge):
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
    ((destination, op),) = storage.writes
    return destination is storage.base and op.target is aten.add_.Tensor


def _ops_on_the_way(storage: Storage) -> Iterator[Node]:
    """The writes, the views that lead to them or to a later read, and the views made after one."""
    on_the_way = {op for _, op in (*storage.writes, *storage.edges_from_root)}
    yield from on_the_way
    for view, (_, op) in storage.views.items():
        if op in on_the_way or storage.first_write < view:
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

    def stays_quantized(site: EdgeOrNode) -> bool:
        return op_of(site) not in clearing.floated and site not in clearing.unobserved

    written = {moved(site): redirected(spec, moved) for site, spec in resolution.written.items()}
    sites_by_owner = defaultdict(list)  # the sites whose shared specs lead to one owner
    for site in resolution.specs:
        sites_by_owner[resolution.ends.get(site, site)].append(site)
    for owner, sites in sites_by_owner.items():
        staying = [moved(site) for site in sites if stays_quantized(site)]
        if staying == sites:
            continue
        spec: Spec = redirected(resolution.specs[owner], moved)
        written |= dict.fromkeys(map(moved, sites), spec)
        # The sites that shared one spec may have fallen into parts. Each part gets its own owner.
        for part in _connected_components(staying):
            head = owner if owner in part else part[0]
            has_lost_its_owner = head != owner and len(sites) > 1
            if has_lost_its_owner and isinstance(spec, FixedQParamsQuantizationSpec):
                written[head] = None  # The fixed range was meant for other values.
            written |= {site: SharedQuantizationSpec(head) for site in part if site != head}
    return written | dict.fromkeys(map(moved, clearing.unobserved))


def _take_joins(model: GraphModule) -> list[Node]:
    """Return the ops that `out_of_place.py` has marked as joins, and remove their marks."""
    joins = [node for node in model.graph.nodes if JOIN in node.meta.get("custom", ())]
    for node in joins:
        node.meta["custom"] = {k: v for k, v in node.meta["custom"].items() if k != JOIN}
    return joins


def _may_need_clearing(storage: Storage) -> bool:
    if storage.late_reads or is_unset(storage.base):
        return True
    return is_copy_by_strides(storage) or _is_one_update_of_an_input(storage)


def clear_observers(
    model: GraphModule, written: list[Storage], options: Options, flags: Flags
) -> list[Problem]:
    """Change the annotations so that no observer stands in the way of a write.

    Return the writes to intermediate tensors that now run in float.
    """
    storages = list(filter(_may_need_clearing, written))
    joins = _take_joins(model)
    if not storages and not joins and not any(x.is_state for x in written):
        return []
    resolution = resolve(checked_specs(model), options.fallback_spec)
    clearing = _Clearing(resolution, set(joins))
    # The ties are found first, since clearing moves the edges that they are on.
    ties = {op for storage in written for op in clearing.ties_between_values(storage)}
    clearing.run(model, storages)
    nodes = list(model.graph.nodes)
    floated = clearing.floated
    writes = [node for node in nodes if node in floated and ops.written_operands(node)]
    if Flag.BYPASSED_COPIES in flags:
        floated |= ties
    if floated or clearing.moved:
        # Cut the links first, so that no site that stays loses the owner of its spec.
        apart = resolve(_without_links_across(resolution, clearing), options.fallback_spec)
        write_annotations(nodes, floating.without_ops(apart, floated), floated)
        model.recompile()
    return [Problem.at("write-in-float", _IN_FLOAT, op) for op in (*writes, *joins)]
