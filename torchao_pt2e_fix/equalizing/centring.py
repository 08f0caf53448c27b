"""Take the mean out of attention's keys, through the bias of the linear that makes them.

    softmax(q @ k.T)    is    softmax(q @ (k - mean).T)

All the scores of one query move by the same number, which a softmax ignores. For that reason
training never holds the keys' offset down, and it can set the scales of both the keys and the
scores (SageAttention, Zhang et al., 2024).
"""

from collections.abc import Mapping

from torch import Tensor
from torch.fx import Node

from ..graph import ops
from .commuting import axis_of_operand
from .editor import Editor, is_precise, readers_of, shape_of
from .joining import is_plain_linear


def _is_for_one_reader(tensor: Node, reader: Node) -> bool:
    """Whether nothing else reads the tensor. An op that writes to it would count as a reader."""
    is_read_once = ops.nodes_in((reader.args, reader.kwargs)).count(tensor) == 1
    return is_read_once and readers_of(tensor) == [reader]


def _key_layer(editor: Editor, attention: Node) -> Node | None:
    """Return the linear that makes the keys and nothing else, if each key gets the same bias."""
    reader = attention
    tensor = ops.arguments(attention)["key"]
    token_axis: int | None = -2
    while token_axis is not None and -token_axis <= len(shape_of(tensor)):
        if not is_precise(tensor) or not _is_for_one_reader(tensor, reader):
            return None
        if is_plain_linear(editor, tensor):
            return tensor if token_axis != -1 else None
        if not ops.only_rearranges(tensor):
            return None
        token_axis = axis_of_operand(tensor, token_axis)
        reader = tensor
        tensor = tensor.all_input_nodes[0]
    return None


def find_key_layers(editor: Editor) -> list[Node]:
    layers = []
    for node in editor.model.graph.nodes:
        is_attention = ops.name_of(node) == "scaled_dot_product_attention"
        if is_attention and (layer := _key_layer(editor, node)):
            layers.append(layer)
    return layers


def centre_keys(editor: Editor, layers: list[Node], means: Mapping[Node, Tensor]) -> None:
    for layer in layers:
        editor.add_to_bias(layer, -means[layer], key=layer)
