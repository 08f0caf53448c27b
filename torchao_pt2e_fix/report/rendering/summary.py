"""The report on one screen."""

import os
import textwrap
from collections.abc import Iterator

from ..records import Contents, show_decibels
from ..sums import by_kind, by_module

_WIDTH = 100
_FINDINGS = 4
_ROWS = 4
_SUMS = 3


def _line(text: str) -> str:
    """One printable line that fits. A long one loses its middle, to keep the end of a path."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 33]}...{text[-30:]}"


def _findings(report: Contents) -> Iterator[str]:
    if report.findings:
        yield f"Findings: {len(report.findings)}"
    for finding in report.findings[:_FINDINGS]:
        text = f"{finding.kind}: {finding.message}"
        yield from textwrap.wrap(
            text, _WIDTH, initial_indent="- ", subsequent_indent="  ", max_lines=3
        )
        if sites := finding.sites:
            yield f"    {sites[0]}" + (f" and {len(sites) - 1} more" if len(sites) > 1 else "")
    if rest := report.findings[_FINDINGS:]:
        yield f"- More in report.findings: {', '.join(dict.fromkeys(f.kind for f in rest))}"


def _tail(name: str, width: int) -> str:
    """Shorten a module path from its start, since the end tells it from its neighbours."""
    return name if len(name) <= width else f"...{name[3 - width :]}"


def _precision(report: Contents) -> Iterator[str]:
    for text in (report.headline, report.caption, report.advice):
        yield from textwrap.wrap(text, _WIDTH)
    if noisiest := report.noisiest(_ROWS):
        yield "The noisiest groups:"
    for entry in noisiest:
        end = f", {entry.part}" + (f": {entry.next_step}" if entry.next_step else "")
        yield f"- {entry.share:.0%} {_tail(entry.layer, _WIDTH - len(end) - 7)}{end}"
        source = entry.site.source
        line = f" at {os.path.basename(source.file)}:{source.line}" if source else ""
        alone = f"alone {show_decibels(entry.sqnr)} (group {entry.group.index})"
        name = f"the weight of {entry.site.consumer}" if entry.is_weight else entry.site.name
        yield f"    {entry.cause} of {name}{line}, {alone}"


def _sums(report: Contents, depth: int | None) -> Iterator[str]:
    noise = report.noise or []
    for title, shares in (("kind of op", by_kind(noise)), ("module", by_module(noise, depth))):
        if shares[1:] and shares[0].share:
            yield f"Noise by {title}:"
            yield from (
                f"- {x.share:.0%} {_tail(x.name, _WIDTH - 7)}"
                for x in shares[:_SUMS]
                if round(x.share, 2)
            )


def _lines(report: Contents, depth: int | None) -> Iterator[str]:
    yield from _precision(report)
    yield from _sums(report, depth)
    yield from _findings(report)
    if report.weights and report.weights.by_dtype:
        yield from textwrap.wrap(str(report.weights), _WIDTH, max_lines=2)
    if report.losses is not None:
        worst = report.losses_that(cost=True)[:_ROWS]
        none = " none" if report.noise is None else " none that costs the output much"
        yield f"Worst losses to sharing:{'' if worst else none}"
        yield from (f"- {loss}" for loss in worst)
    shared = [group for group in report.groups if len(group.tensors) > 1]
    sites = sum(len(group.sites) for group in report.groups)
    yield (
        f"Groups: {len(report.groups)}, with {sites} sites; "
        f"{len(shared)} with more than one tensor{'. The largest:' if shared else ''}"
    )
    for group in sorted(shared, key=lambda group: -len(group.sites))[:_ROWS]:
        yield f"- {group}"
        yield f"    {', '.join(group.tensors[:12])}{', ...' if len(group.tensors) > 12 else ''}"


def to_text(report: Contents, depth: int | None) -> str:
    return "\n".join(map(_line, _lines(report, depth)))
