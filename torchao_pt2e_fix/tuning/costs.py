"""Count the bytes and the multiply-adds of a model's layers, and price the remedies.

A remedy's *price* is the share by which it grows the plain model's weights, plus the share of the
model's work that it takes out of the narrow kernels.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from ..compat.observers import quant_range_of
from ..compat.tensors import example_size, memory_of, tree_leaves
from ..graph import ops
from ..graph.index import GraphIndex
from ..mixing import WIDENED
from ..observing.statistics import bits_of
from ..report.advising.remedies import RemedyOrder, order_remedies
from ..report.measuring import noise_shares
from ..report.simulating.replica import Replica
from .records import Cost

# Moving one entry of a tensor takes a CPU or an NPU about as long as so many int8 multiply-adds.
_WORK_OF_AN_ENTRY = 32
_FLOAT_BITS = torch.finfo(torch.float32).bits


class Layer(NamedTuple):
    weights: int
    bits: int  # of each weight
    multiply_adds: int  # for the inputs of the export
    is_narrow: bool  # whether its weight is quantized as by the plain quantizer


def _tensor_of(node: Node) -> torch.Tensor | None:
    value = ops.attribute(node) if node.op == "get_attr" else node.meta.get("val")
    return next((x for x in tree_leaves(value) if isinstance(x, torch.Tensor)), None)


def _shape(node: Node) -> list[int]:
    """Return the node's shape at export. A size that depends on the data counts as 1."""
    return [example_size(size) or 1 for size in getattr(_tensor_of(node), "shape", ())]


def entries_of(node: Node) -> int:
    return math.prod(_shape(node))


def _layer(node: Node, index: GraphIndex) -> Layer:
    operand = ops.weights_of(node)[0]
    weight = index.tensor(operand)
    observer = index.observer_at.get(operand)
    shape = _shape(weight) or [1]
    name = ops.name_of(node)
    # Each weight is used once at each position of the result, or of a transposed conv's input.
    if "transpose" in name or ops.arguments(node).get("transposed"):
        positions = entries_of(index.tensor(node.all_input_nodes[0])) // shape[0]
    else:
        positions = entries_of(node) // shape[-1 if name == "addmm" else 0]
    bits = 8 * getattr(_tensor_of(weight), "itemsize", 4)
    if observer is not None:
        bits = min(bits, bits_of(observer))
    is_narrow = observer is not None and WIDENED not in node.meta
    return Layer(math.prod(shape), bits, positions * math.prod(shape), is_narrow)


def layers_of(prepared: GraphModule) -> dict[Node, Layer]:
    """Return the model's convs and linears with their sizes, those in subgraphs too."""
    layers = {}
    for index in map(GraphIndex, ops.graphs_of(prepared)):
        for node in index.nodes:
            if ops.name_of(node) in ops.WEIGHTED:
                layers[node] = _layer(node, index)
    return layers


def _bytes(tensor: torch.Tensor, user: Node) -> int:
    """Return the tensor's bytes. Integers count by their bits, as backends pack them."""
    if ops.is_dequantize(user) and _tensor_of(user.all_input_nodes[0]) is tensor:
        low, high = quant_range_of(user)
        if low is not None and high is not None:
            return (tensor.numel() * (high - low).bit_length() + 7) // 8
    return tensor.nbytes


def _weight_bytes(converted: GraphModule) -> int:
    """Return the bytes of all the model's tensors.

    A table that is tied to a layer counts twice, since a delegate keeps a copy of its own.
    """
    sizes = {}
    for node in converted.graph.find_nodes(op="get_attr"):
        if (tensor := _tensor_of(node)) is not None:
            for user in node.users:
                sizes[memory_of(tensor), ops.name_of(user) == "embedding"] = _bytes(tensor, user)
    return sum(sizes.values())


def cost_of(layers: list[Layer], converted: GraphModule) -> Cost:
    others = [layer for layer in layers if not layer.is_narrow]
    return Cost(
        weight_bytes=_weight_bytes(converted),
        layers=len(layers),
        narrow_layers=len(layers) - len(others),
        cured_weights=sum(layer.weights for layer in others),
        multiply_adds=sum(layer.multiply_adds for layer in layers),
        cured_multiply_adds=sum(layer.multiply_adds for layer in others),
    )


def _prices(
    ops: Iterable[Node], layers: dict[Node, Layer], wide: Mapping[str, Layer] | None, size: int
) -> dict[Node, float]:
    """Return the price of treating each op.

    `wide` has the layers as they are with all ops wide, or is None if treated ops go to float.
    """
    work = {}
    added_bytes = defaultdict[Node, float](float)
    for op in ops:
        work[op] = _WORK_OF_AN_ENTRY * entries_of(op)
        if (layer := layers.get(op)) and layer.is_narrow:
            bits = _FLOAT_BITS if wide is None else wide.get(op.name, layer).bits
            added_bytes[op] = layer.weights * max(bits - layer.bits, 0) / 8
            work[op] += layer.multiply_adds
    total_work = sum(work.values())
    return {op: added_bytes[op] / max(size, 1) + work[op] / total_work for op in work}


def rank(replica: Replica, wide: Mapping[str, Layer] | None, size: int) -> RemedyOrder:
    """Order the remedies for the plain model in `replica`, whose weights take `size` bytes."""
    prepared = replica.prepared
    layers = layers_of(replica.prepared.model)
    shares = noise_shares(replica)
    narrow = {op for op in layers if layers[op].is_narrow}
    noise = {group: shares.get(group, 0) if shares else 1 for group in prepared.grouping.owners}
    prices = functools.partial(_prices, layers=layers, wide=wide, size=size)
    return order_remedies(prepared, noise, prices, narrow, prepared.names.portable)
