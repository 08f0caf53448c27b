"""Choose the recipes to try. Only a real score decides whether one passes.

1. Bisect for how many steps of the ranking it takes.
2. If no number does, a cure may harm. Then add the steps one by one, and keep those that help.
3. Swap the costliest kernel for cheaper ones.
4. Take back what is not needed, starting with what removes the least noise for its price.

No trial is spent on a saving below `LEAST_SAVING`.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable

from torch.fx import GraphModule

from ..report.advising.search import fewest_steps, joined
from .ranking import CureOrder
from .records import ALL, Recipe, Trial

LEAST_SAVING = 0.02  # as a price: so much of the plain model's size, or of its work
_PRICE_STEP = 1.15  # Bisection tries prices this far apart.
_MOST_MISSES = 3  # Taking back ends after so many failures in a row. What follows is less likely.
_PIECES = 8  # It takes back about so large a part of the price at a time.


class OutOfTrials(Exception):
    """The budget is spent."""


class Search:
    """`target` is for the scores in Python. It keeps the model of the best trial."""

    def __init__(
        self,
        evaluate: Callable[[Recipe], tuple[Trial, GraphModule | None]],
        target: float,
        max_trials: int,
        show: Callable[[str], None],
    ) -> None:
        self.evaluate, self.target, self.max_trials, self.show = evaluate, target, max_trials, show
        self.ranking = CureOrder({}, [])
        self.least_price = 0.0  # It rises when cheaper recipes have failed once lowered.
        self.trials: dict[frozenset[str], Trial] = {}
        self.best: tuple[Trial, GraphModule] | None = None

    def leaves_a_layer_narrow(self, trial: Trial) -> bool:
        plain = self.trials.get(frozenset(), trial)
        return bool(trial.cost.narrow_layers) or not plain.cost.narrow_layers

    def is_success(self, trial: Trial) -> bool:
        is_eligible = not trial.error and self.ranking.price(trial.recipe) >= self.least_price
        return is_eligible and trial.score >= self.target and self.leaves_a_layer_narrow(trial)

    def merit(self, trial: Trial) -> tuple[float, ...]:
        """Successes by their price, and then the others by their score."""
        cheapness = -self.ranking.price(trial.recipe), -len(trial.recipe)
        if self.is_success(trial):
            return 1, *cheapness, trial.score
        return 0, -math.inf if math.isnan(trial.score) else trial.score, *cheapness

    def candidates(self) -> list[Trial]:
        """The trials that may win, best first. All of `wide` is not among them."""
        trials = [x for x in self.trials.values() if not x.error and not x.is_all_wide]
        return sorted(trials, key=self.merit, reverse=True)

    def require_a_trial(self) -> None:
        if len(self.trials) >= self.max_trials:
            raise OutOfTrials

    def trial(self, recipe: Recipe) -> Trial:
        if (key := frozenset(recipe)) not in self.trials:
            self.require_a_trial()
            trial, model = self.evaluate(recipe)
            if model is not None and recipe != ALL:
                if self.best is None or self.merit(trial) > self.merit(self.best[0]):
                    self.best = trial, model
            self.trials[key] = trial
            self.show(f"trial {len(self.trials)} of at most {self.max_trials}: {trial}")
        return self.trials[key]

    def _passes(self, recipe: Recipe) -> bool:
        is_eligible = self.ranking.price(recipe) >= self.least_price
        return is_eligible and self.is_success(self.trial(recipe))

    def _running_prices(self, steps: list[Recipe]) -> list[float]:
        return list(itertools.accumulate(map(self.ranking.price, steps)))

    def _bisected(self, steps: list[Recipe]) -> Recipe | None:
        """The fewest of the `steps` that pass, to within `_PRICE_STEP` of the price."""
        counts: list[int] = []
        limit = math.inf
        for count, price in reversed(list(enumerate(self._running_prices(steps), start=1))):
            if price <= limit:
                counts.insert(0, count)
                limit = min(price / _PRICE_STEP, price - LEAST_SAVING)
        fewest = fewest_steps(steps, counts, self._passes)
        return None if fewest is None else joined(steps[:fewest])

    def _one_by_one(self, steps: list[Recipe]) -> Recipe | None:
        recipe: Recipe = ()
        for step in steps:
            if self.merit(self.trial(recipe + step)) > self.merit(self.trial(recipe)):
                recipe += step
                if self._passes(recipe):
                    return recipe
        return None

    def _swapped(self, recipe: Recipe) -> Recipe:
        """A costly kernel may come up just when several cheap ones would have been enough."""
        ranking, banned = self.ranking, list[Recipe]()
        while kernels := ranking.kernels_in(recipe):
            banned.append(max(kernels, key=ranking.prices.__getitem__))
            steps = ranking.steps(without=banned)
            budget = ranking.price(recipe) - LEAST_SAVING
            del steps[bisect.bisect(self._running_prices(steps), budget) :]
            failed = [x for x in self.candidates() if not x.score >= self.target]
            # As much noise as a recipe that has failed is not worth a trial.
            too_noisy = min((ranking.noise_left(x.recipe) for x in failed), default=math.inf)
            if ranking.noise_left(joined(steps)) >= too_noisy or not self._passes(joined(steps)):
                break
            recipe = self._bisected(steps) or ()
        return recipe

    def _prune(self, recipe: Recipe) -> None:
        ranking, misses = self.ranking, 0

        def without(names: Recipe) -> Recipe:
            return tuple(name for name in recipe if name not in names)

        def gain_for_price(kernel: Recipe) -> float:
            gain = ranking.noise_left(without(kernel)) - ranking.noise_left(recipe)
            return gain / ranking.prices[kernel]

        piece: Recipe = ()
        for kernel in sorted(ranking.kernels_in(recipe), key=gain_for_price):
            piece += kernel
            if ranking.price(piece) >= max(LEAST_SAVING, ranking.price(recipe) / _PIECES):
                if self._passes(without(piece)):
                    recipe, misses = without(piece), 0
                elif (misses := misses + 1) == _MOST_MISSES:
                    return
                piece = ()

    def run(self) -> None:
        """Raises `OutOfTrials` if it would have gone on."""
        steps = self.ranking.steps()
        if recipe := self._bisected(steps) or self._one_by_one(steps):
            self._prune(self._swapped(recipe))
