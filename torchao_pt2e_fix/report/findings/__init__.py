"""What deserves a look: what `prepare` warned of, and what it does quietly because stock does.

`ranges.py` has the findings about calibrated ranges, and `losses.py` those about sharing one.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import GraphModule, Node

from ...calibrating.floors import Floors
from ...calibrating.no_data import find_observers_without_data
from ...compat.flow import loop_bodies, prepared_for_qat
from ...compat.names import (
    DerivedQuantizationSpec,
    FixedQParamsQuantizationSpec,
    QuantizationSpec,
)
from ...graph.index import GraphIndex
from ...graph.ops import weights_of
from ...norms.modes import ops_in_train_mode
from ...observing.checks import find_doubtful_specs
from ...observing.keep_float import KEPT_FLOAT
from ...observing.notices import find_notices
from ...observing.records import recorded_problems
from ...problems import Problem, merged
from ...sharing.annotations import Spec
from ...sharing.implicit import allows_sharing
from ...sharing.specs import COMPARED_FIELDS, unwrap
from ...sites import EdgeOrNode, Site, tensor_of
from ..prepared_graph import PreparedGraph
from ..records import Noise
from ..running.probing import Ranges
from .ranges import find_floored_scales, find_masks, find_overflows


def _observer_class(spec: Spec) -> str | None:
    if isinstance(spec, QuantizationSpec):
        outer, keywords = unwrap(spec.observer_or_fake_quant_ctr)
        inner = unwrap(keywords.get("observer"))[0]
        return "/".join(getattr(c, "__name__", repr(c)) for c in (outer, inner) if c is not None)
    if isinstance(spec, FixedQParamsQuantizationSpec):
        return "FixedQParamsObserver"
    return "a derived observer" if isinstance(spec, DerivedQuantizationSpec) else None


def _unlike_observers(prepared: PreparedGraph) -> Iterator[Problem]:
    grouping, written = prepared.grouping, prepared.resolution.written
    for site, group in grouping.group_of.items():
        first, asked = (_observer_class(written.get(x)) for x in (grouping.owners[group], site))
        if first and asked not in (None, first):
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
            pair = prepared.resolution.specs[other], spec
            values = {name: [getattr(s, name, None) for s in pair] for name in COMPARED_FIELDS}
            gaps = [f"{name} ({a} and {b})" for name, (a, b) in values.items() if a != b]
            if gaps and prepared.observers[other] is not prepared.observers[raw]:
                message = (
                    f"Two specs on one tensor differ only in {', '.join(gaps)}. That costs a "
                    "second observer and a second rounding. Make them equal if that is not meant."
                )
                yield Problem.at("near-equal-specs", message, raw)


def _in_float(node: Node, index: GraphIndex) -> bool:
    weights = () if KEPT_FLOAT in node.meta else weights_of(node)
    return bool(weights) and not any(x in index.behind for x in weights)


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


def _nothing_annotated(prepared: PreparedGraph) -> Iterator[Problem]:
    annotated = prepared.observers or any(prepared.resolution.written.values())
    if not annotated and not _prepared_bodies(prepared.model):
        message = (
            "Nothing in this graph was annotated, so it stays in float. Give the quantizer a "
            "config, as with set_global, and check that it knows these ops."
        )
        yield Problem("nothing-annotated", message)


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
    judged = prepared.grouping, prepared.observers, prepared.index
    return merged(
        [
            *_nothing_annotated(prepared),
            *find_observers_without_data(prepared.model),
            *_in_train_mode(prepared),
            *recorded_problems(prepared.model),
            *find_overflows(prepared),
            *find_masks(prepared, ranges, floors),
            *find_floored_scales(prepared, noise),
            *find_notices(*judged),
            *find_doubtful_specs(*judged),
            *_unlike_observers(prepared),
            *_undone_opt_outs(prepared),
            *_near_equal_specs(prepared),
            *_left_in_float(prepared),
        ]
    )
