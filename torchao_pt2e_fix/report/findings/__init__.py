"""Collect the findings: what `prepare` warned of, and what it does quietly because stock does.

`ranges.py` has the findings about calibrated ranges, and `losses.py` those about sharing one.
"""

from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from ...calibrating.feeder import find_observers_without_data
from ...calibrating.floors import Floors
from ...compat.flow import loop_bodies, prepared_for_qat
from ...compat.names import (
    DerivedQuantizationSpec,
    FixedQParamsQuantizationSpec,
    QuantizationSpec,
)
from ...graph import ops
from ...graph.index import GraphIndex
from ...norms.fold_qat import UNFOLDABLE
from ...norms.fused import find_unfoldable
from ...norms.modes import ops_in_train_mode
from ...observing.checks import find_doubtful_specs
from ...observing.copying import holds_nodes
from ...observing.derived_scales import derived_scale
from ...observing.keep_float import KEPT_FLOAT
from ...observing.notices import find_lack_of_annotations, find_notices, find_unannotated_references
from ...observing.records import recorded_backend, recorded_problems
from ...problems import AnnotationError, Problem, merged
from ...sharing.annotations import COMPARED_FIELDS, Spec, unwrap
from ...sharing.implicit import allows_sharing
from ...sites import EdgeOrNode, Site, tensor_of
from ..prepared_graph import PreparedGraph
from ..records import Noise
from ..simulating.probing import Ranges
from ..weights import find_grown_constants
from .ranges import find_masks, find_scales_at_eps


def _observer_class(spec: Spec) -> str | None:
    if isinstance(spec, QuantizationSpec):
        outer, keywords = unwrap(spec.observer_or_fake_quant_ctr)
        inner = unwrap(keywords.get("observer"))[0]
        return "/".join(getattr(c, "__name__", repr(c)) for c in (outer, inner) if c is not None)
    if isinstance(spec, FixedQParamsQuantizationSpec):
        return "FixedQParamsObserver"
    return "a derived observer" if isinstance(spec, DerivedQuantizationSpec) else None


def _unlike_observers(prepared: PreparedGraph) -> Iterator[Problem]:
    grouping = prepared.grouping
    written = prepared.resolution.written
    # An observer that is given the graph ties scales on purpose, as Qualcomm's for cat does.
    deliberate = {
        group for site, group in grouping.group_of.items() if holds_nodes(written.get(site))
    }
    for site, group in grouping.group_of.items():
        first, asked = (_observer_class(written.get(x)) for x in (grouping.owners[group], site))
        if first and asked not in (None, first) and group not in deliberate:
            message = (
                f"This site asks for {asked}, but shares the {first} of an earlier site, "
                "so the order of statements decides. Options(exact=True) keeps them apart."
            )
            yield Problem.at("unlike-observers", message, site)


def _undone_opt_outs(prepared: PreparedGraph) -> Iterator[Problem]:
    message = (
        "This op sets allow_implicit_sharing=False, but another consumer of the tensor links to "
        "it all the same. Options(exact=True) respects the opt-out."
    )
    for implicit in prepared.grouping.implicit_links():
        for site in implicit.offered:
            if isinstance(site, tuple) and not allows_sharing(site):
                yield Problem.at("opt-out-undone", message, site)


def _near_equal_specs(prepared: PreparedGraph) -> Iterator[Problem]:
    first: dict[object, EdgeOrNode] = {}
    for raw in prepared.grouping.group_of:
        spec = prepared.resolution.specs.get(raw)
        if isinstance(spec, QuantizationSpec) and raw in prepared.observed:
            other = first.setdefault((tensor_of(raw), spec.dtype, spec.is_dynamic), raw)
            gaps = []
            for name in COMPARED_FIELDS:
                theirs = getattr(prepared.resolution.specs[other], name, None)
                own = getattr(spec, name, None)
                if theirs != own:
                    gaps.append(f"{name} ({theirs} and {own})")
            if gaps and prepared.observers[other] is not prepared.observers[raw]:
                message = (
                    f"Two specs on one tensor differ only in {', '.join(gaps)}. That costs a "
                    "second observer and a requantization. Make them equal if that is not meant."
                )
                yield Problem.at("near-equal-specs", message, raw)


