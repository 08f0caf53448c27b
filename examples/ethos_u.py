"""Quantize a small CNN for an Ethos-U85, and check what lowering does to it.

    python examples/ethos_u.py

It needs `executorch[ethos-u]`, and no board: Arm's TOSA reference model runs the lowered graph in
integers. For the file that ships, partition with `EthosUPartitioner(SPEC)` instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.backends.arm.test.runner_utils import TosaReferenceModelDispatch
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import nn

from torchao_pt2e_fix import calibrate, explain, prepare_pt2e

SPEC = EthosUCompileSpec("ethos-u85-128")


def lower(converted: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Callable[..., Any]:
    """Lower the model to TOSA, and return a function that runs that in the reference model."""
    edge = to_edge_transform_and_lower(
        torch.export.export(converted, inputs),
        partitioner=[TOSAPartitioner(TosaCompileSpec(SPEC.tosa_spec))],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    module = edge.exported_program().module()

    def run(*arguments: torch.Tensor) -> Any:
        with TosaReferenceModelDispatch():  # It raises if no delegate ran.
            return module(*arguments)

    return run


def main() -> None:
    torch.manual_seed(0)
    layers = nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)
    model = nn.Sequential(*layers).eval()
    batches = [torch.randn(1, 4, 16, 16) for _ in range(12)]
    exported = torch.export.export(model, (batches[0],)).module()
    quantizer = EthosUQuantizer(SPEC).set_global(get_symmetric_quantization_config())
    prepared = calibrate(prepare_pt2e(exported, quantizer), batches[:8])
    print(explain(prepared, inputs=batches[8:], lower=lambda x: lower(x, (batches[0],))))


if __name__ == "__main__":
    main()
