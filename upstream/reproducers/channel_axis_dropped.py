"""A spec's ch_axis=1 becomes 0 if the observer's class has no "PerChannel" in its name.

Expected: the weight's fake quantize has ch_axis=1.
Actual:   it has ch_axis=0.
At fault: `_create_obs_or_fq_from_qspec`, in pt2e/prepare.py.
"""

import torch
from torch import nn
from torchao.quantization.pt2e import FakeQuantize, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

constructor = FakeQuantize.with_args(observer=PerChannelMinMaxObserver)
spec = QuantizationSpec(torch.int8, constructor, -127, 127, torch.per_channel_symmetric, ch_axis=1)


class Annotator(Quantizer):
    def annotate(self, model):
        for node in model.graph.nodes:
            if node.target is torch.ops.aten.conv_transpose2d.input:
                node.meta["quantization_annotation"] = QuantizationAnnotation({node.args[1]: spec})

    def validate(self, model):
        pass


model = torch.export.export(nn.ConvTranspose2d(3, 5, 1), (torch.randn(2, 3, 4, 4),)).module()
ch_axis = prepare_qat_pt2e(model, Annotator()).activation_post_process_0.ch_axis
assert ch_axis == 1, f"Reproduced: {ch_axis=}"
