"""The one way in which we copy a model, at any stage from export to conversion.

Unlike `copy.deepcopy`, it gives the copy annotations that name its own nodes, and no hooks.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.nn import Parameter

from ..compat.fx import copy_graph
from ..compat.names import Q_ANNOTATION_KEY, is_observer
from ..compat.tensors import memory_of
from ..graph.editing import as_parameter_like
from ..graph.index import GraphIndex
from ..graph.ops import attribute
from ..sharing.annotations import Spec, redirected, unwrap

Memo: TypeAlias = dict[int, Any]  # as `copy.deepcopy` keeps it: each copy by its original's id


def metadata_of(meta: dict[str, Any]) -> dict[str, Any]:
    """Copy a node's metadata, deeply enough that a quantizer's changes do not reach back."""
    return {k: copy.copy(x) if k in (Q_ANNOTATION_KEY, "custom") else x for k, x in meta.items()}


def by_name(nodes: Mapping[str, Node], site: Any) -> Any:
    """Return the site with each of its nodes replaced by the one of that name in `nodes`."""
    return map_arg(site, lambda node: nodes.get(node.name, node))


def holds_nodes(spec: Spec) -> bool:
    """Whether a node or a graph is bound to the spec's observer, as with Qualcomm's for cat."""
    bound = unwrap(getattr(spec, "observer_or_fake_quant_ctr", None))[1]
    return any(isinstance(x, Node | Graph) for x in bound.values())


def copy_metadata(source: Graph, target: Graph, memo: Memo) -> None:
    """Give each node of `target` the metadata of its namesake, with annotations to match."""
    twins = {node.name: node for node in target.nodes}
    memo |= {id(node): twins[node.name] for node in source.nodes} | {id(source): target}

    def own(spec: Spec) -> Spec:
        if holds_nodes(spec):
            return copy.deepcopy(spec, memo)
        return memo.setdefault(id(spec), redirected(spec, partial(by_name, twins)))

    for node in source.nodes:
        meta = twins[node.name].meta = metadata_of(node.meta)
        if "custom" in meta:
            meta["custom"] = copy.deepcopy(meta["custom"], memo)
        if (annotation := meta.get(Q_ANNOTATION_KEY)) is not None:
            inputs = annotation.input_qspec_map.items()
            annotation.input_qspec_map = {by_name(twins, key): own(spec) for key, spec in inputs}
            annotation.output_qspec = own(annotation.output_qspec)


def adopt_annotations(model: GraphModule) -> None:
    """Make the annotations name the model's own nodes, if they name those of another graph.

    `copy.deepcopy` leaves them so, and torchao's convert then looks for its ops in the original.
    """
    nodes = {node.name: node for node in model.graph.nodes}
    for node in nodes.values():
        annotation = node.meta.get(Q_ANNOTATION_KEY)
        inputs = getattr(annotation, "input_qspec_map", None) or {}
        if any(isinstance(key, Node) and key.graph is not model.graph for key in inputs):
            node.meta = metadata_of(node.meta)
            own = {by_name(nodes, key): spec for key, spec in inputs.items()}
            node.meta[Q_ANNOTATION_KEY].input_qspec_map = own


@torch.inference_mode(False)
def copy_model(
    model: GraphModule,
    shares_weights: bool = False,
    copy_observer: Callable[[torch.nn.Module, Memo], object] = copy.deepcopy,
) -> GraphModule:
    """Copy a model, with its subgraphs and its observers.

    With `shares_weights`, the parameters that the model never writes to keep their memory.
    """
    graph = copy_graph(model.graph, {})
    memo = Memo()
    parts = dict[str, object]()
    copy_metadata(model.graph, graph, memo)
    bases = (storage.base for storage in GraphIndex(model).storages)
    written = {memory_of(attribute(x)) for x in bases if x.op == "get_attr"}
    # Copy each module and tensor that the graph names. A subgraph recurses only as deep as it is
    # nested.
    for node in (x for x in model.graph.nodes if x.op in ("get_attr", "call_module")):
        if id(part := attribute(node)) in memo:  # One tensor or observer can have several names.
            part = memo[id(part)]
        elif isinstance(part, GraphModule):
            part = copy_model(part, shares_weights, copy_observer)
        elif is_observer(part):
            part = copy_observer(part, memo)
        elif isinstance(part, torch.Tensor) and part.is_inference():  # It could not be written to.
            part = as_parameter_like(part, part.detach().clone())
        elif shares_weights and isinstance(part, Parameter) and memory_of(part) not in written:
            part = Parameter(part.detach(), part.requires_grad)
        else:
            part = copy.deepcopy(part.detach() if getattr(part, "grad_fn", None) else part, memo)
        parts[str(node.target)] = memo[id(attribute(node))] = part
    duplicate = GraphModule(parts, graph)
    duplicate.meta.update(model.meta)
    return duplicate
