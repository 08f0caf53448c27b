"""The values that a report is made of. They stay valid after the model is converted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from .._compat import EdgeOrNode
from ..errors import Source, module_paths, op_name, source_of


@dataclass(frozen=True)
class Site:
    """A node's output, or the edge from `tensor` into `consumer`."""

    tensor: str
    consumer: str | None = None
    op: str = field(default="", compare=False)  # this and the next two are the consumer's, if any
    module: str = field(default="", compare=False)
    source: Source | None = field(default=None, compare=False)

    @classmethod
    def of(cls, site: EdgeOrNode, prefix: str = "") -> Site:
        tensor, node = site if isinstance(site, tuple) else (site, site)
        consumer = None if isinstance(site, Node) else prefix + node.name
        module = "".join(module_paths(node)[-1:])
        return cls(prefix + tensor.name, consumer, op_name(node), module, source_of(node))

    @property
    def name(self) -> str:
        return self.tensor if self.consumer is None else f"({self.tensor}, {self.consumer})"

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        line = f" at {self.source.file}:{self.source.line}" if self.source else ""
        return f"{self.name} [{self.op}{module}{line}]"


REASONS = {
    "explicit": "a shared spec ties them",
    "implicit": "one tensor, and their specs agree",
    "adopted": "one tensor, and a ring of shared specs adopted the other's spec",
    "callback": "no annotation explains it, so a callback or a later edit joined them",
}


@dataclass(frozen=True)
class Link:
    a: Site
    b: Site
    kind: str  # a key of REASONS

    def __str__(self) -> str:
        return f"{self.a.name} -- {self.b.name}: {self.kind}, {REASONS[self.kind]}"


class Chain(list[Link]):
    """Links that lead from one site to another. Each starts where the last one ended."""

    def __str__(self) -> str:
        if not self:
            return "No links: they do not share an observer, or they are one site."
        steps = [f"  | {link.kind}: {REASONS[link.kind]}\n{link.b}" for link in self]
        return "\n".join([str(self[0].a), *steps])

    __repr__ = __str__


@dataclass(frozen=True, eq=False)
class Group:
    """The sites that share one observer, in graph order. `links` are enough to connect them."""

    index: int
    sites: tuple[Site, ...]
    owner: Site
    spec: Any
    observer: torch.nn.Module
    links: tuple[Link, ...]

    @property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(site.tensor for site in self.sites))

    @property
    def observer_name(self) -> str:
        inner = getattr(self.observer, "activation_post_process", None)
        name = type(self.observer).__name__
        return name if inner is None else f"{name}({type(inner).__name__})"

    @property
    def dtype(self) -> str:
        return str(getattr(self.observer, "dtype", "")).removeprefix("torch.")

    def __repr__(self) -> str:
        count = f"{len(self.sites)} site{'s' * (len(self.sites) > 1)}"
        observer = f"{self.dtype} {self.observer_name}"
        return f"group {self.index}: {count}, {observer}, owner {self.owner.name}"


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    sites: tuple[Site, ...] = ()

    def __str__(self) -> str:
        more = [f"and {len(self.sites) - 3} more"] if len(self.sites) > 3 else []
        return "\n  ".join([f"{self.kind}: {self.message}", *map(str, self.sites[:3]), *more])


Range = tuple[float, float]


@dataclass(frozen=True)
class Loss:
    """What one tensor pays for sharing one observer. A tensor can be in several groups."""

    tensor: str
    group: Group
    range: Range | None  # of its finite values; None if it had none
    group_range: Range | None  # None if the observer has no one range, as with a dynamic spec
    bits: float
    set_by: str | None  # the tensor that sets the group's range
    clipped: bool  # it does not fit a fixed range
    non_finite: bool
    _find_chain: Callable[[], Chain] = field(repr=False, compare=False)

    @property
    def chain(self) -> Chain:
        """The links from `tensor` to `set_by`."""
        return self._find_chain()

    def __str__(self) -> str:
        if not self.bits:
            return f"{self.tensor} loses nothing in group {self.group.index}"
        return (
            f"{self.tensor} loses {self.bits:.1f} bits: {show_range(self.range)} "
            f"{'clipped to' if self.clipped else 'in'} {show_range(self.group_range)}, "
            f"set by {self.set_by} (group {self.group.index})"
        )


def show_range(span: Range | None) -> str:
    return "no range" if span is None else f"[{span[0]:.3g}, {span[1]:.3g}]"
