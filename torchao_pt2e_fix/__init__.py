"""A replacement for the `prepare` step of torchao's PT2E quantization that always ends."""

from .errors import AnnotationError, AnnotationWarning
from .options import Options
from .patch import install, is_installed, prepare_pt2e, prepare_qat_pt2e, uninstall
from .report import explain

__version__ = "0.1.0"
__all__ = [
    "AnnotationError",
    "AnnotationWarning",
    "Options",
    "explain",
    "install",
    "is_installed",
    "prepare_pt2e",
    "prepare_qat_pt2e",
    "uninstall",
]
