"""Choose a short list of ops to keep in float, or to widen, so that each output reaches a target.

A list must pass twice: by the sum of the noise of the groups that it leaves, and when it is run.
Errors can cancel on a few inputs, and a search by the runs alone would pick the list on which they
happen to. The sum also costs nothing, and spares most of the runs.
"""

import functools
import math
from collections.abc import Callable

from torch.fx import Node

from ...graph.ops import WEIGHTED, attribute, name_of, weights_of
from ...judging.scoring import decibels
from ...observing.statistics import bits_of
from ...sites import tensor_of
from ..records import Noise, share_of_weights, show_bytes, show_count, show_decibels
from ..simulating.simulation import Plan, Simulation
from .plans import Widening, plan_with
from .remedies import Recipe, order_remedies
from .search import Search, joined

_SLACK = 0.5  # dB. Pruning may cost so much,
_MARGIN = 3.0  # or whatever lies this far over the target.
_FLOAT_LEEWAY = 3.0  # dB. A float op costs far more than a wide one, so its list is kept shorter.


class _Advice(list[str]):
    parameter: str  # that takes the list
    sqnr: float  # of the worst output, in dB, as simulated with the remedy on these ops
    reached: bool  # whether that meets the target
    added_bytes: int  # by which the converted model's weights grow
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


class _SimulatedSearch(Search):
    """A search that the simulation judges, in which each op has a price of 1.

    `plan` says what is quantized once some ops have the remedy. The sum of the groups' `noise` may
    miss the target by `leeway`.
    """

    def __init__(
        self,
        simulation: Simulation,
        noise: list[Noise],
        plan: Callable[[Recipe], Plan],
        layers: set[Node] | None,
        leeway: float,
    ) -> None:
        self.simulation = simulation
        self.plan = functools.cache(plan)
        self.leeway = leeway
        self.alone = {entry.group.index: 10 ** (-entry.sqnr / 10) for entry in noise}
        shares = {entry.group.index: entry.share for entry in noise}
        ranking = order_remedies(simulation.prepared, shares, lambda x: dict.fromkeys(x, 1), layers)
        super().__init__(ranking, target=math.inf, least_saving=1)
        self.most = joined(ranking.steps())

    def sqnr(self, ops: Recipe) -> float:
        if ops not in self.scores:
            self.scores[ops] = self.simulation.score(self.plan(ops)).worst
        return self.scores[ops]

    def _untreated(self, ops: Recipe) -> set[int]:
        """Return the groups whose tensors are all quantized as before, for one reader or more."""
        plan = self.plan(ops)
        before = self.simulation.everything
        tensors = {(x.group, tensor_of(site)) for site, x in before.items()}
        kept = {(x.group, tensor_of(site)) for site, x in before.items() if plan.get(site) is x}
        return self.alone.keys() - {group for group, _ in tensors - kept}

    def passes(self, recipe: Recipe) -> bool:
        left = sum(
            self.alone[group] for group in self._untreated(recipe) - self._untreated(self.most)
        )
        if_noise_adds = decibels(1, 10 ** (-self.sqnr(self.most) / 10) + left)
        return if_noise_adds >= self.target - self.leeway and self.sqnr(recipe) >= self.target

    def shortest(self, target: float) -> Recipe:
        """Return the ops that reach `target`, or else those that come nearest to it."""
        if self.sqnr(()) < target and self.sqnr(self.most) < target:
            target = self.sqnr(self.most) - _SLACK
            self.leeway = math.inf
        if self.sqnr(()) >= target:
            return ()
        self.target = target
        ops = self.bisected(self.ranking.steps()) or self.most
        self.target = max(target, min(self.sqnr(ops) - _SLACK, target + _MARGIN))
        return self.trimmed(ops)

    def fill_in(self, advice: _Advice, ops: Recipe, target: float, cost: str, at_best: str) -> None:
        """Give the advice its figures and its note.

        `cost` describes what the list costs, and `at_best` is what to say if no list is enough.
        """
        advice.sqnr = self.sqnr(ops)
        advice.reached = self.sqnr(ops) >= target
        old, new = show_decibels(self.sqnr(())), show_decibels(advice.sqnr)
        advice.recipe = list(map(self.simulation.prepared.names.portable, advice))
        output = "The worst output" if self.simulation.parts[1:] else "The output"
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
    plan = functools.partial(plan_with, simulation, ())
    search = _SimulatedSearch(simulation, noise, plan, layers, _FLOAT_LEEWAY)
    ops = search.shortest(target)
    plan_after = search.plan(ops)
    quantized = len(_weighted(plan_after))
    weights = {}  # the bytes by which each grows
    for site, rounder in simulation.everything.items():
        tensor = tensor_of(site)
        if tensor.op == "get_attr" and site not in plan_after:
            added_bits = 32 - bits_of(rounder.observer)
            weights[tensor] = added_bits * attribute(tensor).numel() // 8
    left = (
        f", with {quantized} of {len(layers)} convs and linears still quantized and "
        f"{show_bytes(sum(weights.values()))} more of weights"
    )
    at_best = (
        f"{show_decibels(search.sqnr(search.most))} with all but the quietest groups in "
        "float. Try a wider dtype, per-channel weights or QAT."
    )
    suggestion = FloatSuggestion([*simulation.prepared.options.keep_float, *ops])
    suggestion.added_bytes = sum(weights.values())
    search.fill_in(suggestion, ops, target, left if layers else "", at_best)
    return suggestion


def suggest_widening(
    simulation: Simulation, noise: list[Noise], target: float
) -> WideningSuggestion:
    widening = Widening(simulation)
    of_activations = [entry for entry in noise if entry.group.index in widening.activations]
    search = _SimulatedSearch(simulation, of_activations, widening.plan, layers=None, leeway=0)
    ops = search.shortest(target)
    suggestion = WideningSuggestion([*widening.already, *ops])
    suggestion.ceiling = search.sqnr(search.most)
    ceiling = show_decibels(suggestion.ceiling)
    suggestion.share = widening.share(search.plan(ops))
    suggestion.added_bytes = 0
    cost = (
        f", with {suggestion.share:.0%} of the activations wide and weights of the same size. All "
        f"would give {ceiling}"
    )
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
