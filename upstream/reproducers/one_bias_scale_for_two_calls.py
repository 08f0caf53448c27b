"""A layer that is called twice gets one derived bias scale for both calls.

Expected: each call's bias has the scale that is derived from that call's input.
Actual:   both have the first call's. An integer kernel then adds the wrong bias.
At fault: `_union_input_edge_with`, in pt2e/prepare.py, which does not compare `derived_from`.
"""

import torch
from torch import nn
from torchao.quantization.pt2e import MinMaxObserver, quantizer
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

int8 = quantizer.QuantizationSpec(torch.int8, MinMaxObserver, -128, 127, torch.per_tensor_affine)


class Annotator(quantizer.Quantizer):
    def annotate(self, model):
        for node in model.graph.find_nodes(
            op="call_function", target=torch.ops.aten.linear.default
        ):
            x, _, bias = node.args
            derived = quantizer.DerivedQuantizationSpec(
                [(x, node)], lambda sources: sources[0].calculate_qparams(), torch.int32
            )
            inputs = {x: int8, bias: derived}
            node.meta["quantization_annotation"] = quantizer.QuantizationAnnotation(inputs)

    def validate(self, model):
        pass


layer, x = nn.Linear(4, 4), torch.randn(8, 4) * 100
model = prepare_pt2e(
    torch.export.export(nn.Sequential(layer, nn.Tanh(), layer), (x,)).module(), Annotator()
)
model(x)
for node in model.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
    of_input, of_bias = (getattr(model, x.target).calculate_qparams()[0] for x in node.args[::2])
    assert of_bias == of_input, f"Reproduced: {node} has {of_input=} and {of_bias=}"
