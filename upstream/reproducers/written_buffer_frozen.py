"""Convert freezes a buffer that `add_` writes to.

Expected: the converted model's output grows with each call, as the float model's does.
Actual:   the linear reads a constant, so every call gives the same output.
At fault: `constant_fold`, in pt2e/constant_fold.py, which knows only `copy_` and `put_` as writes.
"""

import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x):
        y = self.fc(self.total)
        self.total.add_(x)
        return y


x = torch.ones(2, 4)
quantizer = x86.X86InductorQuantizer().set_global(
    x86.get_default_x86_inductor_quantization_config()
)
model = prepare_pt2e(torch.export.export(Net(), (x,)).module(), quantizer)
for _ in range(4):
    model(x)
model.total.zero_()
model = convert_pt2e(model)
first, second = model(x), model(x)
assert not torch.equal(first, second), "Reproduced: the second call does not see the first's write"
