"""Estimate every group's noise at the output from a few backward passes.

Give each group a scalar t, and let its tensors be `x + t * (rounded(x) - x)`. At t = 0, the
derivative of a random ±1 projection of the outputs has, as its mean square, the squared error that
the group would cause if the model were linear. One backward pass gives that for all groups.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Interpreter, Node

from ...compat.tensors import tree_leaves
from ...judging.scoring import Score
from ...observing.rounding import is_roundable
from ...running.batches import Arguments
from ...running.derivatives import DifferentiableRun
from ..simulating.replica import Gate, in_float
from ..simulating.segments import SizeRecorder, plan_segments, run_in_segments
from ..simulating.simulation import Simulation

_PROJECTIONS = 8  # a batch
_MANY_BATCHES = 4  # From so many on, each gets half the projections: their errors average out.
_BLOCK = 65521  # So many signs are drawn. A larger output repeats them, each time with a new sign.


ROUNDING, CLIPPING, BOTH = range(3)  # the columns of `Estimates`


class _Tap(torch.autograd.Function):
    """Passes a tensor on unchanged, and reports to `note` during the backward pass.

    What it reports is the derivative of the output along each of the `errors`.
    """

    @staticmethod
    def forward(
        ctx: Any, value: torch.Tensor, t: torch.Tensor, note: object, errors: torch.Tensor
    ) -> torch.Tensor:
        ctx.note = note
        ctx.save_for_backward(errors)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        flat = gradient.reshape(-1).float()
        ctx.note(*(float(flat @ error.reshape(-1).float()) for error in ctx.saved_tensors[0]))
        return gradient, torch.zeros(()), None, None


def _projections(
    outputs: list[torch.Tensor], most: int, generator: torch.Generator
) -> Iterator[list[torch.Tensor]]:
    """Yield the vectors to project the outputs on.

    Their outer products add up to the identity. For a few entries that is exact, with one vector
    for each. For more it holds on average, with random signs.
    """
    sizes = [x.numel() for x in outputs]
    total = sum(sizes)
    device = outputs[0].device if outputs else None

    def signs(*shape: int) -> torch.Tensor:
        return torch.randint(2, shape, generator=generator, dtype=torch.int8).to(device) * 2.0 - 1

    blocks = torch.eye(total) if total <= most else signs(most, min(total, _BLOCK)) / most**0.5
    for row in blocks:
        if total > _BLOCK:
            row = signs(math.ceil(total / _BLOCK)).outer(row).view(-1)[:total]
        yield [part.view(x.shape).to(x) for part, x in zip(row.split(sizes), outputs, strict=True)]


class _TappedRun(Interpreter):
    """The replica with a tap at each gate."""

    def __init__(self, simulation: Simulation) -> None:
        super().__init__(simulation.replica.model)
        self.simulation = simulation
        self.replica = simulation.replica
        self.t = torch.zeros((), requires_grad=True)
        self.local = [[0.0] * 3 for _ in simulation.sites]
        self.slopes: dict[int, list[float]] = {}  # of one backward pass, by group
        self.tensor_slopes: dict[tuple[int, str], float] = defaultdict(float)
        self.counted: set[Gate] = set()  # in this batch. A segment may run many times.
        self.unclipped: set[Gate] = set()  # weights, which need no second look in later batches
        storages = self.replica.prepared.index.storages
        self.written = {x for storage in storages if not storage.matters for x in storage.tensors}

    def errors(self, gate: Gate, value: torch.Tensor) -> torch.Tensor:
        """Return the tensor's quantization error, stacked on its part from clipping if any."""
        rounder = self.simulation.everything[gate.sites[0]]
        value = value.detach()
        if (floor := self.replica.floors.get(gate.call)) is not None:
            value = value.clamp(min=floor)  # To clip a masked score costs nothing.
        rounded = self.simulation.rounded(gate, rounder, value)
        error = rounded - value if gate.is_constant else rounded.sub_(value)  # Weights are cached.
        clipping = None if gate in self.unclipped else rounder.clipping(value)
        if gate.is_constant and clipping is None and floor is None:
            self.unclipped.add(gate)
        if gate not in self.counted:
            self.counted.add(gate)
            total, clipped = (0 if x is None else float(x.norm()) ** 2 for x in (error, clipping))
            for at, part in enumerate((total - clipped, clipped, total)):
                self.local[gate.group][at] += part
        return error[None] if clipping is None else torch.stack([error, clipping])

    def _note(self, gate: Gate, total: float, clipped: float = 0) -> None:
        self.tensor_slopes[gate.group, gate.tensor.name] += total
        for at, part in enumerate((total - clipped, clipped, total)):
            self.slopes.setdefault(gate.group, [0.0] * 3)[at] += part

    def run_node(self, node: Node) -> object:
        result = super().run_node(node)
        if not (gate := self.replica.gates.get(node)) or not is_roundable(result):
            return result
        errors = self.errors(gate, result)
        if gate.tensor in self.written:  # The op that made it may need it for its gradient.
            result = result.clone()
        return _Tap.apply(result, self.t, functools.partial(self._note, gate), errors)


