"""Save a converted model's per-tensor scales with its `state_dict`, and load them with it.

Convert writes those scales into the graph, as arguments. So a state alone would put one model's
integers behind another's scales. They go onto the saved weights as an attribute, which `torch.save`
keeps, and so follow them into any other dict. They also go into the metadata that torch keeps
beside a state, which serves if the tensors are cloned. Neither adds a key.

A scale is saved under a digest of how its tensor is computed. Ops that only move entries, and all
that work on sizes and indices, do not count. So it fits every export of the same model, though one
export may quantize a tensor more often than another, as around a slice. If a tensor has several
observers, their order tells them apart.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule, Node

from ..compat.fx import add_state_hooks
from ..compat.names import FROM_NODE_KEY, is_observer
from ..graph import ops
from ..graph.index import GraphIndex
from ..problems import Problem
from ..writes.views import is_whole

_KEY, _KEY_OF_0_5 = "torchao_pt2e_fix_qparams", "torchao_pt2e_fix_scales"
_quantized = torch.ops.quantized_decomposed
_PER_TENSOR = (_quantized.quantize_per_tensor.default, _quantized.dequantize_per_tensor.default)
_MISSING = (
    "This state has no per-tensor scales, so the model keeps its own. That is right only if both "
    "were calibrated alike. Stock torchao and our releases before 0.5 do not save them, nor does "
    "safetensors, nor use_reference_representation. Load the prepared model's state instead, and "
    "convert that."
)
_OTHER_GRAPH = (
    "This state was saved from another converted graph, so its scales do not fit. Nothing was "
    "loaded. Prepare and convert the same model, with the same quantizer and options{}."
)
_PART = (
    "This state has the scales of another calibration, but not all the weights that they belong "
    "to: {} is missing, has another shape, or comes from a third model. Nothing was loaded. Load "
    "all of this module's quantized weights, or none."
)

State: TypeAlias = Mapping[str, Any]
# By digest, for each op: its scale, its zero point, its observer's number, and `_follows_a_no_op`.
Scales: TypeAlias = dict[str, list[list[Any]]]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _ops_by_tensor(model: GraphModule) -> dict[str, list[Node]]:
    """Return the ops with per-tensor scales, by a digest of their tensor and its type."""
    found = defaultdict(list)
    for number, graph in enumerate(ops.graphs_of(model)):
        index, digests = GraphIndex(graph), dict[Node, str]()
        for at, node in enumerate(index.nodes):
            name, operands = ops.plain_name(node), node.all_input_nodes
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
            if node.target in _PER_TENSOR:
                found[_digest([digests[node], node.args[3:6]])[:16]].append(node)
    return found


def observer_names(prepared: GraphModule) -> dict[str, str]:
    """Map each name of an observer to its first name. A shared one has a name for each call."""
    first: dict[int, str] = {}
    modules = prepared.named_modules(remove_duplicate=False)
    return {name: first.setdefault(id(x), name) for name, x in modules if is_observer(x)}


def _observer_numbers(nodes: list[Node], names: Mapping[str, str]) -> list[int]:
    """Number the observers that these ops were made of, in the order of their first ops."""
    origins = [next(iter(x.meta.get(FROM_NODE_KEY, ())), None) for x in nodes]
    observers = [names.get(getattr(origin, "target", "")) for origin in origins]
    numbers = {name: at for at, name in enumerate(dict.fromkeys(observers))}
    return [numbers[name] for name in observers]


def _follows_a_no_op(node: Node) -> bool:
    """Whether it quantizes the result of a view such as `x[:]`, which only some exports have."""
    while (ops.is_quantize(node) or ops.is_dequantize(node)) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return ops.only_rearranges(node) and is_whole(node, (node.all_input_nodes[0], node))


def _scales_of(model: GraphModule, names: Mapping[str, str]) -> Scales:
    scales: Scales = {}
    for key, nodes in _ops_by_tensor(model).items():
        numbered = zip(nodes, _observer_numbers(nodes, names), strict=True)
        scales[key] = [[*x.args[1:3], number, _follows_a_no_op(x)] for x, number in numbered]
    return scales


def _paired(
    nodes: list[Node], entries: list[list[Any]], names: Mapping[str, str]
) -> dict[Node, list[Any]] | None:
    """Pair one tensor's ops with its saved entries: observer by observer, or else op by op.

    Release 0.6 saved no observers' numbers, so there only their values tell them apart.
    """
    numbers = _observer_numbers(nodes, names)
    by_observer = [list(x) for x in dict.fromkeys(tuple(entry[:3]) for entry in entries)]
    # Two exports may call one observer a different number of times. So pair the observers if they
    # are equally many, and otherwise accept a single scale for all ops.
    if len(by_observer) == len(set(numbers)):
        entries = [by_observer[number] for number in numbers]
    elif nodes and len({tuple(x[:2]) for x in entries}) == 1:
        entries = entries[:1] * len(nodes)
    if len(nodes) != len(entries):
        return None
    return {node: entry[:2] for node, entry in zip(nodes, entries, strict=True)}


def _matched(model: GraphModule, names: Mapping[str, str], saved: Scales) -> dict[Node, list[Any]]:
    """Find each op's saved scale and zero point, or raise if the state is of another graph."""
    own, matched = _ops_by_tensor(model), dict[Node, list[Any]]()
    for key in own.keys() | saved.keys():
        nodes, entries = own.get(key, []), saved.get(key, [])
        if (paired := _paired(nodes, entries, names)) is None:
            # Try without the ops behind no-op views. Each then repeats the scale before it.
            needed = [node for node in nodes if node is nodes[0] or not _follows_a_no_op(node)]
            entries = entries[:1] + [x for x in entries[1:] if not any(x[3:])]
            paired = _paired(needed, entries, names)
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
    scaled = [node for node in nodes if node.target in _PER_TENSOR]
    in_order = [(describe(x.all_input_nodes[0]), describe(x), x.args[3:]) for x in scaled]
    if saved["graph"] != _digest([in_order, sorted(filter(None, map(describe, nodes)))]):
        raise RuntimeError(_OTHER_GRAPH.format(", the same export, and Options(layout='0.5')"))
    return dict(zip((x for x in scaled if x.graph is model.graph), saved["qparams"], strict=True))


