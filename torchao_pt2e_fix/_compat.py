"""Every private torch or torchao name that we use, and every difference between releases."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Hashable
from importlib import metadata
from typing import Any, TypeGuard

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

OLDEST, NEWEST = (0, 13), (0, 18)
# The torchao that goes with each torch.
_TORCHAO_FOR = {
    (2, 8): "0.13.0",
    (2, 9): "0.15.0",
    (2, 10): "0.16.0",
    (2, 11): "0.17.0",
    (2, 12): "0.17.0",
    (2, 13): "0.18.0",
}
_PARAMETERS = ["model", "node_name_to_scope", "is_qat", "obs_or_fq_callback"]


def torchao_version() -> str:
    try:
        return sys.modules["torchao"].__version__
    except (KeyError, AttributeError):  # It did not import.
        found = metadata.distributions(name="torchao")
        return next((distribution.version for distribution in found), "(not installed)")


def _release(version: str) -> tuple[int, ...]:
    """(major, minor), or () for a source tree that was never installed."""
    match = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()


def _remedy() -> str:
    fitting = [ao for torch_, ao in _TORCHAO_FOR.items() if torch_ <= _release(torch.__version__)]
    if not fitting:
        return "Install torch 2.8 or later"
    return f"Install torchao {fitting[-1]}, which fits this torch"


class CompatibilityError(ImportError):
    """The installed torch and torchao are not a pair that this package can work with."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"torchao_pt2e_fix cannot use torchao {torchao_version()} with torch "
            f"{torch.__version__}: {problem}. Nothing was patched. {_remedy()}; "
            "docs/releases.md lists the tested pairs."
        )


try:
    from torch._subclasses import FakeTensor
    from torch.ao.quantization import QConfigMapping
    from torch.ao.quantization.fx._equalize import is_equalization_observer
    from torch.ao.quantization.fx.custom_config import PrepareCustomConfig
    from torch.ao.quantization.fx.prepare import _save_state
    from torch.fx.passes.shape_prop import _extract_tensor_metadata
    from torch.utils._pytree import tree_leaves, tree_map_only, tree_unflatten
    from torchao.quantization.pt2e import DerivedObserverOrFakeQuantize
    from torchao.quantization.pt2e.constant_fold import ConstantFolder
    from torchao.quantization.pt2e.convert import (
        _replace_observer_with_quantize_dequantize_node_decomposed as _convert_observer,
    )
    from torchao.quantization.pt2e.fake_quantize import (
        FakeQuantize,
        FixedQParamsFakeQuantize,
        FusedMovingAvgObsFakeQuantize,
    )
    from torchao.quantization.pt2e.observer import (
        FixedQParamsObserver,
        MinMaxObserver,
        PartialWrapper,
    )
    from torchao.quantization.pt2e.observer import _is_activation_post_process as is_observer
    from torchao.quantization.pt2e.quantizer import (
        DerivedQuantizationSpec,
        FixedQParamsQuantizationSpec,
        QuantizationSpec,
        QuantizationSpecBase,
        SharedQuantizationSpec,
    )
    from torchao.quantization.pt2e.utils import fold_bn_weights_into_conv_node, to_underlying_dtype

    pipeline: Any = importlib.import_module("torchao.quantization.pt2e.quantize_pt2e")
    stock: Any = importlib.import_module("torchao.quantization.pt2e.prepare")
    switching: Any = importlib.import_module("torchao.quantization.pt2e.export_utils")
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
    "MinMaxObserver",
    "PartialWrapper",
    "QuantizationSpec",
    "QuantizationSpecBase",
    "SharedQuantizationSpec",
    "is_equalization_observer",
    "is_observer",
    "tree_leaves",
    "tree_map_only",
]

Q_ANNOTATION_KEY = "quantization_annotation"
FROM_NODE_KEY = "from_node"
IMMUTABLE = (int, float, type(None), torch.dtype, torch.qscheme)
_TABLES = (dict, set)  # what a module keeps its parts and hooks in
_TORCHAO = os.path.dirname(pipeline.__file__) + os.sep
# From 0.18 on, stock follows the destination of an in-place op back to a buffer.
STOCK_TRACES_BUFFER_WRITES = hasattr(ConstantFolder, "_is_mutable_buffer")
# What a strict export records for an op, apart from its result.
PATTERN_METADATA = (
    *("stack_trace", "nn_module_stack", "source_fn_stack", "from_node", "torch_fn"),
    *("original_aten", "seq_nr"),
)


