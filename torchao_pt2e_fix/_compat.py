"""Every private torch or torchao name that we use, and every difference between releases."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import sys
import types
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, GraphModule, Node

EdgeOrNode: TypeAlias = Node | tuple[Node, Node]

OLDEST, NEWEST = (0, 13), (0, 18)
_PARAMETERS = ["model", "node_name_to_scope", "is_qat", "obs_or_fq_callback"]


def torchao_version() -> str:
    try:
        return sys.modules["torchao"].__version__
    except (KeyError, AttributeError):  # It did not import.
        found = metadata.distributions(name="torchao")
        return next((distribution.version for distribution in found), "(not installed)")


class CompatibilityError(ImportError):
    """The installed torch and torchao are not a pair that this package can work with."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"torchao_pt2e_fix cannot use torchao {torchao_version()} with torch "
            f"{torch.__version__}: {problem}. Nothing was patched. Install torchao 0.13 to 0.18 "
            "with the torch of its time, such as torchao 0.18.0 with torch 2.13.0; "
            "docs/releases.md lists the tested pairs."
        )


try:
    from torch._subclasses import FakeTensor
    from torch.ao.quantization import QConfigMapping
    from torch.ao.quantization.fx._equalize import is_equalization_observer
    from torch.ao.quantization.fx.custom_config import PrepareCustomConfig
    from torch.ao.quantization.fx.prepare import _save_state
    from torch.utils._pytree import tree_map_only
    from torchao.quantization.pt2e import DerivedObserverOrFakeQuantize
    from torchao.quantization.pt2e.fake_quantize import (
        FakeQuantize,
        FixedQParamsFakeQuantize,
        FusedMovingAvgObsFakeQuantize,
    )
    from torchao.quantization.pt2e.observer import FixedQParamsObserver, PartialWrapper
    from torchao.quantization.pt2e.observer import _is_activation_post_process as is_observer
    from torchao.quantization.pt2e.quantizer import (
        DerivedQuantizationSpec,
        FixedQParamsQuantizationSpec,
        QuantizationSpec,
        QuantizationSpecBase,
        SharedQuantizationSpec,
    )

    pipeline: Any = importlib.import_module("torchao.quantization.pt2e.quantize_pt2e")
    stock: Any = importlib.import_module("torchao.quantization.pt2e.prepare")
except Exception as error:  # A mismatched pair fails in many ways, AttributeError among them.
    raise CompatibilityError(f"importing its PT2E flow failed with {error!r}") from error

__all__ = [
    "DerivedObserverOrFakeQuantize",
    "DerivedQuantizationSpec",
    "FakeQuantize",
    "FixedQParamsFakeQuantize",
    "FixedQParamsObserver",
    "FixedQParamsQuantizationSpec",
    "FusedMovingAvgObsFakeQuantize",
    "PartialWrapper",
    "QuantizationSpec",
    "QuantizationSpecBase",
    "SharedQuantizationSpec",
    "is_equalization_observer",
    "is_observer",
    "tree_map_only",
]

Q_ANNOTATION_KEY = "quantization_annotation"
FROM_NODE_KEY = "from_node"
# From 0.18 on, stock leaves unobserved the destination of some in-place ops.
STOCK_SKIPS_BUFFER_WRITES = hasattr(stock, "_is_mutable_buffer_arg")
_ENTRY_POINTS = {
    name: inspect.unwrap(getattr(pipeline, name)) for name in ("prepare_pt2e", "prepare_qat_pt2e")
}


def _release(version: str) -> tuple[int, ...]:
    """(major, minor), or () for a source tree that was never installed."""
    match = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()


@functools.cache
def _warn_of_newer_release() -> None:
    warnings.warn(
        f"torchao {torchao_version()} is newer than the {NEWEST[0]}.{NEWEST[1]} that "
        "torchao_pt2e_fix was checked with. Compare the results with stock's, or upgrade "
        "torchao_pt2e_fix.",
        stacklevel=4,
    )


