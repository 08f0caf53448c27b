"""Run torchao's own pipeline with our steps in it: for one call, or for the whole process."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from torch.fx import GraphModule

from . import _compat, pipeline, prepare
from .collector import collector_paused
from .errors import warn
from .observing.checks import device_of
from .options import Options, check_options
from .steps import constants, fold_ptq, fold_qat, fuse_qat, modes


class _Step(NamedTuple):
    """A global of torchao's, and what takes its place."""

    module: ModuleType
    name: str
    ours: Callable[..., Any]
    loss: str  # what the user loses if torchao no longer has this step
    wraps: bool = False  # Ours gets torchao's function as its first argument.
    since: tuple[int, int] = _compat.OLDEST

    def current(self) -> Any:
        """What is there now, apart from `install()`."""
        function = getattr(self.module, self.name, None)
        return function.replaced if isinstance(function, _Installed) else function

    def applies(self) -> bool:
        """This torchao has the step, and no other library has put in one of its own."""
        function = self.current()
        always = self.wraps or self.name == "prepare"
        return function is not None and (always or _compat.is_torchaos(function))

    def bound(self) -> Callable[..., Any]:
        return functools.partial(self.ours, self.current()) if self.wraps else self.ours


def _caller(name: str) -> Any:
    """An argument of the call of torchao's `prepare_pt2e` or `prepare_qat_pt2e` that is running."""
    frame = _compat.running_frame("prepare_pt2e", "prepare_qat_pt2e")
    return frame and frame.f_locals[name]


def _begin(stock: Any, model: GraphModule, options: Options | None = None) -> Any:
    return pipeline.begin(stock, model, options or _options or Options(), _caller("quantizer"))


def _afresh(
    quantizer: Any,
    is_qat: bool,
    source: GraphModule,
    options: Options,
    like: GraphModule,
    writes: str,
) -> GraphModule:
    run = prepare_qat_pt2e if is_qat else prepare_pt2e
    fresh = copy.deepcopy(source).to(device_of(like))
    model = run(fresh, quantizer, options=dataclasses.replace(options, writes=writes))
    if (is_training := _compat.switched_to_train(like)) is not None:
        (move_exported_model_to_train if is_training else move_exported_model_to_eval)(model)
    return model


def _observe(
    model: GraphModule,
    node_name_to_scope: Any,
    is_qat: bool,
    obs_or_fq_callback: Any = None,
    options: Options | None = None,
) -> GraphModule:
    return pipeline.observe(
        model,
        node_name_to_scope,
        is_qat,
        obs_or_fq_callback,
        options=options or _options or Options(),
        watchers=_watchers,
        again=functools.partial(_afresh, _caller("quantizer"), is_qat),
    )


def _replace_observers(stock: Callable[..., GraphModule], model: GraphModule) -> GraphModule:
    return pipeline.replace_observers(stock, model, watchers=_watchers)


_FLOW, _SWITCH, _STOCK = _compat.pipeline, _compat.switching, _compat.stock
_paused = collector_paused()
_WRITES, _NORMS = "In-place writes can be lost", "Batch norms can be folded wrongly"
_SETTINGS = "eps, momentum and dropout's p can be reset"
STEPS = (
    # prepare_pt2e and prepare_qat_pt2e
    _Step(_FLOW, "_get_node_name_to_scope", _begin, _WRITES, wraps=True),
    _Step(_FLOW, "_fuse_conv_bn_", _paused(fold_ptq.fold_into_convs), _NORMS),
    _Step(_FLOW, "_fuse_linear_bn_", _paused(fold_ptq.fold_into_linears), _NORMS, since=(0, 17)),
    _Step(_FLOW, "_fuse_conv_bn_qat", _paused(fuse_qat.fuse_norms), _SETTINGS),
    _Step(_FLOW, "prepare", _observe, "Sharing can recurse"),
    # convert_pt2e
    _Step(
        _FLOW,
        "_convert_to_reference_decomposed_fx",
        _replace_observers,
        "Nested subgraphs can be deleted, and ops that are kept in float may not lower",
        wraps=True,
    ),
    _Step(_FLOW, "_fold_conv_bn_qat", _paused(fold_qat.fold_fused_norms), _NORMS),
    _Step(
        _FLOW,
        "constant_fold",
        constants.fold_constants,
        "Written buffers can be frozen",
        wraps=True,
    ),
    # move_exported_model_to_eval and move_exported_model_to_train
    _Step(_SWITCH, "_replace_dropout", _paused(modes.switch_dropouts), _SETTINGS),
    _Step(_SWITCH, "_replace_batchnorm", _paused(modes.switch_norms), _SETTINGS),
    # what other projects import
    _Step(_STOCK, "_get_edge_or_node_to_group_id", prepare._get_edge_or_node_to_group_id, ""),
    _Step(_STOCK, "_get_obs_or_fq_map", prepare._get_obs_or_fq_map, ""),
)

_lock = threading.Lock()
_installed: dict[_Step, _Installed] = {}
_options: Options | None = None
_watchers: tuple[pipeline.Watcher, ...] = ()


class _Installed:
    """Stands in torchao's module. If a library keeps it past `uninstall()`, it steps aside."""

    def __init__(self, step: _Step) -> None:
        self.step, self.replaced, self.ours = step, step.current(), step.bound()
        self.__name__ = step.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.ours if self.step in _installed else self.replaced)(*args, **kwargs)


