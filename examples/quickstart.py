"""A small model on which torchao's `prepare` dies, quantized with ours.

python examples/quickstart.py
"""

import torch
from executorch.backends.cadence.aot.quantizer.quantizer import CadenceWakeWordQuantizer
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.utils import compute_error

import torchao_pt2e_fix


class PoolingBlock(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = torch.nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        a = self.conv(x)
        pooled = torch.nn.functional.max_pool2d(a, 3, 1, 1)
        return torch.cat([pooled, a], 1)


torch.manual_seed(0)
x, unseen = torch.randn(16, 4, 8, 8), torch.randn(16, 4, 8, 8)
model = PoolingBlock().eval()
program = torch.export.export(model, (x,))

try:
    prepare_pt2e(program.module(check_guards=False), CortexMQuantizer())
    print("torchao's prepare_pt2e: succeeded")
except RecursionError:
    print("torchao's prepare_pt2e: RecursionError")

prepared = torchao_pt2e_fix.prepare_pt2e(program.module(check_guards=False), CortexMQuantizer())
prepared(x)  # calibrate
report = torchao_pt2e_fix.explain(prepared, inputs=[unseen])
converted = torchao_pt2e_fix.convert_pt2e(prepared)
decibels = compute_error(model(unseen), converted(unseen))
print(f"torchao_pt2e_fix:       {decibels:.1f} dB of signal to noise\n")
print(report, "\nWhy conv2d and cat share a scale:", report.why("conv2d", "cat"), sep="\n")
