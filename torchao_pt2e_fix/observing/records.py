"""What a prepared model remembers of its preparation, as plain data that any loader takes."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import GraphModule

from ..compat.flow import prepare_record
from ..options import Options
from ..problems import Problem
from ..sites import Site, Source

_OPTIONS, _PROBLEMS = "torchao_pt2e_fix_links", "torchao_pt2e_fix_remarks"
_NEW_LAYOUT = "torchao_pt2e_fix_new_layout"


def record_options(prepared: GraphModule, options: Options) -> None:
    """With the defaults, the metadata stays stock's."""
    chosen = {name: getattr(options, name) for name in ("isolate", "exact", "keep_float", "writes")}
    if Options(**chosen) != Options():
        prepared.meta[_OPTIONS] = chosen


def recorded_options(prepared: GraphModule) -> Options:
    return Options(**prepared.meta.get(_OPTIONS, {}))


def record_new_layout(prepared: GraphModule) -> None:
    """Note that earlier releases gave this model other observers."""
    setattr(prepare_record(prepared), _NEW_LAYOUT, True)


def has_new_layout(prepared: GraphModule) -> bool:
    return hasattr(prepare_record(prepared), _NEW_LAYOUT)


def record_problems(prepared: GraphModule, problems: Iterable[Problem]) -> None:
    """Keep what the steps before `prepare` saw, which the prepared graph no longer shows."""
    rows = [
        (x.kind, x.message, {**vars(site), "source": site.source and tuple(site.source)})
        for x in problems
        for site in x.sites
    ]
    if rows:
        setattr(prepare_record(prepared), _PROBLEMS, rows)


def recorded_problems(prepared: GraphModule) -> list[Problem]:
    return [
        Problem(kind, text, (Site(**{**x, "source": x["source"] and Source(*x["source"])}),))
        for kind, text, x in getattr(prepare_record(prepared), _PROBLEMS, ())
    ]
