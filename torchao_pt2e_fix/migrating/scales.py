"""Read the per-tensor scales in a converted state, as releases 0.5 to 0.7 saved them.

They are an attribute of the saved weights, and are also in the state's metadata.

A scale is saved under a digest of how its tensor is computed. Ops that only move entries, and all
that work on sizes and indices, do not count. So it fits every export of the same model, though one
export may quantize a tensor more often than another, as around a slice. If a tensor has several
observers, their order tells them apart.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from torch.fx import GraphModule, Node

from ..compat.fx import add_state_hooks
from ..compat.names import PER_TENSOR, former_observer
from ..graph import ops
from ..graph.index import GraphIndex
from ..writes.views import is_whole

_KEY = "torchao_pt2e_fix_qparams"
_KEY_OF_0_5 = "torchao_pt2e_fix_scales"
_OTHER_GRAPH = (
    "This state was saved from another converted graph, so its scales do not fit. Nothing was "
    "loaded. Prepare and convert the same model, with the same quantizer and options{}."
)

State: TypeAlias = Mapping[str, Any]
Scales: TypeAlias = dict[str, list[list[Any]]]  # by digest: the fields of each op's `_Saved`


class _Saved(NamedTuple):
    """What a state says of one op. Release 0.6 saved only the first two."""

    scale: float
    zero_point: int
    observer_number: int | None = None
    follows_a_no_op: bool = False

    @property
    def qparams(self) -> list[Any]:
        return [self.scale, self.zero_point]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _ops_by_tensor(model: GraphModule) -> dict[str, list[Node]]:
    """Return the ops with per-tensor scales, by a digest of their tensor and its type."""
    found = defaultdict(list)
    for number, graph in enumerate(ops.graphs_of(model)):
        index = GraphIndex(graph)
        digests = dict[Node, str]()
        for at, node in enumerate(index.nodes):
            name = ops.plain_name(node)
            operands = node.all_input_nodes
            floats = [digests[x] for x in operands if index.carries_floats(x)]
            # A node's digest comes from its op and its float operands' digests. An op that changes
            # no value passes its operand's on.
            if node.op == "placeholder":
                digests[node] = f"input {at} of graph {number}"
            elif node.op == "get_attr":
                digests[node] = str(tuple(getattr(ops.attribute(node), "shape", ())))
            elif ops.is_quantize(node) or ops.is_dequantize(node):
                digests[node] = digests[operands[0]]
            elif not floats:
                digests[node] = "made from sizes and indices"
            elif name in ops.DROPOUTS or ops.only_rearranges(node):
                digests[node] = floats[0]
            else:
                digests[node] = _digest([name, floats])
            if node.target in PER_TENSOR:
                found[_digest([digests[node], node.args[3:6]])[:16]].append(node)
    return found


def _observer_numbers(nodes: list[Node], names: Mapping[str, str]) -> list[int]:
    """Number the observers that these ops were made of, in the order of their first ops."""
    observers = [names.get(former_observer(node)) for node in nodes]
    numbers = {name: at for at, name in enumerate(dict.fromkeys(observers))}
    return [numbers[name] for name in observers]


def _follows_a_no_op(node: Node) -> bool:
    """Whether it quantizes the result of a view such as `x[:]`, which only some exports have."""
    while (ops.is_quantize(node) or ops.is_dequantize(node)) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return ops.only_rearranges(node) and is_whole(node, (node.all_input_nodes[0], node))


def _paired(
    nodes: list[Node], entries: list[_Saved], names: Mapping[str, str]
) -> dict[Node, list[Any]] | None:
    """Pair one tensor's ops with its saved entries: observer by observer, or else op by op.

    Release 0.6 saved no observers' numbers, so there only their values tell them apart.
    """
    numbers = _observer_numbers(nodes, names)
    by_observer = list(dict.fromkeys(entry._replace(follows_a_no_op=False) for entry in entries))
    # Two exports may call one observer a different number of times. So pair the observers if they
    # are equally many, and otherwise accept a single scale for all ops.
    if len(by_observer) == len(set(numbers)):
        entries = [by_observer[number] for number in numbers]
    elif nodes and len({(x.scale, x.zero_point) for x in entries}) == 1:
        entries = entries[:1] * len(nodes)
    if len(nodes) != len(entries):
        return None
    return {node: entry.qparams for node, entry in zip(nodes, entries, strict=True)}


def _without_no_ops(entries: list[_Saved]) -> list[_Saved]:
    """Return the first saved entry, and the later ones that do not follow a no-op view."""
    later = [entry for entry in entries[1:] if not entry.follows_a_no_op]
    return entries[:1] + later


def _matched(model: GraphModule, names: Mapping[str, str], saved: Scales) -> dict[Node, list[Any]]:
    """Find each op's saved scale and zero point, or raise if the state is of another graph."""
    own = _ops_by_tensor(model)
    matched = dict[Node, list[Any]]()
    for key in own.keys() | saved.keys():
        nodes = own.get(key, [])
        entries = [_Saved(*fields) for fields in saved.get(key, [])]
        if (paired := _paired(nodes, entries, names)) is None:
            # Try without the ops behind no-op views. Each then repeats the scale before it.
            needed = [node for node in nodes if node is nodes[0] or not _follows_a_no_op(node)]
            paired = _paired(needed, _without_no_ops(entries), names)
        if paired is None:
            raise RuntimeError(_OTHER_GRAPH.format(", and the layout of the release that saved it"))
        for before, node in itertools.pairwise(nodes):
            paired.setdefault(node, paired[before])
        matched |= paired
    return matched


