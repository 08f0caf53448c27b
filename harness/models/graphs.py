"""Annotated graphs built node by node, with no export and no quantizer in between."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torchao.quantization.pt2e import FakeQuantize, MinMaxObserver, MovingAverageMinMaxObserver
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    FixedQParamsQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)

aten = torch.ops.aten
KEY = "quantization_annotation"
Shared = SharedQuantizationSpec

INT8 = QuantizationSpec(torch.int8, MinMaxObserver, -128, 127, torch.per_tensor_affine)
UINT8 = dataclasses.replace(INT8, dtype=torch.uint8, quant_min=0, quant_max=255)
INT16 = dataclasses.replace(INT8, dtype=torch.int16, quant_min=-32768, quant_max=32767)
FIXED = FixedQParamsQuantizationSpec(torch.int8, 1 / 256, -128, -128, 127, torch.per_tensor_affine)


def built_by(constructor: Any, spec: Any = INT8, **fields: Any) -> Any:
    return dataclasses.replace(spec, observer_or_fake_quant_ctr=constructor, **fields)


QAT_INT8 = built_by(FakeQuantize.with_args(observer=MovingAverageMinMaxObserver))


def _product_of_scales(sources: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    scale = torch.stack([source.calculate_qparams()[0] for source in sources]).prod(0)
    return scale, torch.zeros_like(scale, dtype=torch.int32)


def derived(*sources: Any) -> Any:
    """An int32 spec whose scale is the product of its sources' scales, as a bias has."""
    limit = 2**31 - 1
    return DerivedQuantizationSpec(
        list(sources), _product_of_scales, torch.int32, -limit, limit, torch.per_tensor_symmetric
    )


def annotate(
    node: Node, inputs: dict[Any, Any] | None = None, output: Any = None, implicit: bool = True
) -> Node:
    node.meta[KEY] = QuantizationAnnotation(dict(inputs or {}), output, implicit, True)
    return node


def annotate_all(node: Node, spec: Any = INT8, implicit: bool = True) -> Node:
    """Every input and the output own `spec`."""
    return annotate(node, dict.fromkeys(node.all_input_nodes, spec), spec, implicit)


def annotate_sharing(node: Node, spec: Any = INT8) -> Node:
    """The first input owns `spec`. The other inputs and the output share with it."""
    first, *others = node.all_input_nodes
    shared = Shared((first, node))
    return annotate(node, {first: spec, **dict.fromkeys(others, shared)}, shared)


class Builder:
    """Builds a graph in which every node claims to give a float tensor."""

    def __init__(self) -> None:
        self.graph, self.root = Graph(), torch.nn.Module()
        self._value = FakeTensorMode().from_tensor(torch.empty(2, 4))

    def _node(self, op: str, target: Any, *args: Any, name: str | None = None) -> Node:
        node = self.graph.create_node(op, target, args, name=name)
        node.meta["val"] = self._value
        return node

    def input(self, name: str = "x") -> Node:
        return self._node("placeholder", name)

    def buffer(self, name: str, value: torch.Tensor) -> Node:
        self.root.register_buffer(name, value)
        return self._node("get_attr", name)

    def call(self, target: Any, *args: Any, name: str | None = None) -> Node:
        return self._node("call_function", target, *args, name=name)

    def finish(self, *outputs: Node) -> GraphModule:
        self.graph.output(outputs)
        return GraphModule(self.root, self.graph)


def fine_spec(is_qat: bool = False, limit: int = 2**15) -> Any:
    """A spec whose rounding is too small to hide a fault. Its range only ever grows."""
    dtype = torch.int16 if limit <= 2**15 else torch.int32
    observer = MinMaxObserver.with_args(eps=2**-30)
    constructor = FakeQuantize.with_args(observer=observer) if is_qat else observer
    return built_by(constructor, dtype=dtype, quant_min=-limit, quant_max=limit - 1)


def is_float(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def every_op(spec: Any, share: float = 1, seed: int = 0) -> ByFunction:
    """Annotates the inputs and the output of each op on float tensors, or of a seeded share."""

    def annotator(nodes: dict[str, Node]) -> None:
        rng = random.Random(seed)
        for node in nodes.values():
            if node.op == "call_function" and is_float(node) and rng.random() < share:
                annotate(node, dict.fromkeys(filter(is_float, node.all_input_nodes), spec), spec)

    return ByFunction(annotator)


class ByFunction(Quantizer):
    """A quantizer that hands the graph's nodes, by name, to a function."""

    def __init__(self, function: Callable[[dict[str, Node]], object]) -> None:
        super().__init__()
        self.function = function

    def annotate(self, model: GraphModule) -> GraphModule:
        self.function({node.name: node for node in model.graph.nodes})
        return model

    def validate(self, model: GraphModule) -> None:
        pass
