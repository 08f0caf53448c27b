"""A small model on which torchao's `prepare_pt2e` dies, quantized with ours.

pip install "executorch[ethos-u]"
python examples/quickstart.py
"""

import torch
from executorch.backends.arm import quantizer as arm
from executorch.backends.arm.ethosu import EthosUCompileSpec
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.utils import compute_error

import torchao_pt2e_fix


class FillHoles(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = torch.nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x: torch.Tensor, hole: torch.Tensor) -> torch.Tensor:
        """Fill each hole with its brightest neighbour, and apply a conv."""
        pooled = torch.nn.functional.max_pool2d(x, 3, 1, 1)
        return self.conv(torch.where(hole, pooled, x))


def batch() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.rand(16, 4, 8, 8), torch.rand(16, 1, 8, 8) < 0.2


def quantizer() -> arm.EthosUQuantizer:
    ethos_u = arm.EthosUQuantizer(
        EthosUCompileSpec("ethos-u85-128"), use_composable_quantizer=False
    )
    ethos_u.set_global(arm.get_symmetric_quantization_config())
    return ethos_u


torch.manual_seed(0)
model, calibration, unseen = FillHoles().eval(), batch(), batch()
program = torch.export.export(model, calibration)

try:
    prepare_pt2e(program.module(), quantizer())
    print("torchao's prepare_pt2e: succeeded")
except RecursionError:
    print("torchao's prepare_pt2e: RecursionError")

prepared = torchao_pt2e_fix.prepare_pt2e(program.module(), quantizer())
prepared(*calibration)
report = torchao_pt2e_fix.explain(prepared, inputs=[unseen])
converted = torchao_pt2e_fix.convert_pt2e(prepared)
decibels = compute_error(model(*unseen), converted(*unseen))
print(f"torchao_pt2e_fix:       {decibels:.1f} dB of signal to noise, offsets included\n")
print(report, "\nWhy the pool and the where share a scale:", sep="\n")
print(report.why("max_pool2d", "where"))