@functools.cache
def _as_shipped(module: types.ModuleType) -> dict[str, Any]:
    """The module's own functions, from a private second import: any name may since be wrapped."""
    assert module.__spec__ and module.__spec__.loader
    twin = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(twin)
    return {
        name: value
        for name, value in vars(twin).items()
        if isinstance(value, types.FunctionType) and value.__globals__ is vars(twin)
    }


def _names_in(entry_point: str) -> tuple[str, ...]:
    return _as_shipped(pipeline)[entry_point].__code__.co_names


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
    parameters = list(inspect.signature(_as_shipped(stock)["prepare"]).parameters)
    if parameters != _PARAMETERS:
        raise CompatibilityError(f"its prepare takes {parameters}, not {_PARAMETERS}")
    for name in ("prepare_pt2e", "prepare_qat_pt2e"):
        if "prepare" not in _names_in(name):
            raise CompatibilityError(f"its {name} does not call prepare")
    if release and release < (0, 18) and _release(torch.__version__) >= (2, 13):
        raise CompatibilityError("its convert_pt2e fails on torch 2.13 and later")
    if release > NEWEST:
        _warn_of_newer_release()


def calls(module: types.ModuleType, name: str) -> bool:
    """Whether one of the module's own functions uses its global `name`."""
    return any(name in function.__code__.co_names for function in _as_shipped(module).values())


def is_at_least(release: tuple[int, int]) -> bool:
    return (_release(torchao_version()) or NEWEST) >= release


def with_steps(module: types.ModuleType, name: str, steps: dict[str, Any]) -> Callable[..., Any]:
    """torchao's own function `name`, calling `steps` in the place of its globals of those names.

    Its code runs over a private copy of the globals, so other threads see no change.
    """
    scope = {**vars(module), **steps}
    own = _as_shipped(module)[name]
    scope[name] = types.FunctionType(own.__code__, scope, name, own.__defaults__)
    scope[name].__kwdefaults__ = own.__kwdefaults__
    return scope[name]


def is_torchaos(function: Any) -> bool:
    """Whether torchao's own code runs. `functools.wraps` can fake the module, but not the file."""
    return isinstance(function, types.FunctionType) and function.__code__.co_filename.startswith(
        _TORCHAO
    )


def replaced_helpers() -> dict[str, Any]:
    """The helpers of stock's `prepare` that another library has replaced."""
    current = {name: getattr(stock, name, None) for name in _as_shipped(stock) if name != "prepare"}
    return {
        name: function
        for name, function in current.items()
        if not is_torchaos(function) and not type(function).__module__.startswith(f"{__package__}.")
    }


def legacy_pipeline() -> Any:
    """torch's older copy of the flow, if this torchao hands `torch.ao` quantizers to it."""
    name = "torch.ao.quantization.quantize_pt2e"
    return importlib.import_module(name) if name in _names_in("prepare_pt2e") else None


def is_legacy_quantizer(quantizer: Any) -> bool:
    legacy = legacy_pipeline()
    return legacy is not None and isinstance(quantizer, legacy.Quantizer)


def is_legacy_observer(module: torch.nn.Module) -> bool:
    return any(base.__module__.startswith("torch.ao.quantization.") for base in type(module).mro())


def stock_gives_new_bias_a_value(layer: Node) -> bool:
    """Whether the bias that stock's fold adds to this conv or linear has `meta["val"]`."""
    names = inspect.unwrap(fold_bn_weights_into_conv_node).__code__.co_names
    return "fake_mode" in names and layer.target is not torch.ops.aten.linear.default


def higher_order_name(node: Node) -> str | None:
    target: Any = node.target
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None


def prepares_bodies_of(loop: str) -> bool:
    """Whether the installed `prepare_pt2e` goes on into the bodies of `scan` or `while_loop`."""
    return loop in _names_in("prepare_pt2e")