def check() -> None:
    """Raise `CompatibilityError` unless our `prepare` can stand in for the installed one."""
    release = _release(torchao_version())
    if release and release < OLDEST:
        raise CompatibilityError("it is older than 0.13")
    parameters = list(inspect.signature(stock.prepare).parameters)
    if parameters != _PARAMETERS:
        raise CompatibilityError(f"its prepare takes {parameters}, not {_PARAMETERS}")
    for name, function in _ENTRY_POINTS.items():
        if "prepare" not in function.__code__.co_names:
            raise CompatibilityError(f"its {name} does not call prepare")
    if release and release < (0, 18) and _release(torch.__version__) >= (2, 13):
        raise CompatibilityError("its convert_pt2e fails on torch 2.13 and later")
    if release > NEWEST:
        _warn_of_newer_release()


def entry_point(name: str, prepare: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """torchao's own `prepare_pt2e` or `prepare_qat_pt2e`, calling `prepare` in place of stock's.

    Its code runs over a private copy of its globals, so other threads see no change.
    """
    scope = {**vars(pipeline), "prepare": prepare}
    for key, function in _ENTRY_POINTS.items():
        scope[key] = types.FunctionType(
            function.__code__, scope, key, function.__defaults__, function.__closure__
        )
        scope[key].__kwdefaults__ = function.__kwdefaults__
    return scope[name]


def inside_loop_body() -> bool:
    """Whether `prepare_pt2e` has called itself, as it does for scan and while_loop bodies."""
    code, frame, depth = _ENTRY_POINTS["prepare_pt2e"].__code__, inspect.currentframe(), 0
    while frame is not None:
        depth += frame.f_code is code
        frame = frame.f_back
    return depth > 1


def loop_bodies(model: GraphModule) -> list[str]:
    """The names of the subgraphs that the installed `prepare_pt2e` goes on to prepare."""
    visited = _ENTRY_POINTS["prepare_pt2e"].__code__.co_names
    position = {op: at for op, at in (("scan", 0), ("while_loop", 1)) if op in visited}
    return [
        str(node.args[position[name]].target)
        for node in model.graph.nodes
        if getattr(node.target, "namespace", None) == "higher_order"
        and (name := node.target.name()) in position
    ]


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def is_erased(node: Node) -> bool:
    return node._erased


def schema_of(target: Any) -> Any:
    return getattr(target, "_schema", None)


def has_replace_hooks(model: GraphModule) -> bool:
    return bool(getattr(model, "_replace_hooks", None))


def copy_graph(graph: Graph) -> Graph:
    """Like `copy.deepcopy`, which warns about the calling convention that it also copies."""
    twin = Graph()
    twin.output(twin.graph_copy(graph, {}))
    twin.set_codegen(graph._codegen)
    return twin


def set_args(node: Node, args: Any) -> None:
    """`node.args = args`, at a third of the cost."""
    node._update_args_kwargs(args, node.kwargs)


def call_module_after(
    model: GraphModule, after: Node, name: str, module: torch.nn.Module, argument: Node
) -> Node:
    """Attach `module` under the unused `name`, and add a call of it to the graph."""
    model._modules[name] = module
    graph = after.graph
    with graph.inserting_after(after):
        if vars(model).get("_create_node_hooks"):
            return graph.create_node("call_module", name, (argument,))
        # Given arguments and no name, create_node takes twice as long.
        node = graph.create_node("call_module", name, name=name)
    node._update_args_kwargs((argument,), {})
    return node


def is_all_on(module: torch.nn.Module, device: torch.device) -> bool:
    """Whether `module.to(device)`, which is slow, would have nothing to do."""
    tensors = (*module._buffers.values(), *module._parameters.values())
    return all(tensor is None or tensor.device == device for tensor in tensors) and all(
        child is None or is_all_on(child, device) for child in module._modules.values()
    )


def mark_prepared(model: GraphModule, scopes: dict[str, tuple[str, type]], is_qat: bool) -> None:
    """Leave the record that `convert_pt2e` looks for."""
    _save_state(model, {}, scopes, PrepareCustomConfig(), {}, QConfigMapping(), is_qat, set())


def prepared_for_qat(model: GraphModule) -> bool | None:
    """Whether the model was prepared for QAT, or None if it was never prepared."""
    return getattr(model.meta.get("_observed_graph_module_attrs"), "is_qat", None)
