"""torchao's PT2E quantization, with rounding as the only thing that it changes."""

from . import _affinity  # noqa: F401  (It must come before torch.)
from .api import (
    convert_pt2e,
    move_exported_model_to_eval,
    move_exported_model_to_train,
    prepare_pt2e,
    prepare_qat_pt2e,
)
from .calibrating import calibrate
from .hosting.install import install, is_installed, uninstall
from .mixing import MixedQuantizer
from .options import Options
from .problems import AnnotationError, AnnotationWarning
from .report import explain
from .tuning import tune

__version__ = "0.5.0"
__all__ = [
    "AnnotationError",
    "AnnotationWarning",
    "MixedQuantizer",
    "Options",
    "calibrate",
    "convert_pt2e",
    "explain",
    "install",
    "is_installed",
    "move_exported_model_to_eval",
    "move_exported_model_to_train",
    "prepare_pt2e",
    "prepare_qat_pt2e",
    "tune",
    "uninstall",
]