def loop_bodies(model: GraphModule) -> list[str]:
    """The names of the subgraphs that the installed `prepare_pt2e` goes on to prepare."""
    position = {op: at for op, at in (("scan", 0), ("while_loop", 1)) if prepares_bodies_of(op)}
    return [
        str(node.args[position[name]].target)
        for node in model.graph.nodes
        if (name := higher_order_name(node)) in position
    ]


def is_fake(value: Any) -> TypeGuard[FakeTensor]:
    return isinstance(value, FakeTensor)


def is_erased(node: Node) -> bool:
    return node._erased


def schema_of(target: Any) -> Any:
    return getattr(target, "_schema", None)


def is_composite(target: Any) -> bool:
    """Whether the operator is made of others, and so is not bound by its schema's aliasing."""
    return target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for living tensors, real or fake, that share their storage."""
    try:
        return tensor.untyped_storage()._cdata
    except RuntimeError:  # It is sparse, or a subclass with no storage.
        return id(tensor)


def run_on_fakes(node: Node, near: Node | None = None) -> Any:
    """What the node's op gives for its operands' fake tensors. A constructor needs one `near`."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    target: Any = node.target
    values = [other.meta.get("val") for other in (*node.all_input_nodes, near) if other]
    fakes = filter(is_fake, tree_leaves(values))
    with next(fakes).fake_mode, torch.no_grad():
        return target(*args, **kwargs)


def set_value(node: Node, value: Any) -> None:
    """Record a node's fake result, as export does."""
    node.meta["val"] = value
    if isinstance(value, torch.Tensor):
        node.meta["tensor_meta"] = _extract_tensor_metadata(value)


def example_size(size: Any) -> Any:
    """A size, or what a dynamic size was at export. None if it depends on the data."""
    return size if isinstance(size, int) else size.node.hint


def integer_limits(dtype: Any) -> tuple[int, int] | None:
    """The least and the greatest value that the quantize ops accept for `dtype`."""
    try:
        limits = torch.iinfo(to_underlying_dtype(dtype))
    except (AssertionError, TypeError, KeyError):
        return None
    return limits.min, limits.max


def behaves_as_torchaos(observer: Any) -> bool:
    """Whether the observer runs and converts by torchao's own code."""
    parts = (observer, getattr(observer, "activation_post_process", observer))
    is_plain = all(is_torchaos(getattr(type(part), "forward", None)) for part in parts)
    return is_plain and not hasattr(observer, "convert")


def is_own_observer_class(value: Any) -> bool:
    """Whether it is one of torchao's observer classes, and is still built by torchao's code."""
    is_there = isinstance(value, type) and value.__module__ == MinMaxObserver.__module__
    return is_there and is_torchaos(value.__init__)


def is_flat_module(module: torch.nn.Module) -> bool:
    """Whether it holds only buffers and plain values: no child, parameter, hook or other object."""
    held = [value for name, value in vars(module).items() if name != "_buffers"]
    return all(
        not value if isinstance(value, _TABLES) else isinstance(value, IMMUTABLE) for value in held
    )


def copy_flat_module(module: torch.nn.Module) -> torch.nn.Module:
    """A deep copy of such a module. `copy.deepcopy` is slower than building a new observer."""
    twin = object.__new__(type(module))
    state = vars(twin)
    for name, value in vars(module).items():
        state[name] = value.copy() if isinstance(value, _TABLES) else value
    for name, buffer in module._buffers.items():
        twin._buffers[name] = None if buffer is None else buffer.clone()
    return twin


def as_converted(observer: torch.nn.Module, example: Any) -> GraphModule:
    """What `convert_pt2e` puts in the place of `observer`, for tensors like the fake `example`."""
    graph = Graph()
    tensor = graph.placeholder("x")
    if example is not None:
        tensor.meta["val"] = example
    graph.output(call := graph.call_module("observer", (tensor,)))
    model = GraphModule({"observer": observer}, graph)
    _convert_observer(model, call, {"observer": observer}, {}, {})
    return GraphModule(model, graph)


def example_arguments(model: GraphModule) -> dict[str, Any]:
    """Each parameter of `forward`, with the placeholders in the structure that it takes."""
    placeholders = model.graph.find_nodes(op="placeholder")
    info = getattr(model.graph._codegen, "pytree_info", None)
    if info is None:
        return {str(node.target): node for node in placeholders}
    values = tree_unflatten(placeholders, info.in_spec)
    if len(values) == 2 and isinstance(values[0], tuple) and isinstance(values[1], dict):
        values = (*values[0], *values[1].values())
    names = inspect.signature(model.forward).parameters
    return dict(zip(names, values, strict=False))


