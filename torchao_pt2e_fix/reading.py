"""Read the annotations off a graph, and refuse those that are malformed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ._compat import (
    Q_ANNOTATION_KEY,
    DerivedQuantizationSpec,
    EdgeOrNode,
    QuantizationSpecBase,
    is_erased,
)
from .errors import AnnotationError, RefusedError, describe
from .sharing import _check_sites, _distinct, _references

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def is_annotated(node: Node) -> bool:
    return node.meta.get(Q_ANNOTATION_KEY) is not None


def _get_edge_or_node_to_qspec(model: GraphModule) -> dict[EdgeOrNode, Any]:
    """Every annotated site with its spec as written, in the order of the ordering map."""
    specs: dict[EdgeOrNode, Any] = {}
    for node in model.graph.nodes:
        annotation = node.meta.get(Q_ANNOTATION_KEY)
        if annotation is None:
            continue
        inputs = getattr(annotation, "input_qspec_map", None)
        if not isinstance(inputs, Mapping) or not hasattr(annotation, "output_qspec"):
            raise AnnotationError(
                f"The annotation of {describe(node)} is {annotation!r}. It must be a "
                "QuantizationAnnotation whose input_qspec_map is a dict."
            )
        for producer, spec in inputs.items():
            specs[producer, node] = spec
        if annotation.output_qspec is not None:
            specs[node] = annotation.output_qspec
    return specs


def _check_reference(site: EdgeOrNode, target: Any, graph: Graph) -> None:
    for node in target if isinstance(target, tuple) and len(target) == 2 else (target,):
        if not isinstance(node, Node):
            problem = "is no site. Refer to a Node, or to a (producer, consumer) tuple of Nodes"
        elif is_erased(node):
            problem = (
                f"is gone: {node.name} was erased from the graph. Rewrite the graph before "
                "annotating it, in transform_for_annotation"
            )
        elif node.graph is not graph:
            problem = (
                f"is not here: {node.name} belongs to another graph. Copying a graph does not "
                "update its annotations, so copy first and annotate the copy"
            )
        else:
            continue
        raise AnnotationError(
            f"The spec of {describe(site)} refers to {describe(target)}, which {problem}."
        )


def check_specs(specs: dict[EdgeOrNode, Any], graph: Graph) -> None:
    """Raise unless each key is a site, each value a spec, and each reference a site of `graph`."""
    for site, spec in _distinct(specs):
        if spec is not None and not isinstance(spec, QuantizationSpecBase):
            raise AnnotationError(
                f"{describe(site)} is annotated with {spec!r}, a {type(spec).__module__}."
                f"{type(spec).__name__}, which is no spec. Use None or a spec class from "
                "torchao.quantization.pt2e.quantizer."
            )
        if isinstance(spec, DerivedQuantizationSpec) and not isinstance(
            spec.derived_from, list | tuple
        ):
            raise AnnotationError(
                f"The derived_from of {describe(site)} is {spec.derived_from!r}. "
                "Make it a list of sites."
            )
        for target in _references(spec):
            _check_reference(site, target, graph)
    _check_sites(specs)


def _is_size(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else (value,)
    return all(isinstance(item, _NUMBERS) for item in items)


def check_keywords(nodes: list[Node]) -> None:
    """Refuse a tensor that an annotated op takes by keyword: it would stay in float."""
    for node in nodes:
        for keyword, value in node.kwargs.items() if node.kwargs and is_annotated(node) else ():
            passed: list[Node] = []
            map_arg(value, passed.append)
            for producer in passed:
                if not _is_size(producer.meta.get("val")):
                    raise RefusedError(
                        f"{describe(node)} is annotated and takes the tensor {producer.name} as "
                        f"the keyword argument '{keyword}', where it cannot be observed. Pass it "
                        "by position, or leave this op unannotated."
                    )
