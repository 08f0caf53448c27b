"""Quantize the bias that a conv gets when QAT folds a batch norm into it.

    norm(conv(x, w * s) / s)    becomes    norm(conv(x, w * s, observe(zeros)) / s + zeros)

A conv with `bias=False` has no bias for the quantizer to annotate, so the bias that folding makes
would stay in float. Arm then leaves the conv out of its delegate. Here such a conv gets a bias of
zeros with an int32 observer. The later steps treat it as any other: they make room against
overflow, fold the norm into it, and quantize it.
"""

import torch
from torch.fx import GraphModule, Node

from ..compat.names import pt2e
from ..graph import ops
from ..graph.editing import Attributes, add_op
from ..graph.index import GraphIndex
from ..norms.fused import Fused, find_fused
from ..observing.observers import PER_CHANNEL
from ..observing.statistics import inner, qparams_of

aten = torch.ops.aten


def _product_of_scales(sources: list[torch.nn.Module]) -> tuple[torch.Tensor, torch.Tensor]:
    of_input, of_weight = (qparams_of(source)[0].float() for source in sources)
    scale = of_input * of_weight
    return scale, torch.zeros_like(scale, dtype=torch.int32)


def _bias_observer(of_input: torch.nn.Module, of_weight: torch.nn.Module) -> torch.nn.Module:
    is_per_channel = inner(of_weight).qscheme in PER_CHANNEL
    most = torch.iinfo(torch.int32).max
    return pt2e.DerivedObserverOrFakeQuantize(
        dtype=torch.int32,
        obs_or_fqs=[of_input, of_weight],
        derive_qparams_fn=_product_of_scales,
        quant_min=-most,
        quant_max=most,
        qscheme=torch.per_channel_symmetric if is_per_channel else torch.per_tensor_symmetric,
        ch_axis=0 if is_per_channel else None,
    )


def _add_bias(fused: Fused, observer: torch.nn.Module, attributes: Attributes) -> None:
    """Add the nodes that `fuse_qat.py` would have made for a bias of zeros."""
    conv = fused.conv
    norm = fused.norm
    graph = fused.conv.graph
    variance = ops.attribute(fused.padded_variance.all_input_nodes[0])
    value = torch.nn.Parameter(torch.zeros_like(variance))
    bias = attributes.add(f"{conv.name}_folded_bias", value, before=conv)
    attributes.model.add_submodule(name := attributes.unused_name("bias_observer"), observer)
    with graph.inserting_before(conv):
        zeros = add_op(conv, aten.zeros_like.default, bias)
        conv.update_arg(2, graph.call_module(name, (zeros,)))
    unscaled = norm.all_input_nodes[0]
    divisor: Node = unscaled.all_input_nodes[1]
    with graph.inserting_before(norm):
        shift = add_op(norm, aten.reshape.default, bias, divisor.args[1])
        norm.update_arg(0, add_op(norm, aten.add.Tensor, unscaled, shift))


def observe_folded_biases(model: GraphModule) -> None:
    """Give an observed bias to each fused conv that has none, if its operands are quantized."""
    if not (without_bias := [fused for fused in find_fused(model) if fused.bias is None]):
        return
    observer_at = GraphIndex(model).observer_at
    attributes = Attributes(model)
    for fused in without_bias:
        sources = [observer_at.get(operand) for operand in fused.conv.all_input_nodes]
        static = [x for x in sources if x is not None and not inner(x).is_dynamic]
        if len(static) == 2:
            _add_bias(fused, _bias_observer(*static), attributes)