def _matched_as_in_0_5(model: GraphModule, saved: Mapping[str, Any]) -> dict[Node, list[Any]]:
    """Match the scales of release 0.5, which saved them in order, with one digest of the graph."""

    def describe(node: Node) -> str:
        if node.op == "get_attr":
            return str(tuple(getattr(ops.attribute(node), "shape", ())))
        computes = ops.reads_values(node) and not ops.is_size(node.meta.get("val"))
        return ops.name_of(node) if computes and "assert" not in ops.name_of(node) else ""

    nodes = [node for graph in ops.graphs_of(model) for node in graph.graph.nodes]
    scaled = [node for node in nodes if node.target in PER_TENSOR]
    in_order = [(describe(x.all_input_nodes[0]), describe(x), x.args[3:]) for x in scaled]
    if saved["graph"] != _digest([in_order, sorted(filter(None, map(describe, nodes)))]):
        raise RuntimeError(_OTHER_GRAPH.format(", the same export, and Options(layout='0.5')"))
    return dict(zip((x for x in scaled if x.graph is model.graph), saved["qparams"], strict=True))


def _has_scales(model: GraphModule) -> bool:
    return any(x.target in PER_TENSOR for graph in ops.graphs_of(model) for x in graph.graph.nodes)


def lacks_scales(model: GraphModule, state: State, metadata: Mapping[str, Any]) -> bool:
    """Whether the model has per-tensor scales, and the state brings none."""
    brings = metadata.keys() & {_KEY, _KEY_OF_0_5} or any(hasattr(x, _KEY) for x in state.values())
    return _has_scales(model) and not brings


class SavedScales(NamedTuple):
    qparams: dict[Node, list[Any]]
    foreign: list[str]  # the keys of weights that carry other scales
    may_be_missing: bool


def saved_scales(
    model: GraphModule,
    state: State,
    metadata: Mapping[str, Any],
    weights: list[str],
    names: Mapping[str, str],
) -> SavedScales:
    """Find each op's scale in a state: on its `weights`, or else in its metadata."""
    if not _has_scales(model):
        return SavedScales({}, [], False)
    carried = {key: getattr(state[key], _KEY, None) for key in weights if key in state}
    if saved := next(filter(None, carried.values()), metadata.get(_KEY)):
        qparams = _matched(model, names, saved)
        foreign = [key for key, scales in carried.items() if scales not in (None, saved)]
        return SavedScales(qparams, foreign, False)
    if _KEY_OF_0_5 not in metadata:
        return SavedScales({}, [], True)
    qparams = _matched_as_in_0_5(model, metadata[_KEY_OF_0_5])
    _load_bodies_as_in_0_5(model)
    return SavedScales(qparams, [], False)


def _load_bodies_as_in_0_5(model: GraphModule) -> None:
    """Give each loop body a hook, since release 0.5 saved its scales in the body's own metadata."""
    for body in ops.graphs_of(model)[1:]:
        add_state_hooks(body, None, _load_into_body)


def _load_into_body(
    model: GraphModule, state: State, prefix: str, metadata: Mapping[str, Any], *_: object
) -> None:
    if _KEY_OF_0_5 in metadata:
        for node, qparams in _matched_as_in_0_5(model, metadata[_KEY_OF_0_5]).items():
            node.args = (node.args[0], *qparams, *node.args[3:])
        model.recompile()
