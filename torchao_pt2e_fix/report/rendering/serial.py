"""The report as JSON. docs/report-format.md describes it."""

import json
import math

from ...sites import Site
from ..records import Contents, Group, Link, Loss, Noise
from ..sums import by_kind, by_module

FORMAT_VERSION = 1
CHAINS = 20  # Every loss's chain would make the file quadratic in the size of a group.


def _site(site: Site) -> dict[str, object]:
    fields = {name: getattr(site, name) for name in ("name", "tensor", "consumer", "op", "module")}
    return {**fields, "source": site.source and site.source._asdict()}


def _link(link: Link) -> dict[str, str]:
    return {"a": link.a.name, "b": link.b.name, "kind": link.kind}


def _group(group: Group) -> dict[str, object]:
    return {
        "index": group.index,
        "observer": group.observer_name,
        "spec": group.spec_fields,
        "owner": group.owner.name,
        "sites": list(map(_site, group.sites)),
        "links": list(map(_link, group.links)),
    }


def _loss(rank: int, loss: Loss) -> dict[str, object]:
    names = ("tensor", "range", "group_range", "bits", "set_by", "clipped", "non_finite")
    return {
        "group": loss.group.index,
        **{name: getattr(loss, name) for name in names},
        "chain": list(map(_link, loss.chain)) if rank < CHAINS else None,
    }


def _decibels(sqnr: float | None) -> dict[str, object]:
    """Return the keys for a figure. JSON has no infinity, so that becomes null and a flag."""
    is_finite = sqnr is not None and math.isfinite(sqnr)
    return {"sqnr": sqnr if is_finite else None, "non_finite": sqnr == -math.inf}


def _outputs(figures: dict[str, float] | None) -> object:
    return figures and [{"path": path, **_decibels(x)} for path, x in figures.items()]


def _noise(noise: Noise) -> dict[str, object]:
    return {
        "group": noise.group.index,
        **{
            name: getattr(noise, name)
            for name in ("share", "cause", "measured", "range", "is_weight")
        },
        **_decibels(noise.sqnr),
        "site": _site(noise.site),
    }


def to_json(report: Contents, depth: int | None) -> str:
    losses = report.losses
    noise = report.noise
    document = {
        "format_version": FORMAT_VERSION,
        "findings": [
            {"kind": f.kind, "message": f.message, "sites": list(map(_site, f.sites))}
            for f in report.findings
        ],
        "groups": list(map(_group, report.groups)),
        "losses": None if losses is None else [_loss(*item) for item in enumerate(losses)],
        **_decibels(report.sqnr),
        "noise": None if noise is None else list(map(_noise, noise)),
        "batches": report.batches,
        "samples": report.samples,
        "weights": report.weights and vars(report.weights),
        "outputs": _outputs(report.outputs),
        "lowered": _outputs(report.lowered),
        "lowered_agreement": report.lowered_agreement,
        "noise_by_module": None if noise is None else list(map(vars, by_module(noise, depth))),
        "noise_by_kind": None if noise is None else list(map(vars, by_kind(noise))),
        "agreement": report.agreement,
        "was_uncalibrated": report.was_uncalibrated,
    }
    return json.dumps(document, indent=1)