class Estimates:
    """By group: squared errors from rounding, from clipping, and from both, in that order.

    Attributes:
        local: In the group's own tensors.
        output: At the output, over its signal. It is NaN if the model has no gradient.
        by_tensor: From both, at the output, for one tensor of a group alone.
    """

    def __init__(self, simulation: Simulation, score: Score) -> None:
        self.simulation = simulation
        self.replica = simulation.replica
        self.score = score
        self.tapped_run = _TappedRun(simulation)
        self.generator = torch.Generator().manual_seed(0)
        self.output = torch.zeros(len(simulation.sites), 3, dtype=torch.float64)
        self.by_tensor: dict[tuple[int, str], float] = defaultdict(float)
        is_many = self.replica.batches.count >= _MANY_BATCHES
        self.projections = _PROJECTIONS // 2 if is_many else _PROJECTIONS
        self.segments: dict[object, list[list[Node]]] = {}  # by the shapes of a batch
        if not self._run_batches():
            self.output.fill_(math.nan)
            self.by_tensor.clear()
        self.local = torch.tensor(self.tapped_run.local, dtype=torch.float64)

    def parts_of_groups(self) -> dict[tuple[int, str], float]:
        """Each tensor's part in its group's noise, where gradients tell."""
        sums: dict[int, float] = defaultdict(float)
        for (group, _), noise in self.by_tensor.items():
            sums[group] += noise
        return {k: x / sums[k[0]] for k, x in self.by_tensor.items() if 0 < sums[k[0]] < math.inf}

    def cause(self, group: int) -> str:
        table = self.output if 0 < self.output[group].sum() < torch.inf else self.local
        return "clipping" if table[group, CLIPPING] > table[group, ROUNDING] else "rounding"

    def _runner(self, batch: Arguments) -> Callable[..., object]:
        shapes = tuple(getattr(x, "shape", None) for x in tree_leaves(batch))
        if shapes not in self.segments:
            recorder = SizeRecorder(self.replica.model)
            replica = self.replica
            replica.run(batch, in_float, runner=recorder.run)
            self.segments[shapes] = plan_segments(
                replica.model, recorder.sizes, replica.before_a_write()
            )
        return functools.partial(run_in_segments, self.tapped_run, self.segments[shapes])

    def _scales(self, batch: Arguments) -> dict[str, torch.Tensor | float]:
        """By output: the factor on each entry, so that each part counts on its own scale."""
        expected = self.simulation.expected(batch)
        weights: dict[str, torch.Tensor | float] = {}
        for part in self.score.parts:
            mask = part.entries(expected[part.output])
            weight = self.score.weight_of(part)
            on_entries = weight if mask is None else mask * weight
            weights[part.output] = weights.get(part.output, 0) + on_entries
        return {path: weight**0.5 for path, weight in weights.items()}

    def _add_slopes(self, batch: Arguments) -> bool:
        """Run one batch forwards and several times backwards. Return whether it has a gradient."""
        scales = self._scales(batch)
        results = self.replica.run(batch, in_float, gradients=True, runner=self._runner(batch))
        paths = [path for path in scales if results[path].requires_grad]
        outputs = [results[path] for path in paths]
        for vectors in _projections(outputs, self.projections, self.generator):
            self.tapped_run.slopes.clear()
            self.tapped_run.tensor_slopes.clear()
            scaled = [
                vector.mul_(scales[path]) for vector, path in zip(vectors, paths, strict=True)
            ]
            torch.autograd.grad(outputs, self.tapped_run.t, scaled, retain_graph=True)
            slopes = torch.tensor([*self.tapped_run.slopes.values()], dtype=torch.float64)
            self.output[[*self.tapped_run.slopes]] += slopes.square()
            for key, slope in self.tapped_run.tensor_slopes.items():
                self.by_tensor[key] += slope * slope
            self.replica.tick()
        return bool(outputs)

    def _means_no_gradient(self, error: RuntimeError, batch: Arguments) -> bool:
        """Whether a write, a subgraph or an op with no derivative can have caused the error."""
        index = self.replica.prepared.index
        if isinstance(error, torch.OutOfMemoryError):
            return False
        if isinstance(error, NotImplementedError) or index.storages:
            return True
        zero = torch.zeros((), requires_grad=True)
        probe = DifferentiableRun(index.model, lambda _, x: x + zero if is_roundable(x) else x)
        self.replica.run(batch, in_float, gradients=True, runner=probe.run)
        return probe.has_cut

    def _run_batches(self) -> bool:
        has_gradient = True
        replica = self.replica
        for batch in replica.each_batch("Ranking the groups", passes=2 + self.projections):
            self.tapped_run.counted.clear()
            try:
                has_gradient = has_gradient and self._add_slopes(batch)
            except RuntimeError as error:
                if not self._means_no_gradient(error, batch):
                    raise  # It is something else, such as a lack of memory.
                has_gradient = False
            if not has_gradient:
                replica.run(batch, in_float, runner=self.tapped_run.run)
        return has_gradient
