"""Quantize a small CNN for a Cadence DSP, and check what lowering does to it.

    python examples/cadence.py

It needs ExecuTorch, and no board: Cadence's fused ops have reference versions in Python.
"""

import typing
from collections.abc import Callable
from typing import Any

import torch
import typing_extensions
from executorch.backends.cadence.aot.quantizer.quantizer import CadenceFusedConvReluQuantizer
from torch import nn

from torchao_pt2e_fix import calibrate, explain, prepare_pt2e


def lower(
    converted: nn.Module, inputs: tuple[torch.Tensor, ...], quantizer: Any = None
) -> Callable[..., Any]:
    """Run Cadence's passes for this quantizer's patterns, and return the result as a module."""
    # Its compiler imports this name, which Python has only from 3.12 on.
    vars(typing).setdefault("override", typing_extensions.override)
    import executorch.backends.cadence.aot.ops_registrations  # noqa: F401
    import executorch.backends.cadence.aot.ref_implementations  # noqa: F401
    from executorch.backends.cadence.aot.compiler import apply_pre_edge_transform_passes

    program = torch.export.export(converted, inputs, strict=True)
    quantizer = quantizer or CadenceFusedConvReluQuantizer()
    model = apply_pre_edge_transform_passes(program, quantizer).module()
    # In ExecuTorch 1.6, three reference ops expect the other sign than the passes give them.
    names = [f"cadence::quantized_{op}" for op in ("linear", "relu", "matmul")]
    for node in model.graph.nodes:
        if getattr(node.target, "namespace", "") == "cadence" and node.target._schema.name in names:
            at = [x.name for x in node.target._schema.arguments].index("out_multiplier")
            if at < len(node.args):
                node.update_arg(at, -node.args[at])
            else:
                node.update_kwarg("out_multiplier", -node.kwargs["out_multiplier"])
    model.recompile()
    return model


def main() -> None:
    torch.manual_seed(0)
    layers = nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)
    model = nn.Sequential(*layers).eval()
    batches = [torch.randn(1, 4, 16, 16) for _ in range(12)]
    # Cadence finds its patterns only in a strict export.
    exported = torch.export.export(model, (batches[0],), strict=True).module()
    prepared = calibrate(prepare_pt2e(exported, CadenceFusedConvReluQuantizer()), batches[:8])
    print(explain(prepared, inputs=batches[8:], lower=lambda x: lower(x, (batches[0],))))


if __name__ == "__main__":
    main()
