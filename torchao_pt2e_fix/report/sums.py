"""The groups' noise summed by module, by layer and by kind of op."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..sites import Site
from .records import Noise

TOP = "(top level)"


@dataclass(frozen=True)
class Share:
    """The part of the noise that some groups cause together."""

    name: str
    share: float
    groups: int

    def __str__(self) -> str:
        return f"{self.share:.0%} {self.name}"


def layer_of(site: Site) -> str:
    """The module path up to its first number, such as `layers.3`, or all of it if it has none."""
    names = site.module.split(".")
    end = next((at + 1 for at, name in enumerate(names) if name.isdigit()), None)
    return ".".join(names[:end]) or TOP


def kind_of(site: Site) -> str:
    """The op and its module, with repeated layers taken together: `linear in layers.*.mlp.down`."""
    path = ".".join("*" if name.isdigit() else name for name in site.module.split("."))
    op = site.op.split(".")[1] if site.op.startswith("aten.") else site.op.split(" ")[0]
    return f"{op.removesuffix('_')} in {path}" if path else op


def _summed(noise: Iterable[Noise], name_of: Callable[[Site], str]) -> list[Share]:
    shares: dict[str, float] = {}
    counts = Counter[str]()
    for entry in noise:
        name = name_of(entry.site)
        shares[name] = shares.get(name, 0) + entry.share
        counts[name] += 1
    return sorted((Share(k, x, counts[k]) for k, x in shares.items()), key=lambda x: -x.share)


def by_module(noise: Iterable[Noise], depth: int | None) -> list[Share]:
    if depth is None:
        return _summed(noise, layer_of)
    if isinstance(depth, bool) or not isinstance(depth, int) or depth < 1:
        raise ValueError(f"depth counts the names in a module path, from 1, and is not {depth!r}.")
    return _summed(noise, lambda site: ".".join(site.module.split(".")[:depth]) or TOP)


def by_kind(noise: Iterable[Noise]) -> list[Share]:
    return _summed(noise, kind_of)


def kinds_by_layer(noise: Iterable[Noise]) -> dict[str, list[Share]]:
    """The layers in the order in which they run."""
    layers: dict[str, list[Noise]] = {}
    for entry in sorted(noise, key=lambda entry: entry.group.index):
        layers.setdefault(layer_of(entry.site), []).append(entry)
    return {name: by_kind(entries) for name, entries in layers.items()}