@functools.cache
def _warn_of_legacy_flow() -> None:
    message = (
        f"torchao {_compat.torchao_version()} hands quantizers from torch.ao to torch's older copy "
        "of the flow, where nothing of torchao_pt2e_fix runs. Use a quantizer that derives from "
        "torchao.quantization.pt2e.quantizer.Quantizer."
    )
    warn("bypassed", message, category=UserWarning)


def _run_legacy(stock: Callable[..., GraphModule], *args: Any, **kwargs: Any) -> GraphModule:
    _warn_of_legacy_flow()
    return stock(*args, **kwargs)


def _all_steps() -> Iterator[_Step]:
    """The table, and what torchao 0.13 to 0.15 need besides."""
    yield from STEPS
    if legacy := _compat.legacy_pipeline():
        is_ours = "_is_torchao_prepared_do_not_use_outside_this_file"
        yield _Step(_FLOW, is_ours, pipeline.stays_with_torchao, "", wraps=True)
        for name in ("prepare_pt2e", "prepare_qat_pt2e"):
            yield _Step(legacy, name, _run_legacy, "", wraps=True)


def _warn_of_missing_steps(*modules: ModuleType) -> None:
    for step in STEPS:
        is_expected = step.module in modules and _compat.is_at_least(step.since)
        if is_expected and not _compat.calls(step.module, step.name):
            message = (
                f"torchao {_compat.torchao_version()} no longer calls {step.name}, so ours does "
                f"not run in its place. {step.loss}, as with stock. Upgrade torchao_pt2e_fix, or "
                "use a torchao that docs/releases.md lists."
            )
            warn("step-missing", message)


def _rebind(step: _Step, old: Any, new: Any) -> None:
    """Replace a global, and also the copies that projects have imported from stock's `prepare`."""
    modules = list(sys.modules.values()) if step.module is _STOCK else [step.module]
    for module in modules:
        if isinstance(module, ModuleType):
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            if names.get(step.name) is old:
                names[step.name] = new


def install(options: Options | None = None) -> None:
    """Make torchao's own entry points use our steps in this process.

    Calling it again only replaces the options, and keeps them if it is given none.
    """
    global _options
    check_options(options)
    _compat.check()
    _warn_of_missing_steps(_FLOW, _SWITCH)
    with _lock:
        _options = options or _options
        for step in _all_steps():
            present = getattr(step.module, step.name, None)
            if step.applies() and (step not in _installed or present is _installed[step].replaced):
                _installed[step] = _Installed(step)
                _rebind(step, present, _installed[step])


def uninstall() -> None:
    """Give torchao back what it had before `install()`."""
    global _options
    with _lock:
        for step, installed in _installed.items():
            _rebind(step, installed, installed.replaced)
        _installed.clear()
        _options = None


def is_installed() -> bool:
    """Whether torchao's own entry points use our steps now."""
    ours = [installed for step, installed in _installed.items() if step.name == "prepare"]
    return bool(ours) and _FLOW.prepare is not ours[0].replaced


@contextmanager
def watched_by(watcher: pipeline.Watcher) -> Iterator[None]:
    """Tell `watcher` of each model that goes through our steps, by any entry point."""
    global _watchers
    _watchers = (*_watchers, watcher)
    try:
        yield
    finally:
        _watchers = tuple(other for other in _watchers if other is not watcher)


def _entry_point(
    module: ModuleType, name: str, model: GraphModule, options: Options | None = None
) -> Callable[..., GraphModule]:
    check_options(options)
    _compat.check()
    if not isinstance(model, GraphModule):
        raise TypeError(
            f"{name.lstrip('_')} takes a GraphModule, not a {type(model).__name__}. "
            "Start from torch.export.export(model, inputs).module()."
        )
    _warn_of_missing_steps(module)
    steps = {s.name: s.bound() for s in _all_steps() if s.module is module and s.applies()}
    steps["prepare"] = functools.partial(_observe, options=options)
    if first := steps.get("_get_node_name_to_scope"):
        steps["_get_node_name_to_scope"] = functools.partial(first, options=options)
    return _compat.with_steps(module, name, steps)


def _prepare(name: str, model: GraphModule, quantizer: Any, options: Options | None) -> GraphModule:
    run = _entry_point(_FLOW, name, model, options)
    if _compat.is_legacy_quantizer(quantizer):
        _warn_of_legacy_flow()
    return run(model, quantizer)


def prepare_pt2e(
    model: GraphModule, quantizer: Any, *, options: Options | None = None
) -> GraphModule:
    """torchao's `prepare_pt2e` with our steps. It patches nothing.

    Without `options`, it uses those that `install()` was given, if any.
    """
    return _prepare("prepare_pt2e", model, quantizer, options)


def prepare_qat_pt2e(
    model: GraphModule, quantizer: Any, *, options: Options | None = None
) -> GraphModule:
    """torchao's `prepare_qat_pt2e` with our steps. See `prepare_pt2e`."""
    return _prepare("prepare_qat_pt2e", model, quantizer, options)


def convert_pt2e(model: GraphModule, *args: Any, **kwargs: Any) -> GraphModule:
    """torchao's `convert_pt2e` with our steps, and with its arguments. It patches nothing."""
    return _entry_point(_FLOW, "convert_pt2e", model)(model, *args, **kwargs)


def move_exported_model_to_eval(model: GraphModule) -> GraphModule:
    """torchao's function of this name with our steps, which keep eps, momentum and p."""
    return _entry_point(_SWITCH, "_move_exported_model_to_eval", model)(model)


def move_exported_model_to_train(model: GraphModule) -> GraphModule:
    """The reverse of `move_exported_model_to_eval`."""
    return _entry_point(_SWITCH, "_move_exported_model_to_train", model)(model)
