"""The report as one self-contained HTML page."""

import base64
import os
import re
from collections import defaultdict

from ..records import LOSSY_BITS, REASONS, Contents, Group, Loss, show_decibels, show_range
from ..sums import TOP, by_kind, by_module, kinds_by_layer
from .dot import MAX_SITES, to_dot

MAX_PICTURES = 200
MAX_LOSSES = 20
MAX_NOISE = 6
MAX_SUMS = 6
_COLOURS = ("#dc2626", "#2563eb", "#f59e0b", "#059669", "#7c3aed", "#0891b2")  # of the kinds


def _pictures(groups: list[Group]) -> tuple[dict[int, str], str]:
    """Each group's SVG in base64, or why there are none. In an img, an SVG runs no script."""
    remedy = (
        "To get them, install Graphviz (apt install graphviz, or brew install graphviz) "
        "and its Python package (pip install graphviz), then write the page again."
    )
    try:
        import graphviz
    except ImportError:
        return {}, f"There are no pictures, because the graphviz package is missing. {remedy}"
    try:
        text = graphviz.pipe("dot", "svg", "".join(map(to_dot, groups)).encode(), quiet=True)
    except (graphviz.ExecutableNotFound, graphviz.CalledProcessError, OSError):
        return {}, f"There are no pictures, because Graphviz's dot did not run. {remedy}"
    drawings = re.findall(rb"<svg.*?</svg>", text, re.DOTALL)
    encoded = (base64.b64encode(drawing).decode() for drawing in drawings)
    return {group.index: svg for group, svg in zip(groups, encoded, strict=True)}, ""


def _bar(loss: Loss) -> dict[str, float] | None:
    """Where the two ranges and zero lie, in percent of the bar."""
    if loss.range is None or loss.group_range is None:
        return None
    ends = [*loss.range, *loss.group_range, 0.0]
    a, b, c, d, zero = (100 * (x - min(ends)) / (max(ends) - min(ends) or 1) for x in ends)
    return {"own": a, "own_width": b - a, "group": c, "group_width": d - c, "zero": zero}


def to_html(report: Contents, isolation: str | None, depth: int | None) -> str:
    """Render the page. `isolation` is the advice on the losses, if they were measured."""
    import jinja2

    losses_in = defaultdict(list)
    for loss in report.losses or ():
        losses_in[loss.group].append(loss)
    groups = sorted(report.groups, key=lambda group: (-len(group.tensors), -len(group.sites)))
    linked = [group for group in groups if group.links]
    pictures, no_pictures = _pictures(linked[:MAX_PICTURES]) if linked else ({}, "")
    noise = report.noise or []
    layers = kinds_by_layer(noise)
    kinds = [kind for kind in by_kind(noise)[:MAX_SUMS] if kind.share]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html.jinja").render(
        report=report,
        groups=groups,
        pictures=pictures,
        no_pictures=no_pictures,
        undrawn=len(linked[MAX_PICTURES:]),
        worst=report.losses_that(cost=True)[:MAX_LOSSES],
        harmless=report.losses_that(cost=False)[:MAX_LOSSES],
        kinds=kinds,
        colours=dict(zip((kind.name for kind in kinds), _COLOURS, strict=False)),
        modules=[x for x in by_module(noise, depth)[:MAX_SUMS] if x.share],
        layers=layers,
        prefix=os.path.commonprefix([x[: x.rfind(".") + 1] for x in layers if x != TOP]),
        tallest=max((sum(x.share for x in parts) for parts in layers.values()), default=0),
        suggestion=isolation,
        noisiest=report.noisiest(MAX_NOISE),
        losses_in=losses_in,
        limit=MAX_SITES,
        threshold=LOSSY_BITS,
        reasons=REASONS,
        bar=_bar,
        show_range=show_range,
        show_decibels=show_decibels,
    )
    return page.encode(errors="replace").decode()  # A file's name can hold lone surrogates.
