"""What a prepared model remembers of its preparation, as plain data that any loader takes."""

from collections.abc import Iterable

from torch.fx import GraphModule

from ..compat.backends import BACKENDS, Backend
from ..compat.flow import prepare_record
from ..options import Options
from ..problems import Problem
from ..sharing.layout import ALL_FLAGS, Flag
from ..sites import Site, Source

_OPTIONS = "torchao_pt2e_fix_links"
_FLAGS = "torchao_pt2e_fix_flags"
_PROBLEMS = "torchao_pt2e_fix_remarks"
_BACKEND = "torchao_pt2e_fix_backend"
_FITTED = "torchao_pt2e_fix_has_fitted_ranges"


def record_options(prepared: GraphModule, options: Options, flags: frozenset[Flag]) -> None:
    """Record the options and the layout's flags in the model, unless they are the defaults."""
    if chosen := options.chosen():
        prepared.meta[_OPTIONS] = chosen
    if flags != ALL_FLAGS:
        prepared.meta[_FLAGS] = sorted(flag.value for flag in flags)


def recorded_flags(prepared: GraphModule) -> frozenset[Flag]:
    return frozenset(map(Flag, prepared.meta.get(_FLAGS, ALL_FLAGS)))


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
