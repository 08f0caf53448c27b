"""A batch norm is folded into a conv that has a second reader, or that is called twice.

Expected: the prepared model, with nothing quantized, gives the float model's outputs.
Actual:   the other reader and the other call get the folded weights too, and are off by over 1.
At fault: `_fuse_conv_bn_`, in pt2e/utils.py.
"""

import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.read_twice, self.called_twice = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
        self.norm = nn.BatchNorm2d(3)
        self.norm.running_mean.fill_(5)

    def forward(self, x):
        h = self.read_twice(x)
        return self.norm(h) + h, self.norm(self.called_twice(x)) + self.called_twice(-x)


net, x = Net().eval(), torch.randn(2, 3, 4, 4)
expected = net(x)
quantizer = ComposableQuantizer([])  # It annotates nothing.
prepared = prepare_pt2e(torch.export.export(net, (x,)).module(), quantizer)
errors = [(a - b).abs().max().item() for a, b in zip(expected, prepared(x), strict=True)]
assert max(errors) < 1e-4, f"Reproduced: {errors=}"
