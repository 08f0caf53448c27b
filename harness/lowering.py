"""Run a converted model in the ExecuTorch runtime."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def as_pte(
    converted: torch.nn.Module, inputs: tuple[Any, ...]
) -> Callable[..., list[torch.Tensor]]:
    """Lower the model through XNNPACK to a .pte, and load that."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    program = torch.export.export(converted, inputs)
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    loaded = Runtime.get().load_program(lowered.to_executorch().buffer)
    method = loaded.load_method("forward")

    def run(*arguments: Any, _keep_alive: object = loaded) -> list[torch.Tensor]:
        return [output.clone() for output in method.execute(arguments)]

    return run
