"""Export each of torchao's patterns once, so that stock can get through a thousand models.

Stock's convert exports some hundred small patterns for every model with a batch norm, which takes
half a minute, and XNNPACK's quantizer exports sixteen. They depend on no model. Each lowering also
has torch look up every composite op again, some hundred times. Never time stock with this on.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch._export import utils as export_utils
from torch.fx import GraphModule
from torchao.quantization.pt2e import utils

_NAME = "_get_aten_graph_module_for_pattern"
_export_pattern = getattr(utils, _NAME)
_exported: dict[Hashable, GraphModule] = {}


def _key(value: Any) -> Hashable:
    """Equal for patterns that are the same code over the same values, and for like tensors."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, torch.nn.Module):
        settings = sorted(item for item in vars(value).items() if not item[0].startswith("_"))
        return _key([type(value).forward, repr(value), settings])
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, types.FunctionType):
        return value.__code__, _key([cell.cell_contents for cell in value.__closure__ or ()])
    return tuple(map(_key, value)) if isinstance(value, list | tuple) else value


def _cached(*args: Any, **kwargs: Any) -> GraphModule:
    key = _key([args, sorted(kwargs.items())])
    if key not in _exported:
        _exported[key] = _export_pattern(*args, **kwargs)
    return GraphModule(_exported[key], copy.deepcopy(_exported[key].graph))


def _rebind(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(_NAME) is old:
            setattr(module, _NAME, new)


@contextlib.contextmanager
def patterns_cached() -> Iterator[None]:
    _rebind(_export_pattern, _cached)
    look_up = export_utils._materialize_cpp_cia_ops
    export_utils._materialize_cpp_cia_ops = functools.cache(look_up)
    try:
        yield
    finally:
        export_utils._materialize_cpp_cia_ops = look_up
        _rebind(_cached, _export_pattern)
