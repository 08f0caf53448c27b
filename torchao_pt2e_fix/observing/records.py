"""What a prepared model remembers of its preparation, as plain data that any loader takes."""

from collections.abc import Iterable

from torch.fx import GraphModule

from ..compat.backends import BACKENDS, Backend
from ..compat.flow import prepare_record
from ..options import BASE_LAYOUTS, WRITES, Options
from ..problems import Problem
from ..sites import Site, Source

_OPTIONS, _PROBLEMS = "torchao_pt2e_fix_links", "torchao_pt2e_fix_remarks"
_ALIKE, _BACKEND = "torchao_pt2e_fix_alike", "torchao_pt2e_fix_backend"
_FITTED = "torchao_pt2e_fix_has_fitted_ranges"


def record_options(prepared: GraphModule, options: Options) -> None:
    """Record the options in the model, unless they are the defaults."""
    chosen = {
        name: getattr(options, name)
        for name in ("isolate", "exact", "keep_float", "writes", "layout")
    }
    if Options(**chosen) != Options():
        prepared.meta[_OPTIONS] = chosen


def recorded_options(prepared: GraphModule) -> Options:
    return Options(**prepared.meta.get(_OPTIONS, {}))


def record_backend(prepared: GraphModule, backend: Backend) -> None:
    """Note the backend for convert and the report, which do not get the quantizer."""
    setattr(prepare_record(prepared), _BACKEND, backend.quantizer)


def recorded_backend(prepared: GraphModule) -> Backend:
    return BACKENDS.get(getattr(prepare_record(prepared), _BACKEND, ""), Backend())


def record_fitted_ranges(prepared: GraphModule, are_fitted: bool) -> None:
    """Note for the report's advice whether `fit_ranges` has run since the last calibration."""
    if record := prepare_record(prepared):
        setattr(record, _FITTED, are_fitted)


def has_fitted_ranges(prepared: GraphModule) -> bool:
    return getattr(prepare_record(prepared), _FITTED, False)


def record_alike(prepared: GraphModule, alike: set[str | None]) -> None:
    """Keep the values of `Options.layout` and `Options.writes` that give the same observers."""
    setattr(prepare_record(prepared), _ALIKE, alike)


def recorded_alike(prepared: GraphModule) -> set[str | None]:
    return getattr(prepare_record(prepared), _ALIKE, {*BASE_LAYOUTS, *WRITES})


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
