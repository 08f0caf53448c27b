"""The search of `report/advising/search.py`, in which only a real score makes a recipe pass."""

import math
from collections.abc import Callable

from torch.fx import GraphModule

from ..report.advising.remedies import Recipe, RemedyOrder
from ..report.advising.search import Search
from .records import ALL, Trial

LEAST_SAVING = 0.02  # as a price: so much of the plain model's size, or of its work


class OutOfTrials(Exception):
    """The budget is spent."""


class TrialSearch(Search):
    """A search in which each recipe is really converted and scored. It keeps the best model.

    `target` is for the scores in Python.
    """

    def __init__(
        self,
        evaluate: Callable[[Recipe], tuple[Trial, GraphModule | None]],
        target: float,
        max_trials: int,
        show: Callable[[str], None],
    ) -> None:
        super().__init__(RemedyOrder({}, []), target, LEAST_SAVING)
        self.evaluate = evaluate
        self.max_trials = max_trials
        self.show = show
        self.least_price = 0.0  # It rises when cheaper recipes have failed once lowered.
        self.required: Recipe = ()  # Every recipe has these ops, since lowering harms them.
        self.trials: dict[frozenset[str], Trial] = {}
        self.best: tuple[Trial, GraphModule] | None = None

    def leaves_a_layer_narrow(self, trial: Trial) -> bool:
        plain = self.trials.get(frozenset(), trial)
        return bool(trial.cost.narrow_layers) or not plain.cost.narrow_layers

    def is_success(self, trial: Trial) -> bool:
        is_eligible = not trial.error and self.ranking.price(trial.recipe) >= self.least_price
        is_eligible &= trial.is_all_wide or set(self.required) <= set(trial.recipe)
        return is_eligible and trial.score >= self.target and self.leaves_a_layer_narrow(trial)

    def merit(self, trial: Trial) -> tuple[float, ...]:
        """Return a key that sorts successes by their price, ahead of the others by their score."""
        cheapness = -self.ranking.price(trial.recipe), -len(trial.recipe)
        if self.is_success(trial):
            return 1, *cheapness, trial.score
        return 0, -math.inf if math.isnan(trial.score) else trial.score, *cheapness

    def candidates(self) -> list[Trial]:
        """The trials that may win, best first. All of `wide` is not among them."""
        trials = [x for x in self.trials.values() if not x.error and not x.is_all_wide]
        return sorted(trials, key=self.merit, reverse=True)

    def trial(self, recipe: Recipe) -> Trial:
        """Convert and score the recipe, unless that was done before."""
        if recipe != ALL:
            recipe = tuple(dict.fromkeys((*self.required, *recipe)))
        if (key := frozenset(recipe)) not in self.trials:
            if len(self.trials) >= self.max_trials:
                raise OutOfTrials
            trial, model = self.evaluate(recipe)
            if model is not None and recipe != ALL:
                self.scores[recipe] = trial.score
                if self.best is None or self.merit(trial) > self.merit(self.best[0]):
                    self.best = trial, model
            self.trials[key] = trial
            self.show(f"trial {len(self.trials)} of at most {self.max_trials}: {trial}")
        return self.trials[key]

    def passes(self, recipe: Recipe) -> bool:
        is_eligible = self.ranking.price(recipe) >= self.least_price
        return is_eligible and self.is_success(self.trial(recipe))

    def _one_by_one(self, steps: list[Recipe]) -> Recipe | None:
        """Add the steps in turn, and keep only those that raise the score.

        This is for the case that no number of steps is enough, because one of them does harm.
        """
        recipe: Recipe = ()
        for step in steps:
            if self.merit(self.trial(recipe + step)) > self.merit(self.trial(recipe)):
                recipe += step
                if self.passes(recipe):
                    return recipe
        return None

    def run(self) -> None:
        """Run the search. It raises `OutOfTrials` if it would have gone on."""
        steps = self.ranking.steps()
        if recipe := self.bisected(steps) or self._one_by_one(steps):
            self.trimmed(recipe)
