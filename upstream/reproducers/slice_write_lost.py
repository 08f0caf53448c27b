"""A write to a slice is lost if the quantizer annotates the result of the slice op.

Expected: the first two columns of the output are 1.
Actual:   the write lands on a dequantized copy, and the output keeps the linear's values.
At fault: `prepare`, in pt2e/prepare.py, which puts observers between a tensor and a write to it.

The quantizer here is a toy. This does not show which shipped quantizers annotate a slice so.
"""

import torch
from torch import nn
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

int8 = QuantizationSpec(torch.int8, MinMaxObserver, -128, 127, torch.per_tensor_affine)


class Annotator(Quantizer):
    def annotate(self, model):
        for node in model.graph.nodes:
            if node.target in (torch.ops.aten.linear.default, torch.ops.aten.slice.Tensor):
                node.meta["quantization_annotation"] = QuantizationAnnotation({}, int8)

    def validate(self, model):
        pass


class Net(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        h[:, :2] = 1
        return h


x = torch.randn(8, 4)
model = prepare_pt2e(torch.export.export(Net(4, 4), (x,)).module(), Annotator())
model(x)
written = convert_pt2e(model)(x)[:, :2]
assert (written - 1).abs().max() < 0.05, f"Reproduced: {written=}"
