"""Compare a pass's outputs with the float model's: all together, and each on its own scale."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping

import torch

from ..observing.statistics import non_finite_in
from .entries import Expected, Part
from .signal import Signal, squared_error


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal and noise < math.inf else -math.inf


def with_a_figure(outputs: Mapping[str, Expected]) -> Mapping[str, Expected]:
    """The outputs that have dB: those in floating point, or all if there are none."""
    return {path: x for path, x in outputs.items() if x.value.is_floating_point()} or outputs


def _error_of_masked(expected: Expected, given: torch.Tensor) -> float:
    """How far the masked entries have come up among those that matter."""
    if expected.masked is None or given.shape != expected.value.shape:
        return 0
    lowest = expected.value[expected.matters].min()
    return squared_error((given[expected.masked] - lowest).clamp(min=0), None, None)


class Score:
    """The errors of one model or plan in these `parts`, summed over the batches."""

    def __init__(self, signal: Signal, parts: Iterable[Part]) -> None:
        self.signal = signal
        self.noise_together = 0.0
        self.noise = dict.fromkeys(parts, 0.0)
        self.non_finite: set[str] = set()  # what the outputs hold where float's are finite
        self.entries = Counter[str]()  # of the integer outputs
        self._equal = Counter[str]()  # those among them that equal float's

    def add(self, expected: Mapping[str, Expected], given: Mapping[str, torch.Tensor]) -> None:
        """Add one batch's errors."""
        errors = {
            path: squared_error(x.value, given[path], x.finite)
            for path, x in with_a_figure(expected).items()
        }
        self.noise_together += sum(errors.values())
        for path in (path for path, error in errors.items() if error == math.inf):
            self.non_finite |= non_finite_in(given[path])
        for part in self.noise:
            output = expected[part.output]
            error = errors[part.output]
            if (entries := part.entries(output)) is not output.finite:
                error = squared_error(output.value, given[part.output], entries)
            if part.source is None:
                error += _error_of_masked(output, given[part.output])
            self.noise[part] += error
        for path, output in expected.items():
            if not output.value.is_floating_point():
                self.entries[path] += output.value.numel()
                if given[path].shape == output.value.shape:
                    self._equal[path] += int((given[path] == output.value).sum())

    def only(self, parts: Iterable[Part]) -> Score:
        """Return this score for fewer parts."""
        fewer = copy.copy(self)
        fewer.noise = {part: self.noise[part] for part in parts}
        return fewer

    @property
    def sqnr(self) -> float:
        """The dB of all outputs together, with their offsets, masks and fills."""
        return decibels(self.signal.together, self.noise_together)

    @property
    def agreement(self) -> dict[str, float]:
        """For each integer or boolean output, the share of its entries that are float's."""
        return {path: self._equal[path] / count for path, count in self.entries.items() if count}

    @property
    def disagreements(self) -> dict[str, int]:
        """For each integer or boolean output, how many of its entries differ from float's."""
        return {path: self.entries[path] - self._equal[path] for path in self.agreement}

    @property
    def by_output(self) -> dict[str, float]:
        """The dB of each floating-point output."""
        wholes = [x for x in self.parts if x.source is None and x.output not in self.agreement]
        return {part.output: self.sqnr_of(part) for part in wholes}

    @property
    def parts(self) -> list[Part]:
        """The parts that have a signal, or all if none has."""
        return [part for part in self.noise if self.signal.by_part[part]] or list(self.noise)

    def sqnr_of(self, part: Part) -> float:
        return decibels(self.signal.by_part[part], self.noise[part])

    @property
    def worst(self) -> float:
        return min(map(self.sqnr_of, self.parts), default=math.inf)

    def weight_of(self, part: Part) -> float:
        """Return the factor on a squared error in this part, which puts it on its own scale."""
        return 1 / (self.signal.by_part[part] or 1) / len(self.parts)

    def errors_by_sample(
        self, expected: Mapping[str, Expected], given: Mapping[str, torch.Tensor], samples: int
    ) -> torch.Tensor:
        """Return each sample's part of one batch's `relative_noise`. It can be differentiated.

        The error of an output with no axis for the samples, such as a loss, is spread over them.
        """
        total = torch.zeros(samples)
        for part in self.parts:
            output = expected[part.output]
            result = given[part.output]
            if result.shape != output.value.shape:  # Its size depends on the data.
                return torch.full((samples,), math.inf)
            error = result.float() - output.value.float()
            if (entries := part.entries(output)) is not None:
                error = error.where(entries, 0)
            axis = self.signal.sample_axes.get(part.output)
            if axis is None:
                squares = error.square().sum() / samples
            else:
                squares = error.movedim(axis, 0).reshape(samples, -1).square().sum(1)
            total = total + squares.cpu() * self.weight_of(part)
        return total

    @property
    def relative_noise(self) -> float:
        """The mean over the parts of noise over signal."""
        return sum(self.noise[part] * self.weight_of(part) for part in self.parts)
