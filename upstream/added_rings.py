"""The second change to torchao's prepare.py: an edge that shares with itself adopts a qspec.

It does not need the first change. Its last function is applied to the qspecs as they are read.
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


def _follow_shared_qspec(
    key: EdgeOrNode, qspecs: dict[EdgeOrNode, QuantizationSpecBase]
) -> QuantizationSpecBase:
    """The qspec that `key` leads to. It is still a shared one if that is a ring."""
    seen = set()
    while isinstance(qspecs[key], SharedQuantizationSpec) and key not in seen:
        seen.add(key)
        key = qspecs[key].edge_or_node
    return qspecs[key]


def _output_and_edges(node: Node) -> list[EdgeOrNode]:
    return [node, *((node, user) for user in sorted(node.users))]


def _replace_self_references(
    qspecs: dict[EdgeOrNode, QuantizationSpecBase],
) -> dict[EdgeOrNode, QuantizationSpecBase]:
    """In cat([x, x]) both operands are one edge, so the second's "share with the first"
    overwrites the first's qspec. Such an edge adopts the first qspec on the op's
    operand, or else on its result.
    """
    result = dict(qspecs)
    for key, qspec in qspecs.items():
        if not isinstance(key, tuple) or qspec != SharedQuantizationSpec(key):
            continue
        nearby = [site for node in key for site in _output_and_edges(node)]
        for donor in filter(result.__contains__, nearby):
            offer = _follow_shared_qspec(donor, result)
            if isinstance(offer, (QuantizationSpec, FixedQParamsQuantizationSpec)):
                warnings.warn(f"{key} shares with itself, and adopts the qspec of {donor}")
                result[key] = offer
                break
    return result