def add_replace_hook(model: GraphModule, hook: Callable[..., None]) -> None:
    """Call `hook(old, new, user)` before `user` takes the node named `new` for `old`."""
    if hook not in model._replace_hooks:
        model._register_replace_node_hook(hook)


def add_erase_hook(model: GraphModule, hook: Callable[[Node], None]) -> None:
    """Call `hook(node)` before a node is erased."""
    if hook not in model._erase_node_hooks:
        model._register_erase_node_hook(hook)


def remove_erase_hook(model: GraphModule, hook: Callable[[Node], None]) -> None:
    """The hook may be running."""
    model._erase_node_hooks = [other for other in model._erase_node_hooks if other is not hook]


def add_state_hooks(
    model: GraphModule, saving: Callable[..., None] | None, loading: Callable[..., None]
) -> None:
    """Both get the model first. Unlike torch's public call, this takes a bound method."""
    if saving:
        model._register_state_dict_hook(saving)
    model.register_load_state_dict_pre_hook(loading)


def _copy_with_hooks(model: GraphModule) -> GraphModule:
    twin = GraphModule.__copy__(model)
    twin._replace_hooks, twin._erase_node_hooks = (
        model._replace_hooks[:],
        model._erase_node_hooks[:],
    )
    keep_hooks_in_copies(twin)
    return twin


def keep_hooks_in_copies(model: GraphModule) -> None:
    """`copy.copy` drops a model's torch.fx hooks. Each GraphModule has a class of its own."""
    kind: Any = type(model)
    kind.__copy__ = _copy_with_hooks
    add_deepcopy_hook(model, keep_hooks_in_copies)


def take_over(model: GraphModule, other: GraphModule) -> None:
    """Give `model` the graph and the parts of `other`. An optimizer keeps its parameters."""
    own = dict(model.named_parameters(remove_duplicate=False))
    for name, _ in list(other.named_parameters(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        if name in own:
            setattr(other.get_submodule(path), leaf, own[name])
    for table in ("_modules", "_parameters", "_buffers"):
        vars(model)[table] = vars(other)[table]
    model.meta.update(other.meta)
    model.graph = other.graph


def switched_to_train(model: GraphModule) -> bool | None:
    """The mode that the model was last switched to, or None if it never was."""
    return getattr(model, "_exported_training", None)


def running_frame(*names: str) -> types.FrameType | None:
    """The innermost call of a function of torchao's with one of these names."""
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name in names and frame.f_code.co_filename.startswith(_TORCHAO)
    ):
        frame = frame.f_back
    return frame


def add_deepcopy_hook(model: GraphModule, hook: Callable[[GraphModule], None]) -> None:
    if hook not in model._deepcopy_hooks:
        model._register_deepcopy_hook(hook)


def has_replace_hooks(model: GraphModule) -> bool:
    return bool(getattr(model, "_replace_hooks", None))


def has_create_hooks(model: GraphModule) -> bool:
    return bool(getattr(model, "_create_node_hooks", None))


def copy_graph(graph: Graph, copies: dict[Node, Node]) -> Graph:
    """Like `copy.deepcopy`, which warns about the calling convention that it also copies."""
    twin = Graph()
    copies[graph.output_node()] = twin.output(twin.graph_copy(graph, copies))
    twin.set_codegen(graph._codegen)
    return twin


def mark_prepared(model: GraphModule, scopes: dict[str, tuple[str, type]], is_qat: bool) -> None:
    """Leave the record that `convert_pt2e` looks for."""
    _save_state(model, {}, scopes, PrepareCustomConfig(), {}, QConfigMapping(), is_qat, set())


def prepare_record(model: GraphModule) -> Any:
    """The record that `mark_prepared` left, which a deep copy keeps, or None."""
    return model.meta.get("_observed_graph_module_attrs")


def prepared_for_qat(model: GraphModule) -> bool | None:
    """Whether the model was prepared for QAT, or None if it was never prepared."""
    return getattr(prepare_record(model), "is_qat", None)
