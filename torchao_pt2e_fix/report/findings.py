"""What `prepare` warned about, and what it does quietly because stock does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from .. import _compat
from .._compat import DerivedQuantizationSpec, FixedQParamsQuantizationSpec, QuantizationSpec
from ..notices import MESSAGES, find_notices
from ..observers import _unwrap
from ..sharing import _COMPARED, _asks_to_link, _tensor_of
from ..wiring import Wiring
from .links import Links
from .records import Finding, Site
from .survey import Survey

Observation = tuple[str, str, Site | None]  # a kind, a message and a place

_WEIGHTED_OPS = {
    *("linear", "convolution", "conv1d", "conv2d", "conv3d"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}


def _warnings(survey: Survey) -> Iterator[Observation]:
    notices = find_notices(survey.resolution, survey.keys, survey.observers, survey.wiring)
    for kind, sites in notices.items():
        yield from ((kind, MESSAGES[kind], Site.of(site)) for site in sites)


def _observer_class(spec: Any) -> str | None:
    if isinstance(spec, QuantizationSpec):
        outer, keywords = _unwrap(spec.observer_or_fake_quant_ctr)
        inner = _unwrap(keywords.get("observer"))[0]
        return "/".join(getattr(c, "__name__", repr(c)) for c in (outer, inner) if c is not None)
    if isinstance(spec, FixedQParamsQuantizationSpec):
        return "FixedQParamsObserver"
    return "a derived observer" if isinstance(spec, DerivedQuantizationSpec) else None


def _unlike_observers(survey: Survey, links: Links) -> Iterator[Observation]:
    asked = {
        site: _observer_class(survey.resolution.written.get(raw))
        for raw, site in links.site.items()
    }
    for group in links.groups:
        first = asked[group.owner]
        for site in group.sites:
            if first and asked[site] not in (None, first):
                message = (
                    f"This site asks for {asked[site]}, but shares the {first} of an earlier site, "
                    "so the order of statements decides. Options(exact=True) keeps them apart."
                )
                yield "unlike-observers", message, site


def _undone_opt_outs(survey: Survey, links: Links) -> Iterator[Observation]:
    opted_out = {
        s
        for raw, s in links.site.items()
        if raw in survey.keys and s.consumer and not _asks_to_link(raw)
    }
    message = (
        "This op sets allow_implicit_sharing=False, but another consumer of the tensor links to "
        "it all the same. Options(exact=True) respects the opt-out."
    )
    for _, others in links.crowds:
        yield from (("opt-out-undone", message, site) for site in others if site in opted_out)


def _near_equal_specs(survey: Survey, links: Links) -> Iterator[Observation]:
    first: dict[Any, Any] = {}
    for raw, site in links.site.items():
        spec = survey.resolution.specs.get(raw)
        if isinstance(spec, QuantizationSpec) and raw in survey.observed:
            other = first.setdefault((_tensor_of(raw), spec.dtype, spec.is_dynamic), raw)
            pair = survey.resolution.specs[other], spec
            values = {name: [getattr(s, name, None) for s in pair] for name in _COMPARED.split()}
            gaps = [f"{name} ({a} and {b})" for name, (a, b) in values.items() if a != b]
            if gaps and survey.observers[other] is not survey.observers[raw]:
                message = (
                    f"Two specs on one tensor differ only in {', '.join(gaps)}. That costs a "
                    "second observer and a second rounding. Make them equal if that is not meant."
                )
                yield "near-equal-specs", message, site


def _in_float(node: Node, wiring: Wiring) -> bool:
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    return name in _WEIGHTED_OPS and not any(x in wiring.behind for x in node.all_input_nodes[1:2])


def _prepared_bodies(model: GraphModule) -> list[str]:
    return [] if _compat.prepared_for_qat(model) else _compat.loop_bodies(model)


def _left_in_float(survey: Survey) -> Iterator[Observation]:
    model = survey.model
    message = "This conv or linear stays in float: its weight has no observer."
    for node in survey.wiring.nodes:
        if _in_float(node, survey.wiring):
            yield "left-in-float", f"{message} Check the quantizer's config.", Site.of(node)
    bodies = _prepared_bodies(model)
    for name in bodies:
        advice = f"explain(prepared.get_submodule({name!r}))"
        yield "loop-body", f"A loop body is prepared on its own. See {advice}.", None
    message += (
        " It is in a subgraph, such as a cond branch or a no_grad region, which torchao does not "
        "visit. Move it out, or export under torch.no_grad()."
    )
    for path, module in model.named_modules():
        if path and isinstance(module, GraphModule) and path.split(".")[0] not in bodies:
            wiring = Wiring(module, list(module.graph.nodes))
            for node in wiring.nodes:
                if _in_float(node, wiring):
                    yield "left-in-float", message, Site.of(node, f"{path}.")


def _nothing_annotated(survey: Survey) -> Iterator[Observation]:
    annotated = survey.observers or any(survey.resolution.written.values())
    if not annotated and not _prepared_bodies(survey.model):
        message = (
            "Nothing in this graph was annotated, so it stays in float. Give the quantizer a "
            "config, as with set_global, and check that it knows these ops."
        )
        yield "nothing-annotated", message, None


def find_findings(survey: Survey, links: Links) -> list[Finding]:
    """One finding for each message, with all of its places."""
    places: dict[tuple[str, str], dict[Site | None, None]] = defaultdict(dict)
    for kind, message, site in (
        *_nothing_annotated(survey),
        *_warnings(survey),
        *_unlike_observers(survey, links),
        *_undone_opt_outs(survey, links),
        *_near_equal_specs(survey, links),
        *_left_in_float(survey),
    ):
        places[kind, message][site] = None
    return [Finding(*key, tuple(filter(None, sites))) for key, sites in places.items()]
