"""torchao's PT2E quantization, with its crashes and its silently wrong results fixed.

Call `install()` to make torchao's own functions use our steps, or call ours of the same names. The
manual defines the few terms of our own, such as site, group, ring and stock, in docs/terms.md.
"""

import importlib
from typing import TYPE_CHECKING

from . import _affinity  # noqa: F401  (It must come before torch.)
from .api import (
    convert_pt2e,
    move_exported_model_to_eval,
    move_exported_model_to_train,
    prepare_pt2e,
    prepare_qat_pt2e,
)
from .hosting.install import install, is_installed, uninstall
from .options import Options
from .problems import AnnotationError, AnnotationWarning

# These are loaded on first use, so that `install()`, prepare and convert need none of them.
_MODULE_OF = {
    "calibrate": "calibrating",
    "equalize": "equalizing",
    "fit_ranges": "fitting.ranges",
    "MixedQuantizer": "mixing",
    "explain": "report",
    "tune": "tuning",
}
if TYPE_CHECKING:
    from .calibrating import calibrate
    from .equalizing import equalize
    from .fitting.ranges import fit_ranges
    from .mixing import MixedQuantizer
    from .report import explain
    from .tuning import tune
else:

    def __getattr__(name: str) -> object:
        if name in _MODULE_OF.values():
            return importlib.import_module(f".{name}", __name__)
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(__getattr__(_MODULE_OF[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULE_OF})


__version__ = "0.8.0"
__all__ = [
    "AnnotationError",
    "AnnotationWarning",
    "MixedQuantizer",
    "Options",
    "calibrate",
    "convert_pt2e",
    "equalize",
    "explain",
    "fit_ranges",
    "install",
    "is_installed",
    "move_exported_model_to_eval",
    "move_exported_model_to_train",
    "prepare_pt2e",
    "prepare_qat_pt2e",
    "tune",
    "uninstall",
]
