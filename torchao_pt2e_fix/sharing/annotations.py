"""Read the annotations off a graph, compare their specs, and refuse those that are malformed."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch.fx import Graph, GraphModule, Node

from ..compat.fx import is_erased
from ..compat.names import (
    Q_ANNOTATION_KEY,
    DerivedQuantizationSpec,
    PartialWrapper,
    QuantizationSpecBase,
    SharedQuantizationSpec,
)
from ..problems import AnnotationError
from ..sites import EdgeOrNode, describe, op_of, site_name, tensor_of

Spec: TypeAlias = QuantizationSpecBase | None
SpecBySite: TypeAlias = dict[EdgeOrNode, Spec]
COMPARED_FIELDS = (
    *("dtype", "is_dynamic", "quant_min", "quant_max"),
    *("qscheme", "ch_axis", "scale", "zero_point"),
)


def is_annotated(node: Node) -> bool:
    return node.meta.get(Q_ANNOTATION_KEY) is not None


def read_specs(model: GraphModule) -> SpecBySite:
    """Every annotated site with its spec as written, in the order of the ordering map."""
    specs: SpecBySite = {}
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


def sources(spec: Spec) -> Sequence[EdgeOrNode]:
    """The sites that a derived spec gets its scale from."""
    return spec.derived_from if isinstance(spec, DerivedQuantizationSpec) else ()


def references(spec: Spec) -> Sequence[EdgeOrNode]:
    """The sites that a shared or derived spec names."""
    return [spec.edge_or_node] if isinstance(spec, SharedQuantizationSpec) else sources(spec)


def redirected(spec: Spec, move: Callable[[EdgeOrNode], EdgeOrNode]) -> Spec:
    """Return a spec like this one that names `move(site)` wherever this one names a site."""
    if isinstance(spec, SharedQuantizationSpec):
        return SharedQuantizationSpec(move(spec.edge_or_node))
    if isinstance(spec, DerivedQuantizationSpec):
        return dataclasses.replace(spec, derived_from=list(map(move, spec.derived_from)))
    return spec


def distinct(specs: SpecBySite) -> Iterable[tuple[EdgeOrNode, Spec]]:
    """Return each spec object once, with one of its sites. Quantizers put one on many sites."""
    return {id(item[1]): item for item in specs.items()}.values()


def _check_reference(site: EdgeOrNode, target: EdgeOrNode, graph: Graph) -> None:
    nodes = target if isinstance(target, tuple) and len(target) == 2 else (target,)
    for node in nodes:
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


def check_classes(specs: SpecBySite) -> None:
    """Raise unless each value is a spec."""
    for site, spec in distinct(specs):
        if spec is not None and not isinstance(spec, QuantizationSpecBase):
            raise AnnotationError(
                f"{describe(site)} is annotated with {spec!r}, a {type(spec).__module__}."
                f"{type(spec).__name__}, which is no spec. Use None or a spec class from "
                "torchao.quantization.pt2e.quantizer."
            )


def check_references(specs: SpecBySite, graph: Graph) -> None:
    """Raise unless each reference names nodes of `graph`."""
    for site, spec in distinct(specs):
        if not isinstance(sources(spec), list | tuple):
            raise AnnotationError(
                f"The derived_from of {describe(site)} is {sources(spec)!r}. "
                "Make it a list of sites."
            )
        for target in references(spec):
            _check_reference(site, target, graph)


def _why_unknown(target: EdgeOrNode) -> str:
    if isinstance(target, tuple) and target[0] in getattr(target[-1], "users", ()):
        edge = site_name(target[::-1])
        return f"is reversed. An edge is (producer, consumer), so write {edge}"
    return "has no annotation. Annotate it, or refer to a site that has a spec"


def check_sites(specs: SpecBySite) -> None:
    """Raise unless each key is a site, and each reference is a key."""
    for site in specs:
        if isinstance(site, tuple) and not isinstance(site[0], Node):
            raise AnnotationError(
                f"The input_qspec_map of {describe(site[1])} has the key {site[0]!r}, "
                "which is not a Node. Have the quantizer skip scalar operands, or make "
                "the scalar a tensor in the model."
            )
    for site, spec in distinct(specs):
        for target in references(spec):
            if target not in specs:
                raise AnnotationError(
                    f"The spec of {describe(site)} refers to {describe(target)}, which "
                    f"{_why_unknown(target)}."
                )


def unannotated_references(specs: SpecBySite) -> dict[EdgeOrNode, EdgeOrNode]:
    """Map each site whose shared spec names a real site with no annotation, to that site."""
    found = {}
    for site, spec in specs.items():
        if isinstance(spec, SharedQuantizationSpec) and spec.edge_or_node not in specs:
            target = spec.edge_or_node
            if isinstance(target, Node) or op_of(target) in tensor_of(target).users:
                found[site] = target
    return found


def with_references_repaired(specs: SpecBySite) -> SpecBySite:
    """Redirect the shared specs that name a site with no annotation.

    They share with the first site on the same tensor that has a spec of its own. If there is none,
    they share with the first of themselves. That makes a ring, which adopts a spec nearby.
    """
    if not (references := unannotated_references(specs)):
        return specs
    stand_ins: dict[Node, EdgeOrNode] = {}
    for site, spec in specs.items():
        if spec and not isinstance(spec, SharedQuantizationSpec):
            stand_ins.setdefault(tensor_of(site), site)
    return specs | {
        site: SharedQuantizationSpec(stand_ins.setdefault(tensor_of(target), site))
        for site, target in references.items()
    }


def checked_specs(model: GraphModule) -> SpecBySite:
    """Read the specs, repair the references that can be repaired, and raise on the others."""
    specs = read_specs(model)
    check_references(specs, model.graph)
    check_sites(specs := with_references_repaired(specs))
    return specs


def unwrap(constructor: object) -> tuple[object, dict[str, object]]:
    """The class behind any number of `with_args`, and the keywords bound to it."""
    keywords: dict[str, object] = {}
    while isinstance(constructor, PartialWrapper):
        keywords = {**constructor.p.keywords, **keywords}
        constructor = constructor.p.func
    return constructor, keywords


def fields_key(spec: Spec) -> Hashable:
    """Return a key that is equal for specs that agree on the fields that implicit links compare."""
    values = [getattr(spec, name, ...) for name in COMPARED_FIELDS]
    # A tensor compares by value but hashes by identity, and a list has no hash.
    values = [v.tolist() if hasattr(v, "tolist") else v for v in values]
    return tuple(v if isinstance(v, Hashable) else repr(v) for v in values)


def _value_key(value: object) -> Hashable:
    if isinstance(value, PartialWrapper):
        target, keywords = unwrap(value)
        keywords |= value.callable_args
        bound = frozenset((name, _value_key(item)) for name, item in keywords.items())
        return (target, bound) if bound else target
    if isinstance(value, torch.Tensor):
        return repr(value.tolist())
    return value if isinstance(value, Hashable) else repr(value)


def constructor_key(spec: Spec) -> Hashable:
    """Return a key that is equal for specs whose observers are built alike.

    That holds even if their constructors come from two calls of `with_args`.
    """
    if isinstance(spec, DerivedQuantizationSpec):
        return _value_key(spec.derive_qparams_fn)
    return _value_key(getattr(spec, "observer_or_fake_quant_ctr", None))
