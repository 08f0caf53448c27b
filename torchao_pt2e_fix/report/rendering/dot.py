"""One group as a Graphviz picture."""

import itertools
import os

import networkx as nx

from ...sites import Site
from ..records import Group

MAX_SITES = 40
_LINK_STYLES = {
    "explicit": 'color="#1f2937", penwidth=1.4',
    "implicit": 'color="#2563eb", fontcolor="#2563eb", style=dashed, dir=none',
    "adopted": 'color="#b45309", fontcolor="#b45309", style=dashed, dir=none',
    "callback": 'color="#9333ea", fontcolor="#9333ea", style=dotted, dir=none',
}


def _label(*lines: str) -> str:
    """A DOT string that shows `lines` as they are. Graphviz reads escapes and entities in one."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    shown = []
    for line in filter(None, lines):
        short = line if len(line) <= 60 else f"{line[:28]}...{line[-29:]}"
        printable = "".join(c if c.isprintable() else "?" for c in short)
        shown.append(printable.translate(escapes))
    return '"' + "\\n".join(shown) + '"'


def _box(site: Site, is_owner: bool) -> str:
    line = f"{os.path.basename(site.source.file)}:{site.source.line}" if site.source else ""
    name = f"{site.name} (owner)" if is_owner else site.name
    label = _label(name, site.op, site.module, line)
    style = "filled" if site.consumer else "filled,rounded"
    look = 'fillcolor="#fde68a", penwidth=2' if is_owner else 'fillcolor="#f3f4f6"'
    return f'label={label}, style="{style}", {look}'


def to_dot(group: Group) -> str:
    """Draw one group. Of a large one, only the `MAX_SITES` nearest to its owner are drawn."""
    graph = nx.Graph((link.a, link.b) for link in group.links)
    graph.add_node(group.owner)
    nearest = itertools.islice(nx.bfs_edges(graph, group.owner), MAX_SITES - 1)
    drawn = {group.owner, *(site for _, site in nearest)}
    in_order = [site for site in group.sites if site in drawn]
    number = {site: at for at, site in enumerate(in_order)}
    title = [f"group {group.index}: {group.dtype} {group.observer_name}"]
    if len(drawn) < len(group.sites):
        title.append(f"abridged: the {len(drawn)} of {len(group.sites)} sites nearest to the owner")
    font = 'fontname="Helvetica,Arial,sans-serif"'
    lines = [
        f"graph [label={_label(*title)}, labelloc=t, {font}, fontsize=12, ranksep=0.25]",
        f"node [shape=box, {font}, fontsize=10]",
        f"edge [{font}, fontsize=9]",
        *(f"s{at} [{_box(site, site == group.owner)}]" for site, at in number.items()),
    ]
    for link in group.links:
        if link.a in number and link.b in number:
            a = number[link.a]
            b = number[link.b]
            # Earlier sites go on top. An explicit link's arrow points at the site that it names.
            back = ", dir=back" if link.kind == "explicit" and a > b else ""
            style = f'label=" {link.kind}", {_LINK_STYLES[link.kind]}{back}'
            lines.append(f"s{min(a, b)} -> s{max(a, b)} [{style}]")
    return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"
