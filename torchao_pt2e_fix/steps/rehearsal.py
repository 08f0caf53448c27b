"""Before the quantizer's own passes run, rewrite the writes that they would lose.

Arm's turn `add_` into `add`, and freeze a `torch.zeros` that is written to. Only a trial can tell.
"""

from __future__ import annotations

import copy
import warnings
from typing import Any

from torch.fx import GraphModule

from .._compat import is_torchaos
from ..aliasing.storages import Storage
from .lost_writes import loses_intermediates, tally_writes


def would_lose_writes(model: GraphModule, storages: list[Storage], quantizer: Any) -> bool:
    """Whether the passes lose a write to an intermediate, or fail. They run on a copy."""
    transform = quantizer.transform_for_annotation
    if not any(storage.late_reads and not storage.is_state for storage in storages):
        return False
    if getattr(transform, "__qualname__", "").startswith("Quantizer.") and is_torchaos(
        transform.__func__
    ):
        return False  # It has no passes.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real run will say it all again.
        try:
            trial = copy.deepcopy(model)
            return loses_intermediates(tally_writes(trial), transform(trial))
        except Exception:
            return True
