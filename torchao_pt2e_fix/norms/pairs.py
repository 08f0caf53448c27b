"""Find each batch norm, and the conv or linear before it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..graph import ops

aten = torch.ops.aten

BATCH_NORM = aten.batch_norm.default
CONVS = {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
_NORMS = (BATCH_NORM, aten._native_batch_norm_legit_no_training.default)
_OTHER_NORMS = ("_native_batch_norm_legit", "cudnn_batch_norm", "miopen_batch_norm")
_TENSORS = ("weight", "bias", "running_mean", "running_var")


def has_norms(model: GraphModule) -> bool:
    return any(x.target in _NORMS or ops.name_of(x) in _OTHER_NORMS for x in model.graph.nodes)


@dataclass(frozen=True)
class Pair:
    """A conv or linear, and a batch norm that takes its result."""

    layer: Node
    norm: Node

    @property
    def weight(self) -> Node:
        return ops.arguments(self.layer)["weight"]

    @property
    def bias(self) -> Node | None:
        return ops.arguments(self.layer)["bias"]

    @property
    def settings(self) -> dict[str, Any]:
        """The norm's arguments."""
        return ops.arguments(self.norm)

    @property
    def norm_tensors(self) -> list[Node | None]:
        return list(map(self.settings.get, _TENSORS))

    @property
    def is_linear(self) -> bool:
        return ops.name_of(self.layer) == "linear"

    @property
    def is_transposed(self) -> bool:
        return "transpose" in ops.name_of(self.layer)

    @property
    def groups(self) -> int:
        return ops.arguments(self.layer).get("groups", 1)

    @property
    def has_channels_second(self) -> bool:
        """Whether the layer's channels are on axis 1, where the norm takes them to be."""
        result = self.layer.meta.get("val")
        rank = 2 if self.is_linear else 2 + int(ops.name_of(self.layer)[-2])
        return not isinstance(result, torch.Tensor) or result.ndim == rank

    @property
    def other_readers(self) -> list[Node]:
        return [x for x in self.layer.users if x is not self.norm and ops.reads_values(x)]


def find_pairs(model: GraphModule, layers: set[str]) -> list[Pair]:
    """Find the batch norms that directly follow a layer with one of these names."""
    norms = [node for node in model.graph.nodes if node.target in _NORMS]
    return [Pair(norm.args[0], norm) for norm in norms if ops.name_of(norm.args[0]) in layers]


def norms_behind_views(model: GraphModule) -> list[Node]:
    """Find the norms that take a conv's result only after it has been cut or reshaped."""
    found = []
    for norm in (node for node in model.graph.nodes if node.target in _NORMS):
        source = norm.args[0]
        while ops.only_rearranges(source):
            source = source.all_input_nodes[0]
        if source is not norm.args[0] and ops.name_of(source) in CONVS:
            found.append(norm)
    return found