def _is_a_learned_matrix(operand: Node, index: GraphIndex) -> bool:
    while (operand := index.tensor(operand)).all_input_nodes and ops.only_rearranges(operand):
        operand = operand.all_input_nodes[0]
    value = ops.attribute(operand) if operand.op == "get_attr" else None
    return isinstance(value, torch.nn.Parameter) and value.ndim > 1


def _in_float(node: Node, index: GraphIndex) -> bool:
    """Whether the node is a layer whose weight has no observer, though the user did not ask so.

    A layer is any op that mixes entries by a learned matrix.
    """
    weights = ops.weights_of(node)
    if not weights and ops.name_of(node) and "norm" not in ops.name_of(node):
        matrices = [x for x in node.all_input_nodes if _is_a_learned_matrix(x, index)]
        has_an_input = any(
            x not in matrices and index.carries_floats(x) for x in node.all_input_nodes
        )
        if matrices and has_an_input and not (ops.is_pointwise(node) or ops.moves_entries(node)):
            weights = matrices
    is_rounded = any(x in index.behind for x in weights)
    return bool(weights) and not is_rounded and KEPT_FLOAT not in node.meta


def _broken_derived_specs(index: GraphIndex) -> Iterator[Problem]:
    for call, observer in index.observer_at.items():
        try:
            derived_scale(observer, index.tensor(call))
        except AnnotationError as error:
            yield Problem.at(
                "doubtful-spec", str(error), (index.tensor(call), min(call.users, default=call))
            )


def _prepared_bodies(model: GraphModule) -> list[str]:
    return [] if prepared_for_qat(model) else loop_bodies(model)


def _left_in_float(prepared: PreparedGraph) -> Iterator[Problem]:
    model = prepared.model
    message = "This layer stays in float: its weight has no observer."
    for node in prepared.index.nodes:
        if _in_float(node, prepared.index):
            yield Problem.at("left-in-float", f"{message} Check the quantizer's config.", node)
    bodies = _prepared_bodies(model)
    apart = "A loop body is prepared on its own, and counts only in the output's dB."
    for name in bodies:
        advice = f"explain(prepared.get_submodule({name!r}))"
        yield Problem("loop-body", f"{apart} See {advice}.")
    message += (
        " It is in a subgraph, such as a cond branch or a no_grad region, which torchao does not "
        "visit. Move it out, or export under torch.no_grad()."
    )
    for path, module in model.named_modules():
        if path and isinstance(module, GraphModule) and path.split(".")[0] not in bodies:
            index = GraphIndex(module)
            for node in index.nodes:
                if _in_float(node, index):
                    yield Problem("left-in-float", message, (Site.of(node, f"{path}."),))


def _unfoldable_norms(model: GraphModule) -> Iterator[Problem]:
    if prepared_for_qat(model):
        for norm in find_unfoldable(model):
            yield Problem.at("norm-left", UNFOLDABLE, norm)


def _in_train_mode(prepared: PreparedGraph) -> Iterator[Problem]:
    message = (
        "This op was exported in train mode, so the converted model is random, or depends on the "
        "rest of its batch. Call model.eval() before you export."
    )
    if not prepared_for_qat(prepared.model) and (found := ops_in_train_mode(prepared.model)):
        yield Problem.at("train-mode", message, *found)


def find_findings(
    prepared: PreparedGraph, ranges: Ranges, floors: Floors | None, noise: list[Noise] | None
) -> list[Problem]:
    """One finding for each message, with all of its places. With no inputs, `floors` is None."""
    # A pickled model has lost its annotations, but its observers show that it had some.
    lack = find_lack_of_annotations(prepared.model, recorded_backend(prepared.model))
    if prepared.observers and not prepared.resolution.written:
        lack = []
    judged = prepared.grouping, prepared.observers, prepared.index
    return merged(
        [
            *(lack if lack and not prepared.options.keep_float else ()),
            *find_observers_without_data(prepared.model),
            *_in_train_mode(prepared),
            *recorded_problems(prepared.model),
            *_unfoldable_norms(prepared.model),
            *find_unannotated_references(prepared.annotations),
            *find_masks(prepared, ranges, floors),
            *find_scales_at_eps(prepared, noise),
            *find_notices(*judged),
            *find_doubtful_specs(*judged),
            *_broken_derived_specs(prepared.index),
            *_unlike_observers(prepared),
            *_undone_opt_outs(prepared),
            *_near_equal_specs(prepared),
            *_left_in_float(prepared),
            *find_grown_constants(prepared.index),
        ]
    )
