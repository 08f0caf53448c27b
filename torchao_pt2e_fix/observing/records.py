"""What a prepared model remembers for `explain`. It is all plain data, so any loader takes it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from torch.fx import GraphModule

from .. import _compat
from ..options import Options
from ..sharing.sites import Site, Source

_OPTIONS, _REMARKS = "torchao_pt2e_fix_links", "torchao_pt2e_fix_remarks"


class Remark(NamedTuple):
    """Something that deserves a look, and where."""

    kind: str
    message: str
    site: Site | None = None


def record_options(prepared: GraphModule, options: Options) -> None:
    """With the defaults, the metadata stays stock's."""
    chosen = {name: getattr(options, name) for name in ("isolate", "exact", "keep_float", "writes")}
    if Options(**chosen) != Options():
        prepared.meta[_OPTIONS] = chosen


def recorded_options(prepared: GraphModule) -> Options:
    return Options(**prepared.meta.get(_OPTIONS, {}))


def record_remarks(prepared: GraphModule, remarks: Iterable[Remark]) -> None:
    """Keep what the steps before `prepare` saw, which the prepared graph no longer shows."""
    rows = [
        (kind, message, {**dataclasses.asdict(site), "source": site.source and tuple(site.source)})
        for kind, message, site in remarks
        if site is not None
    ]
    if rows:
        setattr(_compat.prepare_record(prepared), _REMARKS, rows)


def recorded_remarks(prepared: GraphModule) -> list[Remark]:
    return [
        Remark(kind, text, Site(**{**site, "source": site["source"] and Source(*site["source"])}))
        for kind, text, site in getattr(_compat.prepare_record(prepared), _REMARKS, ())
    ]
