"""Start the runner's session as soon as this process has imported torchao's PT2E flow.

A child may be an older Python than the package needs, so this file avoids new syntax.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from typing import Any

VARIABLE = "TORCHAO_PT2E_FIX_RUN"
_OURS = "torchao_pt2e_fix"
_FLOW = "torchao.quantization.pt2e"
settings = os.environ.get(VARIABLE, "")  # Read now, since the program may clear its environment.


def _import_ours() -> None:
    """Import this package, even if it is not on the process's path, as after a change of folder."""
    if _OURS not in sys.modules and not importlib.util.find_spec(_OURS):
        folder = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        spec: Any = importlib.util.spec_from_file_location(
            _OURS, os.path.join(folder, "__init__.py")
        )
        sys.modules[_OURS] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_OURS])


class _Finder:
    """An import hook that finds nothing itself, and notices when torchao's flow is imported."""

    def __init__(self) -> None:
        self.running = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in (_OURS, _FLOW, "torchao"):
            return None
        others = [finder for finder in sys.meta_path if finder is not self]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._execute(execute, module)
        return spec

    def _execute(self, execute: Any, module: Any) -> None:
        self.running += 1
        try:
            execute(module)
        finally:
            self.running -= 1
        if not self.running and _FLOW in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            # The import system would do this only after we return.
            vars(sys.modules["torchao.quantization"]).setdefault("pt2e", sys.modules[_FLOW])
            try:
                _import_ours()
                importlib.import_module(f"{_OURS}.runner").start(settings)
            except ImportError as error:
                print(
                    f"torchao-pt2e-fix: process {os.getpid()} uses stock: {error}", file=sys.stderr
                )


def watch() -> None:
    if settings and not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
