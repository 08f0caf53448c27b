"""Run torchao's own functions with our steps in them: for one call, or for the whole process."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

from torch.fx import GraphModule

from .. import prepare
from ..compat import flow
from ..compat.names import is_torchaos, torchaos_export_utils, torchaos_flow, torchaos_prepare
from ..compat.observers import is_legacy_observer
from ..compat.releases import torchao_version
from ..options import Options, check_options
from ..pipeline import Call, Host, Watcher
from ..problems import Problem
from .slots import SLOTS, Slot, warn_of_missing_slots

Function: TypeAlias = Callable[..., Any]
Place: TypeAlias = tuple[ModuleType, str]  # a global of torchao's

_lock = threading.Lock()
_installed: dict[Place, _Installed] = {}
_options: Options | None = None
_watchers: tuple[Watcher, ...] = ()


class _Installed:
    """Stands for one of our steps in torchao's module.

    If a library keeps a reference to it past `uninstall()`, it calls torchao's function again.
    """

    def __init__(self, place: Place, ours: Function) -> None:
        self.place = place
        self.replaced = _current(*place)
        self.ours = ours
        self.__name__ = place[1]

    def __call__(self, *args: object, **kwargs: object) -> object:
        return (self.ours if self.place in _installed else self.replaced)(*args, **kwargs)


class _UnusedPatternWarner(Watcher):
    """Warns of an installed pattern for as long as it has fitted no model of the program."""

    def __init__(self) -> None:
        self.matched: set[str] = set()

    def preparing(self, call: Call) -> None:
        if not call.host.options_are_installed or call.is_loop_body:
            return
        self.matched.update(call.options.isolate, call.options.keep_float)
        for (_, pattern), message in call.unmatched_patterns.items():
            if pattern not in self.matched:
                message += " It was given to install(), and has fitted no model so far."
                Problem("pattern-unused", message).warn()


_patterns = _UnusedPatternWarner()


def _current(module: ModuleType, name: str) -> Any:
    """Return the module's global as it would be without `install()`."""
    function = getattr(module, name, None)
    return function.replaced if isinstance(function, _Installed) else function


def _run_slot(
    slot: Slot,
    options: Options | None,
    stock: Function,
    model: GraphModule,
    *args: object,
    **kwargs: object,
) -> object:
    host = Host(options or installed_options(), options is None, (*_watchers, _patterns))
    return slot.run(host, stock, model, *args, **kwargs)


@functools.cache
def warn_of_legacy_flow() -> None:
    message = (
        f"torchao {torchao_version()} hands quantizers from torch.ao to torch's older copy of the "
        "flow, where nothing of torchao_pt2e_fix runs. Use a quantizer that derives from "
        "torchao.quantization.pt2e.quantizer.Quantizer."
    )
    Problem("bypassed", message).warn(UserWarning)


def _run_legacy(stock: Function, *args: object, **kwargs: object) -> GraphModule:
    warn_of_legacy_flow()
    return stock(*args, **kwargs)


def _stays_with_torchao(stock: Function, model: GraphModule) -> bool:
    """Keep a model with no observer in torchao's convert. Before 0.16 it would go to torch's."""
    return stock(model) or not any(map(is_legacy_observer, model.modules()))


def _replacements(options: Options | None) -> Iterator[tuple[Place, Function]]:
    """Yield each global of torchao's with its replacement, unless another library has its own."""
    for slot in SLOTS:
        stock = _current(slot.module, slot.name)
        if stock and (slot.wraps or slot.name == "prepare" or is_torchaos(stock)):
            yield (slot.module, slot.name), partial(_run_slot, slot, options, stock)
    for function in (prepare._get_edge_or_node_to_group_id, prepare._get_obs_or_fq_map):
        if is_torchaos(_current(torchaos_prepare, function.__name__)):  # Projects import these.
            yield (torchaos_prepare, function.__name__), function
    if legacy := flow.legacy_pipeline():
        is_torchao_prepared = "_is_torchao_prepared_do_not_use_outside_this_file"
        for place, wrapper in (
            ((torchaos_flow, is_torchao_prepared), _stays_with_torchao),
            ((legacy, "prepare_pt2e"), _run_legacy),
            ((legacy, "prepare_qat_pt2e"), _run_legacy),
        ):
            if stock := _current(*place):
                yield place, partial(wrapper, stock)


def run_flow(
    name: str, model: GraphModule, *args: object, options: Options | None = None, **kwargs: object
) -> GraphModule:
    """Call torchao's entry point `name` with our steps in it, and patch nothing."""
    check_options(options)
    flow.check_torchao()
    flow.require_graph_module(model, name.lstrip("_"))
    module = torchaos_export_utils if name.startswith("_move") else torchaos_flow
    warn_of_missing_slots(module)
    if name.startswith("prepare") and flow.is_legacy_quantizer(args[0]):
        warn_of_legacy_flow()
    steps = {place[1]: ours for place, ours in _replacements(options) if place[0] is module}
    return flow.with_steps(module, name, steps)(model, *args, **kwargs)


def _rebind(place: Place, old: object, new: object) -> None:
    """Replace a global, and also the copies that projects have imported from stock's `prepare`."""
    owner, name = place
    modules = list(sys.modules.values()) if owner is torchaos_prepare else [owner]
    for module in modules:
        if isinstance(module, ModuleType):
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            if names.get(name) is old:
                names[name] = new


def install(options: Options | None = None) -> None:
    """Make torchao's own entry points use our steps, in this process.

    It works whatever was imported first, and edits no file. Calling it again only replaces the
    options, and keeps them if it is given none.

    Args:
        options: For every model that is prepared without options of its own. Each model gets those
            of the patterns that match in it.

    Raises:
        TypeError: If `options` is no `Options`.
        ImportError: If the installed torchao is not one that we can work with.

    Example::

        torchao_pt2e_fix.install()
        prepared = torchao.quantization.pt2e.quantize_pt2e.prepare_pt2e(exported, quantizer)
    """
    global _options
    check_options(options)
    flow.check_torchao()
    warn_of_missing_slots(torchaos_flow, torchaos_export_utils)
    with _lock:
        _options = options or _options
        for place, ours in _replacements(None):
            present = getattr(*place)
            # Install again where someone has put torchao's function back. Leave a wrapper around
            # ours alone.
            if place not in _installed or present is _installed[place].replaced:
                _installed[place] = _Installed(place, ours)
                _rebind(place, present, _installed[place])


def uninstall() -> None:
    """Give torchao back what it had before `install()`, and forget the installed options.

    Example::

        torchao_pt2e_fix.install()
        try:
            export_with_executorch(model)
        finally:
            torchao_pt2e_fix.uninstall()
    """
    global _options
    with _lock:
        for place, installed in _installed.items():
            _rebind(place, installed, installed.replaced)
        _installed.clear()
        _options = None
        _patterns.matched.clear()


def installed_options() -> Options:
    """Return the options that a call without options of its own gets."""
    return _options or Options()


def is_installed() -> bool:
    """Tell whether `install()` is in effect.

    Returns:
        True if torchao's own entry points use our steps now.

    Example::

        assert torchao_pt2e_fix.is_installed()
    """
    ours = _installed.get((torchaos_flow, "prepare"))
    return ours is not None and torchaos_flow.prepare is not ours.replaced


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """Tell `watcher` of each model that goes through our steps, by any entry point."""
    global _watchers
    _watchers = (*_watchers, watcher)
    try:
        yield
    finally:
        _watchers = tuple(other for other in _watchers if other is not watcher)
