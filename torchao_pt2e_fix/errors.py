"""The error, the warning, and how a site is named to a person."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

_FRAME = re.compile(r'File "(.*)", line (\d+).*(?:\n(?!\s*File ")[ \t]*(.*))?')
_TORCH = os.path.dirname(torch.__file__) + os.sep


class AnnotationError(ValueError):
    """The annotations or the options cannot be applied. `prepare` has not changed the graph."""


class RefusedError(AnnotationError, AssertionError):
    """An `AnnotationError` for input that stock refuses with an `AssertionError`."""


class AnnotationWarning(UserWarning):
    """`prepare` guessed, corrected stock's result, or ignored an annotation."""


class Source(NamedTuple):
    file: str
    line: int
    code: str


def source_of(node: Node) -> Source | None:
    """The innermost line that made `node`, outside torch if export recorded such a line."""
    frames = [
        Source(file, int(line), code)
        for file, line, code in _FRAME.findall(node.meta.get("stack_trace") or "")
    ]
    frames = [frame for frame in frames if not frame.file.startswith(_TORCH)] or frames
    return frames[-1] if frames else None


def module_paths(node: Node) -> list[str]:
    """The paths of the submodules that were running when `node` was made, outermost first."""
    stack = node.meta.get("nn_module_stack") or {}
    return [path for path, _ in stack.values() if path]


def op_name(node: Node) -> str:
    if node.op != "call_function":
        return node.op if node.op in ("placeholder", "output") else f"{node.op} {node.target}"
    if hasattr(node.target, "overloadpacket"):
        return str(node.target)
    return getattr(node.target, "__name__", str(node.target))


def site_name(site: Any) -> str:
    """`conv` or `(conv, relu)`. Whatever is no site is shown by its repr."""
    if isinstance(site, tuple):
        return f"({', '.join(map(site_name, site))})"
    return site.name if isinstance(site, Node) else repr(site)


def describe(site: Any) -> str:
    """A site's name with its op, module path and source line."""
    node = site[-1] if isinstance(site, tuple) and site else site
    if not isinstance(node, Node):
        return site_name(site)
    details = [op_name(node), *(f"in {path}" for path in module_paths(node)[-1:])]
    if source := source_of(node):
        details.append(f"at {source.file}:{source.line}")
    return f"{site_name(site)} [{' '.join(details)}]"


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the names most like `name`."""
    close = difflib.get_close_matches(name, sorted(set(names)), n=4, cutoff=0)
    return f"The nearest names are {', '.join(map(repr, close))}." if close else "There are none."
