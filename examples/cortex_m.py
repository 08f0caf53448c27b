"""Quantize a small CNN for Cortex-M, and check what lowering does to it.

    python examples/cortex_m.py

It needs ExecuTorch, and no board: Cortex-M's ops have Python versions that work in integers.
"""

from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.exir import to_edge
from torch import nn

from torchao_pt2e_fix import calibrate, explain, prepare_pt2e


def lower(converted: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Callable[..., Any]:
    """Run Cortex-M's passes, and return the result as a module."""
    program = torch.export.export(converted, inputs)
    edge = to_edge(program, compile_config=cortex_m_edge_compile_config())
    return edge.transform(CortexMPassManager()).exported_program().module()


def main() -> None:
    torch.manual_seed(0)
    layers = nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)
    model = nn.Sequential(*layers).eval()
    # Cortex-M quantizes a conv only if its input is channels-last.
    batches = [torch.randn(1, 4, 16, 16).to(memory_format=torch.channels_last) for _ in range(12)]
    exported = torch.export.export(model, (batches[0],)).module()
    prepared = calibrate(prepare_pt2e(exported, CortexMQuantizer()), batches[:8])
    print(explain(prepared, inputs=batches[8:], lower=lambda x: lower(x, (batches[0],))))


if __name__ == "__main__":
    main()
