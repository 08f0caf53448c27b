"""A replacement for the `prepare` step of torchao's PT2E quantization that always ends."""

from .errors import AnnotationError, AnnotationWarning
from .options import Options
from .patch import install, is_installed, prepare_pt2e, prepare_qat_pt2e, uninstall

__version__ = "0.1.0"
__all__ = [
    "AnnotationError",
    "AnnotationWarning",
    "Options",
    "install",
    "is_installed",
    "prepare_pt2e",
    "prepare_qat_pt2e",
    "uninstall",
]
