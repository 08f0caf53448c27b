"""Scale down the largest channels between two linears, where only a product lies between them.

    down(up(x) * gate)    becomes    (down * s)((up / s)(x) * gate)

The product is linear in `up(x)`, so nothing changes in float. But one scale now serves all channels
of the two tensors better, and the weights take up the difference (SmoothQuant, Xiao et al., 2023).
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from ..graph import ops
from .editor import Editor, readers_of, shape_of
from .joining import is_plain_linear


class Pair(NamedTuple):
    up: Node
    product: Node
    down: Node


def _only_reader(editor: Editor, tensor: Node) -> Node | None:
    """Return the one op that reads the tensor, behind any dropouts."""
    while tensor not in editor.storage_of and len(readers := readers_of(tensor)) == 1:
        if ops.name_of(readers[0]) not in ops.DROPOUTS:
            return readers[0]
        tensor = readers[0]
    return None


def find_pairs(editor: Editor) -> list[Pair]:
    pairs: dict[Node, Pair] = {}
    for up in editor.model.graph.nodes:
        product = _only_reader(editor, up) if is_plain_linear(editor, up) else None
        if product is None or ops.name_of(product) != "mul" or product.args[0] is product.args[1]:
            continue
        down = _only_reader(editor, product)
        if down and is_plain_linear(editor, down) and shape_of(up)[-1] == shape_of(product)[-1]:
            pairs.setdefault(product, Pair(up, product, down))
    return list(pairs.values())


def _scaled(factors: Tensor, value: Tensor) -> Tensor:
    return value * factors.to(value.device)


def scale_channels(editor: Editor, pairs: list[Pair], peaks_of: Mapping[Node, Tensor]) -> None:
    """Divide each channel by the root of its peak over the median peak.

    No channel is made larger.
    """
    for up, product, down in pairs:
        peaks = peaks_of[product]
        factors = (peaks / peaks.median()).sqrt().nan_to_num(1, 1).clamp(min=1)
        editor.change(
            up, "weight", (product, "up"), functools.partial(_scaled, 1 / factors[:, None])
        )
        editor.change(up, "bias", (product, "up"), functools.partial(_scaled, 1 / factors))
        editor.change(down, "weight", (product, "down"), functools.partial(_scaled, factors))
