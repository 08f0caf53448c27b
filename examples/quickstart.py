"""A small model on which torchao's `prepare` dies, quantized with ours.

python examples/quickstart.py
"""

import torch
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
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
x = torch.randn(1, 4, 8, 8)
model = PoolingBlock().eval()
program = torch.export.export(model, (x,))

try:
    prepare_pt2e(program.module(check_guards=False), CortexMQuantizer())
    print("torchao's prepare_pt2e: succeeded")
except RecursionError:
    print("torchao's prepare_pt2e: RecursionError")

prepared = torchao_pt2e_fix.prepare_pt2e(program.module(check_guards=False), CortexMQuantizer())
report = torchao_pt2e_fix.explain(prepared)
prepared(x)  # calibrate
expected, result = model(x), convert_pt2e(prepared)(x)
print(
    f"torchao_pt2e_fix:       {compute_error(expected, result):.1f} dB of signal to noise, "
    f"largest error {(expected - result).abs().max():.4f}\n"
)
# The finding is right: this backend quantizes a conv only in the channels-last layout.
print(report, "\nWhy conv2d and cat share a scale:", report.why("conv2d", "cat"), sep="\n")
