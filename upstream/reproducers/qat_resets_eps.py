"""Fusing a conv and a batch norm for QAT resets the norm's eps.

Expected: eps=0.001, as the model was built.
Actual:   eps=1e-05.
At fault: `_fuse_conv_bn_qat`, in pt2e/qat_utils.py.
"""

import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

net = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3, eps=1e-3))
model = torch.export.export(net, (torch.randn(2, 3, 4, 4),)).module()
config = x86.get_default_x86_inductor_quantization_config(is_qat=True)
model = prepare_qat_pt2e(model, x86.X86InductorQuantizer().set_global(config))

(norm,) = [x for x in model.graph.nodes if x.target is torch.ops.aten.batch_norm.default]
eps = norm.args[7]
assert eps == 1e-3, f"Reproduced: {eps=}"
