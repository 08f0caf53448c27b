"""The change "rings" to torchao's prepare.py: an edge that shares with itself adopts a qspec.

It does not need the others. Its last function is applied to the qspecs as they are read.
"""

import warnings

from torch.fx import Node
from torchao.quantization.pt2e.quantizer import (
    EdgeOrNode,
    FixedQParamsQuantizationSpec,
    QuantizationSpec,
    QuantizationSpecBase,
    SharedQuantizationSpec,
)


def _qspec_to_adopt(
    edge: tuple[Node, Node], qspecs: dict[EdgeOrNode, QuantizationSpecBase]
) -> QuantizationSpecBase:
    """The first static qspec in graph order on the edge's operand or on its result"""
    for key, qspec in qspecs.items():
        if (key[0] if isinstance(key, tuple) else key) in edge:
            seen = set()
            while isinstance(qspec, SharedQuantizationSpec) and qspec not in seen:
                seen.add(qspec)
                qspec = qspecs[qspec.edge_or_node]
            can_serve = isinstance(qspec, (QuantizationSpec, FixedQParamsQuantizationSpec))
            if can_serve and not qspec.is_dynamic:
                warnings.warn(
                    f"{edge} shares with itself, so it adopts the {qspec.dtype} qspec of {key}. "
                    "To choose another, let the quantizer annotate a repeated operand once."
                )
                return qspec
    raise ValueError(f"{edge} shares with itself. Give it a qspec of its own.")


def _replace_self_references(
    qspecs: dict[EdgeOrNode, QuantizationSpecBase],
) -> dict[EdgeOrNode, QuantizationSpecBase]:
    """In cat([x, x]) both operands are one edge, so the second's "share with the first"
    overwrites the first's qspec. Such an edge adopts a qspec from nearby.
    """
    for key, qspec in qspecs.items():
        if isinstance(key, tuple) and qspec == SharedQuantizationSpec(key):
            qspecs[key] = _qspec_to_adopt(key, qspecs)
    return qspecs
