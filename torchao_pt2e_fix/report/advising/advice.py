"""Choose a short list of ops to keep in float, or to widen, so that each output reaches a target.

A list must pass twice: by the sum of the noise of the groups that it leaves, and when it is run.
Errors can cancel on a few inputs, and a search by the runs alone would pick the list on which they
happen to. The sum also costs nothing, and spares most of the runs.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable

from torch.fx import Node

from ...graph.ops import WEIGHTED, name_of, weights_of
from ...sites import tensor_of
from ..judging.scoring import decibels
from ..records import Noise, share_of_weights, show_count, show_decibels
from ..running.simulation import Plan, Simulation
from .plans import Widening, plan_with
from .search import Ops, fewest_steps, joined, pruned, steps_of

_MOST_TRIALS = 48  # in pruning
_MOST_MISSES = 4  # runs in a row. The ops that follow are noisier, so a single one is not tried.
_SLACK, _MARGIN = 0.5, 3.0  # Pruning may cost so many dB, or whatever is this far over the target.
_FLOAT_LEEWAY = 3.0  # dB. A float op costs far more than a wide one, so its list is kept shorter.


class _Advice(list[str]):
    parameter: str  # that takes the list
    sqnr: float  # of the worst output, in dB, as simulated with the cure on these ops
    reached: bool  # whether that meets the target
    note: str
    recipe: list[str]  # the same ops by address, which fits other exports of the model too

    def __str__(self) -> str:
        return f"{self.parameter}={list(self)}\n{self.note}" if self else self.note


class FloatSuggestion(_Advice):
    """The entries for `Options.keep_float`, with what was measured for them."""

    parameter = "keep_float"


class WideningSuggestion(_Advice):
    """The entries for `MixedQuantizer`'s `widen`, with what was measured for them."""

    parameter = "widen"
    ceiling: float  # the output's dB with every activation in 16 bits
    share: float  # of the activations, that this list puts in 16 bits


class _Search:
    """`plan` says what is quantized once some ops have the cure. `noise` gives the order."""

    def __init__(
        self, simulation: Simulation, noise: list[Noise], plan: Callable[[Ops], Plan]
    ) -> None:
        self.simulation, self.plan = simulation, functools.cache(plan)
        self.sqnr = functools.cache(lambda ops: simulation.score(self.plan(ops)).worst)
        self.alone = {entry.group.index: entry.sqnr for entry in noise}
        self.steps = steps_of(entry.group for entry in noise)

    def first(self, count: int) -> Ops:
        return joined(self.steps[:count])

    def _uncured(self, ops: Ops) -> set[int]:
        """The groups whose tensors are all still rounded as before, for one reader or more."""
        plan, before = self.plan(ops), self.simulation.everything
        tensors = {(x.group, tensor_of(site)) for site, x in before.items()}
        kept = {(x.group, tensor_of(site)) for site, x in before.items() if plan.get(site) is x}
        return self.alone.keys() - {group for group, _ in tensors - kept}

    def _sqnr_if_noise_adds(self, ops: Ops, best: Ops) -> float:
        """The dB if the noise of the groups that `best` cures, and `ops` do not, just adds up."""
        parts = [self.alone[group] for group in self._uncured(ops) - self._uncured(best)]
        return decibels(1, sum(10 ** (-part / 10) for part in (self.sqnr(best), *parts)))

    def shortest(self, target: float, most: int, leeway: float = 0) -> Ops:
        """The ops that reach `target` within `most` steps, or else those that come nearest to it.

        The sum of the groups' noise may miss the target by `leeway`.
        """
        if self.sqnr(()) >= target:
            return ()
        if self.sqnr(best := self.first(most)) < target:
            target, leeway = self.sqnr(best) - _SLACK, math.inf
            if self.sqnr(()) >= target:
                return ()

        def adds_up(ops: Ops) -> bool:
            return self._sqnr_if_noise_adds(ops, best) >= target - leeway

        count = fewest_steps(
            self.steps, range(most), lambda x: adds_up(x) and self.sqnr(x) >= target
        )
        return self._pruned(most if count is None else count, target, adds_up)

    def _pruned(self, count: int, target: float, adds_up: Callable[[Ops], bool]) -> Ops:
        """The ops of the first `count` steps, without those that gain almost nothing."""
        ops, misses = self.first(count), 0
        least = max(target, min(self.sqnr(ops) - _SLACK, target + _MARGIN))

        def can_go(unit: Ops, fewer: Ops) -> bool:
            nonlocal misses
            if (misses >= _MOST_MISSES and len(unit) == 1) or not adds_up(fewer):
                return False
            misses = 0 if self.sqnr(fewer) >= least else misses + 1
            return not misses

        units = [(name,) for name in ops] if len(ops) <= _MOST_TRIALS else self.steps[:count]
        return pruned(ops, reversed(units[-_MOST_TRIALS:]), can_go)

    def fill_in(self, advice: _Advice, ops: Ops, target: float, cost: str, at_best: str) -> None:
        """`cost` is what the list leaves, and `at_best` what to say if no list is enough."""
        advice.sqnr, advice.reached = self.sqnr(ops), self.sqnr(ops) >= target
        old, new = show_decibels(self.sqnr(())), show_decibels(advice.sqnr)
        advice.recipe = list(map(self.simulation.prepared.names.portable, advice))
        output = "The worst output" if self.simulation.has_several_parts else "The output"
        if ops and advice.reached:
            note = f"{output} goes from {old} to {new}{cost}."
        elif ops:
            note = (
                f"This falls short: {target:g} dB is out of reach. {output} goes from {old} to "
                f"{new}{cost}. It has {at_best}"
            )
        elif advice.reached:
            note = f"{output} has {old} already."
        else:
            note = f"{target:g} dB is out of reach. {output} has {old}, and {at_best}"
        batches = self.simulation.replica.batches
        advice.note = (
            f"{note}\nThis is simulated, on {show_count(batches.samples, batches.count)}. Expect "
            "less on others, above all if calibration has seen these. tune checks real conversions."
        )


