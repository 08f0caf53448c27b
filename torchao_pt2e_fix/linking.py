"""What `Options.isolate` and `Options.exact` do: they narrow the implicit links."""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from . import _compat
from ._compat import Q_ANNOTATION_KEY, EdgeOrNode
from .errors import AnnotationError, module_paths, nearest
from .observers import constructor_key
from .options import Options
from .sharing import _get_link_keys, _op_of


def nodes_by_name(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    """Each name that `isolate` accepts, with the nodes that it stands for."""
    named = defaultdict(list)
    for node in nodes:
        for name in (node.name, *module_paths(node)):
            named[name].append(node)
    return dict(named)


def _isolated_ops(model: GraphModule, patterns: Sequence[str]) -> set[Node]:
    graphs = [module.graph for module in model.modules() if isinstance(module, GraphModule)]
    named = nodes_by_name(node for graph in graphs for node in graph.nodes)
    ops: set[Node] = set()
    for pattern in patterns:
        names = (
            [pattern] if pattern in named else [n for n in named if fnmatch.fnmatchcase(n, pattern)]
        )
        # The call for the whole model has already checked the patterns against its loop bodies.
        if not names and not _compat.inside_loop_body():
            raise AnnotationError(
                f"The isolate pattern {pattern!r} matches no node name and no module path. "
                + nearest(pattern, named)
            )
        ops.update(node for name in names for node in named[name])
    return ops


def link_keys(
    model: GraphModule, specs: dict[EdgeOrNode, Any], options: Options
) -> dict[EdgeOrNode, Hashable]:
    """The sites that may link implicitly, each with the key that its partners must have."""
    keys = _get_link_keys(specs)
    if options.isolate:
        ops = _isolated_ops(model, options.isolate)
        keys = {s: key for s, key in keys.items() if not (isinstance(s, tuple) and s[1] in ops)}
    if options.exact:
        keys = {
            site: (key, constructor_key(specs[site]))
            for site, key in keys.items()
            if _op_of(site).meta[Q_ANNOTATION_KEY].allow_implicit_sharing
        }
    return keys
