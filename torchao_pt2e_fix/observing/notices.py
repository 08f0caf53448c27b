"""Find the places where `prepare` guesses, corrects stock's result or ignores an annotation.

`prepare` turns these into warnings, and `explain` finds them again as findings.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch.fx import GraphModule, Node

from ..compat.backends import Backend
from ..compat.flow import loop_bodies
from ..compat.fx import is_erased
from ..compat.names import QuantizationSpec, pt2e
from ..graph import ops
from ..graph.index import GraphIndex
from ..problems import Problem
from ..sharing.annotations import SpecBySite, distinct, read_specs, unannotated_references, unwrap
from ..sharing.groups import Grouping
from ..sharing.resolution import Resolution
from ..sites import EdgeOrNode, describe, op_of, tensor_of
from .observers import Observer, axis_is_ours_to_set, stock_drops_axis

MESSAGES = {
    "ring": (
        "A ring of shared specs has no owner. Quantizers write such rings when an operand repeats. "
        "It adopts a spec nearby or that of the other activations, or else stays in float. To "
        "choose, give one of its sites a spec of its own, or pass Options(fallback_spec=...)."
    ),
    "derived-split": (
        "Derived specs on one tensor have different sources, as when a layer is called twice. "
        "Stock gives all of them the first one's scale; torchao_pt2e_fix gives each its own."
    ),
    "written-state": (
        "The model writes to this tensor, and stock's observer would make the op use a copy. "
        "torchao_pt2e_fix lets writes reach the tensor, and observes later reads after them."
    ),
    "axis-corrected": (
        "Stock drops this spec's ch_axis and quantizes along axis 0. torchao_pt2e_fix passes it on."
    ),
    "axis-ignored": (
        "The observer's channel axis is not the spec's ch_axis. Set the same axis in both, or "
        "set none in the observer's constructor."
    ),
    "output-ignored": (
        "This output spec gets no observer: the node gives no single tensor, has no "
        "meta['val'], or shares with a None spec. Annotate a tensor, such as the getitem after it."
    ),
    "edge-ignored": (
        "This input spec gets no observer: its key is not a tensor input of the op. Use the "
        "op's current arguments as the keys of input_qspec_map."
    ),
    "not-float": (
        "This integer or bool tensor has a spec, and the converted model will fail on it. Have "
        "the quantizer skip tensors that are not floating point."
    ),
}
_NO_ROUNDING = (
    "prepare_qat_pt2e got a quantizer that asks for observers and no fake quantize, so training "
    "will see no rounding. "
)
_UNANNOTATED = (
    "This shared spec names {}, which has no annotation. It shares with another site on that "
    "tensor instead, or else adopts a spec as a ring does. If you wrote the quantizer, annotate "
    "that site or name another."
)


def _reaches_elements(node: Node, observers: Mapping[EdgeOrNode, Observer]) -> bool:
    """Whether a tuple's spec takes effect after all, because its elements share its observer."""
    return all(
        user.target is operator.getitem and observers.get(user) is observers.get(node)
        for user in node.users
        if user.users or user.op == "output"
    )


def _ignored_outputs(
    specs: SpecBySite, index: GraphIndex, observers: Mapping[EdgeOrNode, Observer]
) -> Iterator[EdgeOrNode]:
    """Yield the nodes whose output spec gets no observer."""
    for node in filter(specs.__contains__, index.nodes):
        if specs[node] is None or not (
            node in index.observable
            or (node in index.not_tensors and _reaches_elements(node, observers))
        ):
            yield node


def _ignored_edges(
    resolution: Resolution, index: GraphIndex, observers: Mapping[EdgeOrNode, Observer]
) -> Iterator[EdgeOrNode]:
    """Yield the input edges whose spec gets no observer."""

    @functools.cache
    def inputs(user: Node) -> set[Node]:
        return set(map(index.tensor, user.all_input_nodes))

    @functools.cache
    def covered(user: Node) -> bool:
        return all(item in observers or (item, user) in observers for item in inputs(user))

    for edge, spec in resolution.specs.items():
        if spec is None or not isinstance(edge, tuple):
            continue
        tensor, user = edge
        if user in tensor.users or tensor in inputs(user):
            if tensor in index.not_tensors and observers.get(user) is not observers.get(edge):
                yield edge
        elif resolution.shared.get(edge) is tensor:
            continue  # It asks for no observer but the one that its key already has.
        # QAT's conv and batch norm fusion leaves erased keys behind, at no cost in observers.
        elif not (is_erased(tensor) and covered(user)):
            yield edge


