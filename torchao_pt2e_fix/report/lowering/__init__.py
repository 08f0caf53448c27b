"""Lower the converted model with the user's function, and find the layer at which that goes wrong.

Integer kernels round some values the other way than Python does, and later layers spread that. So
a sound lowered model differs from Python's by up to the quantization noise itself, and the two
cannot be compared with each other. Each is compared with a reference instead, and lowering counts
as a fault if it has clearly more noise than Python has.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node

from ...compat.tensors import tree_leaves
from ...graph import ops
from ...judging.reference import outputs_by_path, returned_nodes
from ...judging.scoring import Score
from ...judging.signal import squared_error
from ...observing.copying import copy_model
from ...problems import Problem
from ...sharing.patterns import OpIndex
from ..records import show_decibels
from ..simulating.simulation import Simulation
from .cuts import Culprit, Cuts, is_static

Lower = Callable[[GraphModule], Any]

_MOST_ENTRIES = 6  # to name in a message
_CHANCE = 1e-4
_MUST_ACCEPT = (
    "To find the layer, `lower` is called on models with the same inputs and one other tensor as "
    "their output, so it must not expect the model's own outputs."
)


class Fault(NamedTuple):
    """A finding about lowering, with the `keep_float` entries to try. There may be none."""

    finding: Problem
    entries: list[str]


def _is_clearly_more(noise: float, allowed: float, signal: float, entries: int) -> bool:
    """Whether `noise` is over twice as large as `allowed`, beyond what chance explains.

    The log of the ratio of two sums of n squared errors has a deviation of 2 / sqrt(n), and three
    deviations are granted. Errors in the last half of a float's digits never count.
    """
    factor = 2 * math.exp(6 / math.sqrt(max(entries, 1)))
    return noise > factor * max(allowed, signal * torch.finfo(torch.float32).eps)


def _are_clearly_more(wrong: int, allowed: int, entries: int) -> bool:
    """Whether so many wrong entries are over twice the `allowed` ones, beyond what chance explains.

    The count is taken to be binomial, at twice the rate that Laplace's rule gives for `allowed`.
    """
    rate = torch.tensor(min(2 * (allowed + 1) / (entries + 2), 1), dtype=torch.float64)
    counts = torch.arange(wrong, entries + 1, dtype=torch.float64)
    chance = torch.distributions.Binomial(entries, rate).log_prob(counts).exp().sum()
    return wrong > 2 * allowed and bool(chance < _CHANCE)


class _Unrounded(Interpreter):
    """Runs a converted model with its weights, and clips its activations without rounding them."""

    def run_node(self, node: Node) -> object:
        if not (ops.is_quantize(node) or ops.is_dequantize(node)):
            return super().run_node(node)
        value = self.env[node.all_input_nodes[0]]
        if not value.is_floating_point() or "per_tensor" not in str(node.target):
            return super().run_node(node)
        if not is_static(node):
            return value.clone()
        settings: Any = node.args[1:5]
        scale, zero, low, high = settings
        return value.clamp((low - zero) * scale, (high - zero) * scale)


class LoweringCheck:
    """Compares one converted model in Python with what `lower` makes of it."""

    def __init__(self, simulation: Simulation, converted: GraphModule, lower: Lower) -> None:
        self.simulation = simulation
        self.converted = converted
        self._lower = lower
        self.error: Exception | None = None  # of the last attempt that failed

    def lower(self, model: GraphModule) -> Any:
        """Lower a copy, since what ships may share the buffers of the model that it is given."""
        with torch.no_grad():
            return self._lower(copy_model(model, shares_weights=True))

    def _differs(self, part: GraphModule) -> bool | None:
        """Lower a cut model, and tell whether that adds noise. Return None if it fails."""
        noise = 0.0
        allowed = 0.0
        signal = 0.0
        entries = 0
        reference = _Unrounded(copy_model(part, True)).run
        replica = self.simulation.replica
        try:
            models = reference, self.lower(part), part
            for batch in replica.each_batch("Comparing", passes=len(models)):
                with torch.no_grad():
                    results = [replica.call(model, batch) for model in models]
                exact, lowered, python = ([*outputs_by_path(x).values()][-1] for x in results)
                if lowered.shape != exact.shape:
                    return None
                noise += squared_error(exact, lowered, None)
                allowed += squared_error(exact, python, None)
                signal = signal + squared_error(exact, None, None)
                entries = entries + exact.numel()
        except Exception as error:  # A backend may raise anything. The finding quotes it.
            self.error = error
            return None
        return _is_clearly_more(noise, allowed, signal, entries)

    def _fault(self, kind: str, start: str, culprit: Culprit) -> Fault:
        if not culprit.ops:
            cause = f"a part of the model failed with {self.error!r:.200}"
            cause = cause if self.error else "the parts of the model gave other shapes"
            message = f"{start} The layer was not found, because {cause}. {_MUST_ACCEPT}"
            return Fault(Problem(kind, message), [])
        layers = (list(filter(ops.weights_of, culprit.ops)) or culprit.ops)[:_MOST_ENTRIES]
        entries = [OpIndex(self.converted).portable(node.name) for node in layers]
        message = f"{start} That starts at {layers[0].name}. Try Options(keep_float={entries})."
        return Fault(Problem.at(kind, message, *layers), entries)

    def _find_difference(self, python: Score, lowered: Score) -> Fault | None:
        """Name the first layer at which the two part, if lowering has harmed an output."""
        signal = self.simulation.signal
        changes = {
            x.output: f"{show_decibels(python.sqnr_of(x))} in Python to "
            f"{show_decibels(lowered.sqnr_of(x))}"
            for x in sorted(python.noise, key=lowered.sqnr_of)
            if x.source is None and x.output not in python.agreement
            if _is_clearly_more(
                lowered.noise[x], python.noise[x], signal.by_part[x], signal.counts[x]
            )
        }
        for path, wrong in lowered.disagreements.items():
            if _are_clearly_more(wrong, python.disagreements[path], python.entries[path]):
                shares = python.agreement[path], lowered.agreement[path]
                changes[path] = "{:.1%} of its entries right in Python to {:.1%}".format(*shares)
        if not changes:
            return None
        path, change = next(iter(changes.items()))
        output = returned_nodes(self.converted).get(path, self.converted.graph.output_node())
        culprit = Cuts(self.converted).bisect(output, self._differs)
        return self._fault("lowering-differs", f"Lowering takes {path} from {change}.", culprit)

    def run(self, python: Score) -> tuple[Score | None, Fault | None]:
        """Return the lowered model's score if it runs, and the fault if it has one.

        `python` is the converted model's score.
        """
        try:
            lowered = self.simulation.score_model(self.lower(self.converted))
        except Exception as error:  # A backend may raise anything. The finding quotes it.
            start = f"Lowering or running the model failed with {error!r:.300}."
        else:
            return lowered, self._find_difference(python, lowered)
        return None, self._find_failure(start)

    def _find_failure(self, start: str) -> Fault:
        """Name a layer only if a part before it runs once lowered, and one with it does not."""
        output = self.converted.graph.output_node()
        cuts = Cuts(self.converted)
        culprit = cuts.bisect(output, lambda part: self._differs(part) is None, brackets=True)
        if culprit.is_bracketed:
            return self._fault("lowering-fails", start, culprit)
        causes = " ".join(self._likely_causes()) or _MUST_ACCEPT
        return Fault(
            Problem("lowering-fails", f"{start} No layer was found to cause that. {causes}"), []
        )

    def _likely_causes(self) -> Iterator[str]:
        """Yield what is unusual in the batches or the outputs, and so may have upset `lower`."""
        shapes = set()
        numbers: set[str] = set()
        for batch in self.simulation.replica.batches:
            values = tree_leaves(batch)
            shapes.add(tuple(tuple(x.shape) for x in values if isinstance(x, torch.Tensor)))
            numbers.update(type(x).__name__ for x in values if not isinstance(x, torch.Tensor))
        if len(shapes) > 1:
            first, second, *_ = sorted(shapes)
            yield (
                f"The batches have several shapes, such as {first} and {second}, and a file has "
                "one unless `lower` exports with dynamic shapes. Drop or pad a short last batch."
            )
        if numbers:
            yield f"The lowered model must take the inputs of type {', '.join(sorted(numbers))}."
        returned = tree_leaves(self.converted.graph.output_node().args[0])
        if not all(isinstance(x, Node) for x in returned):
            yield "An output is None or a constant, which the lowered model must pass on."
