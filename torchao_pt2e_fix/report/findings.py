"""What `prepare` warned about, and what it does quietly because stock does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from .. import _compat
from .._compat import DerivedQuantizationSpec, FixedQParamsQuantizationSpec, QuantizationSpec
from ..aliasing.ops import name_of
from ..observing.checks import find_doubts
from ..observing.graph_index import GraphIndex
from ..observing.keep_float import KEPT_FLOAT
from ..observing.notices import MESSAGES, find_notices
from ..observing.records import Remark, recorded_remarks
from ..sharing.implicit import allows_sharing
from ..sharing.sites import tensor_of
from ..sharing.specs import COMPARED_FIELDS, unwrap
from .grid import Range, calibrated_range
from .records import Finding, Site
from .survey import Survey

_MASK = 1e8  # Models mask with -1e9 or with the least float. No activation comes near.
WEIGHTED_OPS = {
    *("linear", "convolution", "conv1d", "conv2d", "conv3d"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}


def _warnings(survey: Survey) -> Iterator[Remark]:
    for kind, sites in find_notices(survey.grouping, survey.observers, survey.index).items():
        yield from (Remark(kind, MESSAGES[kind], Site.of(site)) for site in sites)
    for doubt in find_doubts(survey.grouping, survey.observers, survey.index):
        yield Remark("doubtful-spec", f"This spec {doubt.problem}", Site.of(doubt.site))


def _masks(survey: Survey, ranges: dict[str, Range | None]) -> Iterator[Remark]:
    message = (
        "A tensor of this group reaches a value like a mask's finfo.min, so the scale is huge "
        "and every ordinary value rounds to zero. Mask with a small value such as -100, or "
        "keep these ops in float."
    )
    owners, spans = survey.grouping.owners, defaultdict[Any, list[float]](list)
    for site, group in survey.grouping.group_of.items():
        spans[owners[group]] += ranges.get(tensor_of(site).name) or ()
    for owner in owners.values():
        ends = (*spans[owner], *(calibrated_range(survey.observers[owner]) or ()))
        if any(_MASK <= abs(end) < math.inf for end in ends):
            yield Remark("mask-range", message, Site.of(owner))


def _observer_class(spec: Any) -> str | None:
    if isinstance(spec, QuantizationSpec):
        outer, keywords = unwrap(spec.observer_or_fake_quant_ctr)
        inner = unwrap(keywords.get("observer"))[0]
        return "/".join(getattr(c, "__name__", repr(c)) for c in (outer, inner) if c is not None)
    if isinstance(spec, FixedQParamsQuantizationSpec):
        return "FixedQParamsObserver"
    return "a derived observer" if isinstance(spec, DerivedQuantizationSpec) else None


def _unlike_observers(survey: Survey) -> Iterator[Remark]:
    grouping, written = survey.grouping, survey.resolution.written
    for site, group in grouping.group_of.items():
        first, asked = (_observer_class(written.get(x)) for x in (grouping.owners[group], site))
        if first and asked not in (None, first):
            message = (
                f"This site asks for {asked}, but shares the {first} of an earlier site, "
                "so the order of statements decides. Options(exact=True) keeps them apart."
            )
            yield Remark("unlike-observers", message, Site.of(site))


def _undone_opt_outs(survey: Survey) -> Iterator[Remark]:
    message = (
        "This op sets allow_implicit_sharing=False, but another consumer of the tensor links to "
        "it all the same. Options(exact=True) respects the opt-out."
    )
    for crowd in survey.grouping.crowds():
        for site in crowd.offered:
            if isinstance(site, tuple) and not allows_sharing(site):
                yield Remark("opt-out-undone", message, Site.of(site))


def _near_equal_specs(survey: Survey) -> Iterator[Remark]:
    first: dict[Any, Any] = {}
    for raw in survey.grouping.group_of:
        spec = survey.resolution.specs.get(raw)
        if isinstance(spec, QuantizationSpec) and raw in survey.observed:
            other = first.setdefault((tensor_of(raw), spec.dtype, spec.is_dynamic), raw)
            pair = survey.resolution.specs[other], spec
            values = {name: [getattr(s, name, None) for s in pair] for name in COMPARED_FIELDS}
            gaps = [f"{name} ({a} and {b})" for name, (a, b) in values.items() if a != b]
            if gaps and survey.observers[other] is not survey.observers[raw]:
                message = (
                    f"Two specs on one tensor differ only in {', '.join(gaps)}. That costs a "
                    "second observer and a second rounding. Make them equal if that is not meant."
                )
                yield Remark("near-equal-specs", message, Site.of(raw))


def _in_float(node: Node, index: GraphIndex) -> bool:
    if name_of(node) not in WEIGHTED_OPS or KEPT_FLOAT in node.meta:
        return False
    return not any(x in index.behind for x in node.all_input_nodes[1:2])


def _prepared_bodies(model: GraphModule) -> list[str]:
    return [] if _compat.prepared_for_qat(model) else _compat.loop_bodies(model)


def _left_in_float(survey: Survey) -> Iterator[Remark]:
    model = survey.model
    message = "This conv or linear stays in float: its weight has no observer."
    for node in survey.index.nodes:
        if _in_float(node, survey.index):
            yield Remark("left-in-float", f"{message} Check the quantizer's config.", Site.of(node))
    bodies = _prepared_bodies(model)
    apart = "A loop body is prepared on its own, and counts as float in this report."
    for name in bodies:
        advice = f"explain(prepared.get_submodule({name!r}))"
        yield Remark("loop-body", f"{apart} See {advice}.")
    message += (
        " It is in a subgraph, such as a cond branch or a no_grad region, which torchao does not "
        "visit. Move it out, or export under torch.no_grad()."
    )
    for path, module in model.named_modules():
        if path and isinstance(module, GraphModule) and path.split(".")[0] not in bodies:
            index = GraphIndex(module)
            for node in index.nodes:
                if _in_float(node, index):
                    yield Remark("left-in-float", message, Site.of(node, f"{path}."))


def _nothing_annotated(survey: Survey) -> Iterator[Remark]:
    annotated = survey.observers or any(survey.resolution.written.values())
    if not annotated and not _prepared_bodies(survey.model):
        message = (
            "Nothing in this graph was annotated, so it stays in float. Give the quantizer a "
            "config, as with set_global, and check that it knows these ops."
        )
        yield Remark("nothing-annotated", message)


def find_findings(survey: Survey, ranges: dict[str, Range | None]) -> list[Finding]:
    """One finding for each message, with all of its places. `ranges` are by tensor, if measured."""
    places: dict[tuple[str, str], dict[Site | None, None]] = defaultdict(dict)
    for kind, message, site in (
        *_nothing_annotated(survey),
        *recorded_remarks(survey.model),
        *_masks(survey, ranges),
        *_warnings(survey),
        *_unlike_observers(survey),
        *_undone_opt_outs(survey),
        *_near_equal_specs(survey),
        *_left_in_float(survey),
    ):
        places[kind, message][site] = None
    return [Finding(*key, tuple(filter(None, sites))) for key, sites in places.items()]
