"""torchao's entry points and the steps that they call, as each release has them."""

import functools
import importlib.util
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .names import (
    TORCHAO_FOLDER,
    ConstantFolder,
    PrepareCustomConfig,
    QConfigMapping,
    fold_bn_weights_into_conv_node,
    is_torchaos,
    save_state,
    torchaos_flow,
    torchaos_prepare,
)
from .releases import NEWEST, OLDEST, CompatibilityError, release_of, torchao_version
from .tensors import higher_order_name

CALL = "torchao_pt2e_fix_call"  # among the locals of an entry point. See `hosting/slots.py`.
_PARAMETERS = ["model", "node_name_to_scope", "is_qat", "obs_or_fq_callback"]
# From 0.18 on, stock follows the destination of an in-place op back to a buffer.
STOCK_TRACES_BUFFER_WRITES = hasattr(ConstantFolder, "_is_mutable_buffer")


@functools.cache
def _as_shipped(module: types.ModuleType) -> dict[str, types.FunctionType]:
    """Return the module's own functions, even if a library has since wrapped or replaced them.

    They come from a second, private import of the module.
    """
    assert module.__spec__
    assert module.__spec__.loader
    duplicate = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(duplicate)
    return {
        name: value
        for name, value in vars(duplicate).items()
        if isinstance(value, types.FunctionType) and value.__globals__ is vars(duplicate)
    }


def _names_in(entry_point: str) -> tuple[str, ...]:
    return _as_shipped(torchaos_flow)[entry_point].__code__.co_names


@functools.cache
def _warn_of_newer_release() -> None:
    warnings.warn(
        f"torchao {torchao_version()} is newer than the {NEWEST[0]}.{NEWEST[1]} that "
        "torchao_pt2e_fix was checked with. Compare the results with stock's, or upgrade "
        "torchao_pt2e_fix.",
        stacklevel=4,
    )


def check_torchao() -> None:
    """Raise `CompatibilityError` unless our `prepare` can stand in for the installed one."""
    release = release_of(torchao_version())
    if release and release < OLDEST:
        raise CompatibilityError("it is older than 0.13")
    parameters = list(inspect.signature(_as_shipped(torchaos_prepare)["prepare"]).parameters)
    if parameters != _PARAMETERS:
        raise CompatibilityError(f"its prepare takes {parameters}, not {_PARAMETERS}")
    for name in ("prepare_pt2e", "prepare_qat_pt2e"):
        if "prepare" not in _names_in(name):
            raise CompatibilityError(f"its {name} does not call prepare")
    if release and release < (0, 18) and release_of(torch.__version__) >= (2, 13):
        raise CompatibilityError("its convert_pt2e fails on torch 2.13 and later")
    if release > NEWEST:
        _warn_of_newer_release()


def require_graph_module(model: object, function: str) -> None:
    """Raise unless `model` is an exported model. `function` is for the message."""
    if not isinstance(model, GraphModule):
        raise TypeError(
            f"{function} takes a GraphModule, not a {type(model).__name__}. "
            "Start from torch.export.export(model, inputs).module()."
        )


def is_called_in(module: types.ModuleType, name: str) -> bool:
    """Whether one of the module's own functions uses its global `name`."""
    return any(name in function.__code__.co_names for function in _as_shipped(module).values())


def with_steps(
    module: types.ModuleType, name: str, steps: Mapping[str, object]
) -> Callable[..., Any]:
    """Return torchao's function `name`, calling `steps` in the place of its globals so named.

    Its code runs over a private copy of the globals, so other threads see no change.
    """
    scope: dict[str, Any] = {**vars(module), **steps}
    own = _as_shipped(module)[name]
    scope[name] = types.FunctionType(own.__code__, scope, name, own.__defaults__)
    scope[name].__kwdefaults__ = own.__kwdefaults__
    return scope[name]


def running_frame(*names: str, outside: types.FrameType | None = None) -> types.FrameType | None:
    """The innermost call of a function of torchao's with one of these names."""
    frame = outside.f_back if outside else inspect.currentframe()
    while frame and not (
        frame.f_code.co_name in names and frame.f_code.co_filename.startswith(TORCHAO_FOLDER)
    ):
        frame = frame.f_back
    return frame


def replaced_helpers() -> dict[str, Any]:
    """The helpers of stock's `prepare` that another library has replaced."""
    current = {
        name: getattr(torchaos_prepare, name, None)
        for name in _as_shipped(torchaos_prepare)
        if name != "prepare"
    }
    return {
        name: function
        for name, function in current.items()
        if not is_torchaos(function)
        and not type(function).__module__.startswith(f"{__name__.partition('.')[0]}.")
    }


def legacy_pipeline() -> Any:
    """torch's older copy of the flow, if this torchao hands `torch.ao` quantizers to it."""
    name = "torch.ao.quantization.quantize_pt2e"
    return importlib.import_module(name) if name in _names_in("prepare_pt2e") else None


def is_legacy_quantizer(quantizer: object) -> bool:
    legacy = legacy_pipeline()
    return legacy is not None and isinstance(quantizer, legacy.Quantizer)


def stock_gives_new_bias_a_value(layer: Node) -> bool:
    """Whether the bias that stock's fold adds to this conv or linear has `meta["val"]`."""
    names = inspect.unwrap(fold_bn_weights_into_conv_node).__code__.co_names
    return "fake_mode" in names and layer.target is not torch.ops.aten.linear.default


def prepares_bodies_of(loop: str) -> bool:
    """Whether the installed `prepare_pt2e` goes on into the bodies of `scan` or `while_loop`."""
    return loop in _names_in("prepare_pt2e")


def loop_bodies(model: GraphModule) -> list[str]:
    """The names of the subgraphs that the installed `prepare_pt2e` goes on to prepare."""
    position = {op: at for op, at in (("scan", 0), ("while_loop", 1)) if prepares_bodies_of(op)}
    bodies = []
    for node in model.graph.nodes:
        name = higher_order_name(node)
        if name in position:
            bodies.append(str(node.args[position[name]].target))
    return bodies


def mark_prepared(model: GraphModule, scopes: dict[str, tuple[str, type]], is_qat: bool) -> None:
    """Leave the record that `convert_pt2e` looks for."""
    save_state(model, {}, scopes, PrepareCustomConfig(), {}, QConfigMapping(), is_qat, set())


def prepare_record(model: GraphModule) -> Any:
    """The record that `mark_prepared` left, which a deep copy keeps, or None."""
    return model.meta.get("_observed_graph_module_attrs")


def prepared_for_qat(model: GraphModule) -> bool | None:
    """Whether the model was prepared for QAT, or None if it was never prepared."""
    return getattr(prepare_record(model), "is_qat", None)


def forget_converted_models() -> None:
    """Clear torchao's cache of each model's device, which keeps every converted model alive."""
    for module, name in (
        ("torchao.utils", "_assert_and_get_unique_device"),
        ("torch.ao.quantization.fx.utils", "assert_and_get_unique_device"),
    ):
        function = getattr(sys.modules.get(module), name, None)
        if clear := getattr(function, "cache_clear", None):
            clear()
