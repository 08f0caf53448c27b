"""Run the float model to get the outputs that the quantized one is compared with."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch
from torch.fx import GraphModule, Node

from ..compat.tensors import leaves_by_path, tree_leaves, tree_map_only
from ..graph.constants import Constants
from ..graph.index import GraphIndex
from ..observing.statistics import are_alike
from ..running.batches import Arguments
from ..running.run import Run
from ..running.state import StateRestorer, random_state_restored
from .entries import Expected, expected_of
from .origins import OriginTracer, OutputOps

Outputs: TypeAlias = dict[str, torch.Tensor]  # by path, such as "output['logits']"


def outputs_by_path(result: object) -> Outputs:
    """Flatten what a model returned. Numbers become tensors, and anything else is left out."""
    return {
        f"output{path}": torch.as_tensor(x)
        for path, x in leaves_by_path(result).items()
        if isinstance(x, torch.Tensor | int | float)
    }


def returned_nodes(model: GraphModule) -> dict[str, Node]:
    """Return the nodes that the model returns, by the paths of `outputs_by_path`."""
    returned = leaves_by_path(model.graph.process_outputs(model.graph.output_node().args[0]))
    return {f"output{path}": x for path, x in returned.items() if isinstance(x, Node)}


def count_samples(batch: Arguments) -> int:
    """Return the length of the first axis of the batch's first tensor."""
    return next((len(x) for x in tree_leaves(batch) if getattr(x, "ndim", 0)), 1)


class Reference:
    """The float outputs of a prepared model, and which of their entries and axes count."""

    def __init__(self, index: GraphIndex) -> None:
        self.index = index
        self._nodes = returned_nodes(index.model)
        self.output_ops = OutputOps(index, Constants(index.model, index.storages))

    def expected(self, run: Callable[[Callable[..., object]], Outputs]) -> dict[str, Expected]:
        """Make one float pass. `run(model)` must call `model` on the batch."""
        tracer = OriginTracer(self.output_ops)
        outputs = run(tracer.run if self.output_ops.is_mixed else Run(self.index.model).run)
        origins = {path: tracer.origins.get(node) for path, node in self._nodes.items()}
        return {path: expected_of(x, origins.get(path)) for path, x in outputs.items()}

    @torch.no_grad()
    def _outputs(self, batch: Arguments) -> Outputs:
        """Run the batch in float, and leave no trace of that in the model."""
        with StateRestorer(self.index).undone(batch) as inputs, random_state_restored(seed=0):
            outputs = outputs_by_path(Run(self.index.model).run(*inputs))
            return {path: x.clone() for path, x in outputs.items()}

    def sample_axes(self, batches: Iterable[Arguments]) -> dict[str, int]:
        """Find the axis that holds the samples, for each output that has one.

        The inputs of one batch are rotated along their first axis. An output's axis holds the
        samples if the output then rotates along it. A table of anchors does not, nor does a
        sequence whose steps depend on each other.
        """
        if not (batch := next((x for x in batches if count_samples(x) > 1), None)):
            return {}
        count = count_samples(batch)
        outputs = self._outputs(batch)

        def rotate(x: torch.Tensor) -> torch.Tensor:
            return x.roll(1, 0) if x.shape[:1] == (count,) else x

        try:
            rotated = self._outputs(tree_map_only(torch.Tensor, rotate, batch))
        except (RuntimeError, IndexError):  # That axis holds something else, such as offsets.
            return {}
        axes: dict[str, int] = {}
        for path, output in outputs.items():
            for axis, size in enumerate(output.shape):
                if size % count == 0 and are_alike(output.roll(size // count, axis), rotated[path]):
                    axes.setdefault(path, axis)
        return axes
