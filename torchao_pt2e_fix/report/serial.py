"""The report as JSON. docs/report-format.md describes it."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from ..sharing import _COMPARED
from .records import Group, Link, Loss, Site

if TYPE_CHECKING:
    from .report import Report

FORMAT_VERSION = 1
CHAINS = 20  # Every loss's chain would make the file quadratic in the size of a group.


def _site(site: Site) -> dict[str, Any]:
    fields = {name: getattr(site, name) for name in ("name", "tensor", "consumer", "op", "module")}
    return {**fields, "source": site.source and site.source._asdict()}


def _link(link: Link) -> dict[str, str]:
    return {"a": link.a.name, "b": link.b.name, "kind": link.kind}


def spec_fields(spec: Any) -> dict[str, Any]:
    fields = {name: getattr(spec, name) for name in _COMPARED.split() if hasattr(spec, name)}
    plain = {k: v if isinstance(v, int | float | None) else str(v) for k, v in fields.items()}
    return {"type": type(spec).__name__, **plain}


def _group(group: Group) -> dict[str, Any]:
    return {
        "index": group.index,
        "observer": group.observer_name,
        "spec": None if group.spec is None else spec_fields(group.spec),
        "owner": group.owner.name,
        "sites": list(map(_site, group.sites)),
        "links": list(map(_link, group.links)),
    }


def _loss(rank: int, loss: Loss) -> dict[str, Any]:
    names = ("tensor", "range", "group_range", "bits", "set_by", "clipped", "non_finite")
    return {
        "group": loss.group.index,
        **{name: getattr(loss, name) for name in names},
        "chain": list(map(_link, loss.chain)) if rank < CHAINS else None,
    }


def to_json(report: Report) -> str:
    losses = report.losses
    document = {
        "format_version": FORMAT_VERSION,
        "findings": [
            {"kind": f.kind, "message": f.message, "sites": list(map(_site, f.sites))}
            for f in report.findings
        ],
        "groups": list(map(_group, report.groups)),
        "losses": None if losses is None else [_loss(*item) for item in enumerate(losses)],
    }
    return json.dumps(document, indent=1)