def _channel_axes(
    resolution: Resolution, observers: Mapping[EdgeOrNode, Observer]
) -> Iterator[tuple[str, EdgeOrNode]]:
    """Yield the sites whose observer has another axis than stock's, or than the spec's."""
    dropped = {id(spec) for spec in resolution.distinct_specs if stock_drops_axis(spec)}
    seen = {id(None)}
    spec: QuantizationSpec
    for site, spec in resolution.specs.items():
        if id(spec) in dropped and id(observer := observers.get(site)) not in seen:
            seen.add(id(observer))
            if getattr(observer, "ch_axis", spec.ch_axis) != spec.ch_axis:
                yield "axis-ignored", site
            elif spec.ch_axis != 0 and axis_is_ours_to_set(spec):
                yield "axis-corrected", site


def _not_float(
    specs: SpecBySite, index: GraphIndex, observers: Mapping[EdgeOrNode, Observer]
) -> Iterator[EdgeOrNode]:
    """Yield one observed site for each integer or boolean tensor that has any."""
    tensors = set(index.not_float)
    writes = index.writes
    for site in specs:
        if not tensors:
            return
        if tensor_of(site) in tensors and observers.get(site) is not None:
            if site not in writes.direct and site not in writes.skipped:
                tensors.remove(tensor_of(site))
                yield site


def find_notices(
    grouping: Grouping, observers: Mapping[EdgeOrNode, Observer], index: GraphIndex
) -> list[Problem]:
    """Return one problem for each kind in `MESSAGES` that this model has."""
    resolution = grouping.resolution
    specs = grouping.resolution.specs
    found: dict[str, list[EdgeOrNode]] = defaultdict(list)
    found["ring"] += resolution.donors
    found["derived-split"] += grouping.split_by_sources()
    found["written-state"] += index.writes.blocked
    not_in_rings = {
        x: spec
        for x, spec in specs.items()
        if spec or resolution.ends.get(x) not in resolution.donors
    }
    found["output-ignored"] += _ignored_outputs(not_in_rings, index, observers)
    found["edge-ignored"] += _ignored_edges(resolution, index, observers)
    found["not-float"] += _not_float(specs, index, observers)
    for kind, site in _channel_axes(resolution, observers):
        found[kind].append(site)
    return [Problem.at(kind, MESSAGES[kind], *found[kind]) for kind in MESSAGES if found[kind]]


def find_unannotated_references(specs: SpecBySite) -> list[Problem]:
    """Describe each reference that `with_references_repaired` redirects."""
    return [
        Problem.at("unannotated-reference", _UNANNOTATED.format(describe(target)), site)
        for site, target in unannotated_references(specs).items()
    ]


def _is_channels_last(conv: Node) -> bool:
    value = conv.meta.get("val")
    return value is not None and value.is_contiguous(memory_format=torch.channels_last)


def find_lack_of_annotations(model: GraphModule, backend: Backend) -> list[Problem]:
    """Tell whether the quantizer has annotated nothing, and name the backend's usual cause.

    Cortex-M annotates a model's inputs and outputs in any case. So for a backend with a known
    cause, it is enough that no layer is annotated, or no conv.
    """
    annotated = {op_of(site) for site, spec in read_specs(model).items() if spec}
    layers = list(filter(ops.weights_of, model.graph.nodes))
    convs = [x for x in layers if ops.name_of(x) == "conv2d"]
    if backend.needs_channels_last and not annotated.isdisjoint(layers):
        if convs and annotated.isdisjoint(convs) and not any(map(_is_channels_last, convs)):
            message = (
                f"The quantizer annotated no conv, so they stay in float. {backend.export_advice}"
            )
            return [Problem.at("nothing-annotated", message, *convs)]
    lacks_layers = backend.export_advice and layers and annotated.isdisjoint(layers)
    if annotated and not lacks_layers or loop_bodies(model):
        return []
    advice = backend.export_advice or (
        "Give the quantizer a config, as with set_global, and check that it knows these ops."
    )
    message = f"The quantizer annotated no layer, so the model stays in float. {advice}"
    return [Problem.at("nothing-annotated", message, *layers)]


def find_lack_of_rounding(model: GraphModule, backend: Backend) -> list[Problem]:
    """Tell whether a quantizer that was given for QAT asks only for plain observers.

    A spec with a fixed or a derived scale names no observer, so it does not count.
    """
    classes = {
        site: unwrap(spec.observer_or_fake_quant_ctr)[0]
        for site, spec in distinct(read_specs(model))
        if isinstance(spec, QuantizationSpec)
    }
    only_observe = (
        isinstance(x, type) and issubclass(x, pt2e.ObserverBase) for x in classes.values()
    )
    if not classes or not all(only_observe):
        return []
    remedy = "This backend has no config for QAT, so use prepare_pt2e."
    if backend.supports_qat:
        remedy = "Use its config for QAT if it has one, such as is_qat=True, or use prepare_pt2e."
    return [Problem.at("no-rounding", _NO_ROUNDING + remedy, op_of(next(iter(classes))))]