def _weights(model: GraphModule, own: State) -> list[str]:
    """Return the keys that carry the scales: the quantized tensors', or all if there are none."""
    rounded = {
        str(node.target)
        for node in model.graph.find_nodes(op="get_attr")
        if any(ops.is_quantize(user) or ops.is_dequantize(user) for user in node.users)
    }
    return [key for key in own if key in rounded] or list(own)


def _has_scales(model: GraphModule) -> bool:
    return any(x.target in _PER_TENSOR for graph in ops.graphs_of(model) for x in graph.graph.nodes)


def lacks_scales(model: GraphModule, state: State, metadata: Mapping[str, Any]) -> bool:
    """Whether the model has per-tensor scales, and the state brings none."""
    brings = metadata.keys() & {_KEY, _KEY_OF_0_5} or any(hasattr(x, _KEY) for x in state.values())
    return _has_scales(model) and not brings


def _save(
    names: Mapping[str, str],
    model: GraphModule,
    state: State,
    prefix: str,
    metadata: dict[str, object],
) -> None:
    """Add the scales to a `state_dict` that is being made: to its metadata and to its weights."""
    if scales := _scales_of(model, names):
        metadata[_KEY] = scales
        own = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
        live = set(map(id, (*model.parameters(), *model.buffers())))  # as with `keep_vars`
        for tensor in map(own.get, _weights(model, own)):
            if isinstance(tensor, torch.Tensor) and id(tensor) not in live:
                setattr(tensor, _KEY, scales)


def _set_scales(model: GraphModule, matched: dict[Node, list[Any]]) -> None:
    for node, qparams in matched.items():
        node.args = (node.args[0], *qparams, *node.args[3:])
    for graph in ops.graphs_of(model):
        graph.recompile()


def _load(
    names: Mapping[str, str],
    model: GraphModule,
    state: State,
    prefix: str,
    metadata: Mapping[str, Any],
    *_: object,
) -> None:
    """Set the model's scales to those of a `state_dict` that is about to be loaded.

    It raises before any change if the scales would end up with other weights than their own.
    """
    own = model.state_dict(keep_vars=True)
    given = {key: state[prefix + key] for key in own if prefix + key in state}
    weights = _weights(model, own)
    if weights and given.keys().isdisjoint(weights):
        return
    # Look for the scales on the weights first, then in the metadata, and then in the layout of
    # release 0.5.
    carried = [getattr(given.get(key), _KEY, None) for key in weights]
    saved = next(filter(None, carried), metadata.get(_KEY))
    if saved:
        matched = _matched(model, names, saved)
    elif _KEY_OF_0_5 in metadata:
        matched = _matched_as_in_0_5(model, metadata[_KEY_OF_0_5])
    else:
        return Problem("scales-missing", _MISSING).warn()
    # If the scales are the model's own already, any part of the weights may be loaded.
    if all(list(node.args[1:3]) == qparams for node, qparams in matched.items()):
        # After `own = model.state_dict(); own.update(other)`, the metadata is still the model's.
        if saved and any(key in given and not x for key, x in zip(weights, carried, strict=True)):
            Problem("scales-missing", _MISSING).warn()
        if all(x in (None, saved) for x in carried):
            return
    # torch would load the tensors that it can, and only then complain of the others.
    unfit = [
        key
        for key, x in zip(weights, carried, strict=True)
        if key not in given or x not in (None, saved)
    ]
    unfit += [key for key, x in given.items() if getattr(x, "shape", None) != own[key].shape]
    if unfit:
        raise RuntimeError(_PART.format(prefix + unfit[0]))
    _set_scales(model, matched)


def _load_into_body(
    model: GraphModule, state: State, prefix: str, metadata: Mapping[str, Any], *_: object
) -> None:
    """Load a loop body's scales as release 0.5 saved them. Now they go with the whole model's."""
    if _KEY_OF_0_5 in metadata:
        _set_scales(model, _matched_as_in_0_5(model, metadata[_KEY_OF_0_5]))


def save_scales_with_the_state(
    model: GraphModule, names: Mapping[str, str], is_loop_body: bool
) -> None:
    """Add the hooks that save and load the scales. `names` is from `observer_names`."""
    if _has_scales(model) and is_loop_body:
        add_state_hooks(model, None, _load_into_body)
    elif _has_scales(model):
        add_state_hooks(model, partial(_save, names), partial(_load, names))