def _weighted(plan: Plan) -> set[Node]:
    """The convs and linears whose weights the plan quantizes."""
    edges = [site for site in plan if isinstance(site, tuple) and name_of(site[1]) in WEIGHTED]
    return {op for tensor, op in edges if weights_of(op)[0].args[:1] == (tensor,)}


def suggest_float(simulation: Simulation, noise: list[Noise], target: float) -> FloatSuggestion:
    layers = _weighted(simulation.everything)
    search = _Search(simulation, noise, lambda ops: plan_with(simulation, keep_float=ops))

    def is_all_float(count: int) -> bool:
        plan = search.plan(search.first(count))
        return not (_weighted(plan) if layers else plan)

    most = bisect.bisect_left(range(1, len(search.steps) + 1), True, key=is_all_float)
    ops = search.shortest(target, most, _FLOAT_LEEWAY)
    quantized = len(_weighted(search.plan(ops)))
    left = f", with {quantized} of {len(layers)} convs and linears still quantized"
    at_best = (
        f"{show_decibels(search.sqnr(search.first(most)))} with all but the quietest groups in "
        "float. Try a wider dtype, per-channel weights or QAT."
    )
    suggestion = FloatSuggestion([*simulation.prepared.options.keep_float, *ops])
    search.fill_in(suggestion, ops, target, left if layers else "", at_best)
    return suggestion


def suggest_widening(
    simulation: Simulation, noise: list[Noise], target: float
) -> WideningSuggestion:
    widening = Widening(simulation)
    of_activations = [entry for entry in noise if entry.group.index in widening.activations]
    # Each wide tensor costs cycles, so a chain of views must be noisier to earn its place.
    of_activations.sort(key=lambda entry: entry.sqnr + 10 * math.log10(len(entry.group.tensors)))
    search = _Search(simulation, of_activations, widening.plan)
    ops = search.shortest(target, len(search.steps))
    suggestion = WideningSuggestion([*widening.already, *ops])
    suggestion.ceiling = search.sqnr(search.first(len(search.steps)))
    ceiling = show_decibels(suggestion.ceiling)
    suggestion.share = widening.share(search.plan(ops))
    cost = f", with {suggestion.share:.0%} of the activations wide. All would give {ceiling}"
    at_best = (
        f"{ceiling} even with 16 bits everywhere. Try per-channel weights, more calibration or QAT."
    )
    if (in_weights := share_of_weights(noise)) > 1 / 2:
        at_best = (
            f"{ceiling} even with all activations in 16 bits, since {in_weights:.0%} of the noise "
            "is in the weights. Use convert_pt2e(fit_weights=...), or give tune a wide quantizer "
            "with more bits for them."
        )
    search.fill_in(suggestion, ops, target, cost, at_best)
    suggestion.note += " The wide observers must have a small eps, such as 2**-24."
    return suggestion
