"""Find the tensor that a wide neighbour ruins, and give it a scale of its own.

python examples/isolate.py
"""

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torchao.quantization.utils import compute_error

from torchao_pt2e_fix import Options, convert_pt2e, explain, prepare_pt2e
from torchao_pt2e_fix.report import Report


class TwoHeads(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pre = torch.nn.Conv2d(4, 4, 3, padding=1)
        self.conv = torch.nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        h = self.pre(y)
        return torch.cat([x, h], 1), self.conv(h)


torch.manual_seed(0)
model = TwoHeads().eval()
inputs = (100 * torch.randn(1, 4, 8, 8), torch.randn(1, 4, 8, 8))


def quantize(options: Options) -> Report:
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer, options=options)
    prepared(*inputs)
    report = explain(prepared, inputs=[inputs])
    decibels = compute_error(model(*inputs)[1], convert_pt2e(prepared)(*inputs)[1])
    print(f"With isolate={list(options.isolate)}, the conv's output has {decibels:.1f} dB.")
    return report


report = quantize(Options())
suggestion = report.suggest_isolation()
print("", report, "", suggestion, "", sep="\n")
quantize(Options(isolate=suggestion))
