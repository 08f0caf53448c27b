"""How to tell ExecuTorch's Arm backends, without importing them."""

from __future__ import annotations

import sys

from torch.fx import Node

from .names import Quantizer


def is_annotated_by_arm(node: Node) -> bool:
    """The quantizers for Ethos-U, VGF and TOSA leave this mark. So does the one for Cortex-M."""
    return "_arm_annotation_info" in node.meta.get("custom", ())


def is_arm_imported() -> bool:
    return "executorch.backends.arm.quantizer" in sys.modules


def is_for_cortex_m(quantizer: object) -> bool:
    """Whether it is Cortex-M's quantizer, or holds that one, as a `MixedQuantizer` may."""
    found = [quantizer]
    for each in found:
        if any(kind.__name__ == "CortexMQuantizer" for kind in type(each).mro()):
            return True
        for value in getattr(each, "__dict__", {}).values():
            parts = value if isinstance(value, list | tuple) else [value]
            found += [x for x in parts if isinstance(x, Quantizer) and x not in found]
    return False
