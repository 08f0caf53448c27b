"""What torchao keeps private about observers."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Graph, GraphModule

from .names import convert_observer, is_torchaos, to_underlying_dtype


def is_legacy_observer(module: torch.nn.Module) -> bool:
    return any(base.__module__.startswith("torch.ao.quantization.") for base in type(module).mro())


def integer_limits(dtype: object) -> tuple[int, int] | None:
    """The least and the greatest value that the quantize ops accept for `dtype`."""
    try:
        limits = torch.iinfo(to_underlying_dtype(dtype))
    except (AssertionError, TypeError, KeyError):
        return None
    return limits.min, limits.max


def behaves_as_torchaos(observer: object) -> bool:
    """Whether the observer runs and converts by torchao's own code."""
    parts = (observer, getattr(observer, "activation_post_process", observer))
    is_plain = all(is_torchaos(getattr(type(part), "forward", None)) for part in parts)
    return is_plain and not hasattr(observer, "convert")


def as_converted(observer: torch.nn.Module, example: object) -> GraphModule:
    """What `convert_pt2e` puts in the place of `observer`, for tensors like the fake `example`."""
    graph = Graph()
    tensor = graph.placeholder("x")
    if example is not None:
        tensor.meta["val"] = example
    graph.output(call := graph.call_module("observer", (tensor,)))
    model = GraphModule({"observer": observer}, graph)
    convert_observer(model, call, {"observer": observer}, {}, {})
    return GraphModule(model, graph)


def restorer(observer: torch.nn.Module) -> Callable[[], None]:
    """A function that puts the observer back as it is now, though its tensors be resized."""
    tables = [table for part in observer.modules() for table in (vars(part), part._buffers)]
    saved = [(table, dict(table)) for table in tables]
    tensors = [(x, x.clone()) for t in tables for x in t.values() if isinstance(x, torch.Tensor)]

    def restore() -> None:
        for table, entries in saved:
            table.clear()
            table.update(entries)
        for tensor, value in tensors:
            tensor.resize_(value.shape).copy_(value)

    return restore
