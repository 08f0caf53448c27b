"""What a site is, and how it is named to a person.

A site is a node's output, `node`, or one of its input edges, `(producer, node)`.
"""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch
from torch.fx import Node

Edge: TypeAlias = tuple[Node, Node]
EdgeOrNode: TypeAlias = Node | Edge

_FRAME = re.compile(r'File "(.*)", line (\d+).*(?:\n(?!\s*File ")[ \t]*(.*))?')
_TORCH = os.path.dirname(torch.__file__) + os.sep
_GRAPH_PASSES = re.compile(r"[\\/](executorch[\\/](backends|exir)|torchao[\\/]quantization)[\\/]")
_DECOMPOSITION = 48  # No pass makes a longer chain of one op, with observers in it.


def tensor_of(site: EdgeOrNode) -> Node:
    """Return the node that produces the site's tensor."""
    return site[0] if isinstance(site, tuple) else site


def op_of(site: EdgeOrNode) -> Node:
    """The node whose annotation holds the site's spec."""
    return site[1] if isinstance(site, tuple) else site


class Source(NamedTuple):
    file: str
    line: int
    code: str


def _frames(node: Node) -> list[Source]:
    """Return the source lines that made `node`, without those of a backend's graph passes."""
    found = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [Source(x, int(line), code) for x, line, code in found if not _GRAPH_PASSES.search(x)]


def _in_the_model(node: Node, knows: Callable[[Node], object]) -> Node:
    """Return `node` if it `knows` where in the model it came from, or else a later op that does.

    A backend's pass may split an op into several, and leave its origin only on the last.
    """
    if node.op != "call_function" or not (node.meta.keys() & {"stack_trace", "nn_module_stack"}):
        return node
    user = node
    for _ in range(_DECOMPOSITION):
        if knows(user):
            return user
        user = next(iter(user.users), user)
    return node


def source_of(node: Node) -> Source | None:
    """The innermost line that made `node`: the model's own, if export recorded such a line."""
    frames = _frames(node) or _frames(_in_the_model(node, _frames))
    own = [frame for frame in frames if not frame.file.startswith(_TORCH)]
    return (own or frames)[-1] if frames else None


def module_paths(node: Node) -> list[str]:
    """The paths of the submodules that were running when `node` was made, outermost first."""
    known = _in_the_model(node, lambda user: user.meta.get("nn_module_stack"))
    return [path for path, _ in (known.meta.get("nn_module_stack") or {}).values() if path]


def module_classes(node: Node) -> list[str]:
    """The full class names of the modules that were running, outermost first."""
    return [str(kind) for _, kind in (node.meta.get("nn_module_stack") or {}).values()]


def op_name(node: Node) -> str:
    """Return what the node calls, such as `aten.add.Tensor`, for a message."""
    if node.op != "call_function":
        return node.op if node.op in ("placeholder", "output") else f"{node.op} {node.target}"
    if hasattr(node.target, "overloadpacket"):
        return str(node.target)
    return getattr(node.target, "__name__", str(node.target))


@dataclass(frozen=True)
class Site:
    """A site by name: the output `tensor`, or the edge from it into `consumer`.

    Unlike an `EdgeOrNode` it holds no node, so it outlives the graph.
    """

    tensor: str
    consumer: str | None = None
    op: str = field(default="", compare=False)  # this and the next two are the consumer's, if any
    module: str = field(default="", compare=False)
    source: Source | None = field(default=None, compare=False)

    @classmethod
    def of(cls, site: EdgeOrNode, prefix: str = "") -> Site:
        node = op_of(site)
        consumer = None if isinstance(site, Node) else prefix + node.name
        module = "".join(module_paths(node)[-1:])
        return cls(prefix + tensor_of(site).name, consumer, op_name(node), module, source_of(node))

    @property
    def name(self) -> str:
        return self.tensor if self.consumer is None else f"({self.tensor}, {self.consumer})"

    @property
    def where(self) -> str:
        """The op, the module path and the source line."""
        module = f" in {self.module}" if self.module else ""
        line = f" at {self.source.file}:{self.source.line}" if self.source else ""
        return f"{self.op}{module}{line}"

    def __str__(self) -> str:
        return f"{self.name} [{self.where}]"


def site_name(site: object) -> str:
    """Return a name such as `conv` or `(conv, relu)`. Anything else is shown by its repr."""
    if isinstance(site, tuple):
        return f"({', '.join(map(site_name, site))})"
    return site.name if isinstance(site, Node) else repr(site)


def describe(site: object) -> str:
    """A site's name with its op, module path and source line. It also takes a malformed site."""
    node = site[-1] if isinstance(site, tuple) and site else site
    where = f" [{Site.of(node).where}]" if isinstance(node, Node) else ""
    return site_name(site) + where


def describe_cycle(cycle: Sequence[EdgeOrNode]) -> str:
    """Describe the first few sites of a cycle, one to a line."""
    steps = [describe(site) for site in (*cycle[:6], cycle[0])]
    if len(cycle) > 6:
        steps.insert(6, f"... {len(cycle) - 6} more")
    return "\n     " + "\n  -> ".join(steps) + "\n"


def nearest(name: str, names: Iterable[str]) -> str:
    """Return a sentence that offers the names most like `name`."""
    close = difflib.get_close_matches(name, sorted(set(names)), n=4, cutoff=0)
    return f"The nearest names are {', '.join(map(repr, close))}." if close else "There are none."
