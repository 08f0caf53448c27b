"""What `Options.isolate` and `Options.exact` do: they narrow the implicit links."""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from . import _compat
from ._compat import Q_ANNOTATION_KEY, EdgeOrNode
from .errors import AnnotationError, module_paths, nearest
from .observers import constructor_key
from .options import Options
from .sharing import _get_link_keys, _op_of

_RECORD = "torchao_pt2e_fix_links"


def record_options(prepared: GraphModule, options: Options) -> None:
    """Tell `explain` which links were not made. With the defaults, the metadata stays stock's."""
    if options.isolate or options.exact:
        prepared.meta[_RECORD] = {"isolate": options.isolate, "exact": options.exact}


def recorded_options(prepared: GraphModule) -> Options:
    return Options(**prepared.meta.get(_RECORD, {}))


def _isolated_ops(model: GraphModule, patterns: Sequence[str]) -> set[Node]:
    named = defaultdict(list)
    for module in model.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            for name in (node.name, *module_paths(node)):
                named[name].append(node)
    ops: set[Node] = set()
    for pattern in patterns:
        names = (
            [pattern] if pattern in named else [n for n in named if fnmatch.fnmatchcase(n, pattern)]
        )
        # The call for the whole model has already checked the patterns against its loop bodies.
        if not names and _RECORD not in model.meta and not _compat.inside_loop_body():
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
