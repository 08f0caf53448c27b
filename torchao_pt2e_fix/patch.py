"""Run torchao's own pipeline with our `prepare`: for one call, or for the whole process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch.fx import GraphModule

from . import _compat
from .options import Options, check_options
from .prepare import prepare


class _Installation(NamedTuple):
    replaced: Callable[..., GraphModule]
    options: Options | None


_lock = threading.Lock()
_installation: _Installation | None = None


def _installed_options() -> Options | None:
    installation = _installation
    return installation.options if installation else None


def _installed_prepare(*args: Any, **kwargs: Any) -> GraphModule:
    return prepare(*args, **kwargs, options=_installed_options())


def install(options: Options | None = None) -> None:
    """Make torchao's `prepare_pt2e` and `prepare_qat_pt2e` use our `prepare` in this process.

    Calling it again only replaces the options, and keeps them if it is given none.
    """
    global _installation
    check_options(options)
    _compat.check()
    with _lock:
        replaced = _installation.replaced if _installation else _compat.pipeline.prepare
        _installation = _Installation(replaced, options or _installed_options())
        _compat.pipeline.prepare = _installed_prepare


def uninstall() -> None:
    """Give torchao back the `prepare` that it had before `install()`."""
    global _installation
    with _lock:
        if _installation:
            _compat.pipeline.prepare = _installation.replaced
        _installation = None


def is_installed() -> bool:
    """Whether torchao's own entry points use our `prepare` now."""
    return _compat.pipeline.prepare is _installed_prepare


def _run(name: str, model: GraphModule, quantizer: Any, options: Options | None) -> GraphModule:
    check_options(options)
    _compat.check()
    if not isinstance(model, GraphModule):
        raise TypeError(
            f"{name} takes a GraphModule, not a {type(model).__name__}. "
            "Pass torch.export.export(model, inputs).module()."
        )
    ours = partial(prepare, options=options or _installed_options())
    return _compat.entry_point(name, ours)(model, quantizer)


def prepare_pt2e(
    model: GraphModule, quantizer: Any, *, options: Options | None = None
) -> GraphModule:
    """torchao's `prepare_pt2e` with our `prepare`. It patches nothing.

    Without `options`, it uses those that `install()` was given, if any.
    """
    return _run("prepare_pt2e", model, quantizer, options)


def prepare_qat_pt2e(
    model: GraphModule, quantizer: Any, *, options: Options | None = None
) -> GraphModule:
    """torchao's `prepare_qat_pt2e` with our `prepare`. See `prepare_pt2e`."""
    return _run("prepare_qat_pt2e", model, quantizer, options)
