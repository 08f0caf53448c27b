"""Choose the recipes to try, and keep the best model. Only a real score decides anything.

1. Bisect for how many steps of the ranking it takes.
2. If no number does, a cure may harm. Then add the steps one by one, and keep those that help.
3. Take back what is not needed: large pieces first, and of those the ones with the most weights.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator

from torch.fx import GraphModule

from ..report.advising.search import Ops, fewest_steps, joined, pruned
from .ranking import Ranking
from .records import Trial, Tuned

_RUNG = 1.15  # Bisection tries counts this far apart. Finer ones would cost trials that 3 needs.


class OutOfTrials(Exception):
    """The budget is spent."""


def _ladder(most: int) -> list[int]:
    counts = {round(_RUNG**power) for power in range(int(math.log(max(most, 1), _RUNG)) + 1)}
    return sorted(count for count in counts | {most} if 0 < count <= most)


def _pieces(recipe: Ops, weights: dict[str, int]) -> Iterator[Ops]:
    """Its quarters, then its eighths and so on, down to single entries."""
    size = len(recipe)
    while size > 1:
        size = math.ceil(size / (4 if size == len(recipe) else 2))
        pieces = [recipe[at : at + size] for at in range(0, len(recipe), size)]
        # Of pieces with equal weights, the quietest goes first.
        yield from sorted(pieces[::-1], key=lambda x: -sum(weights.get(name, 0) for name in x))


class Search:
    def __init__(
        self,
        evaluate: Callable[[Ops], tuple[Trial, GraphModule]],
        target: float,
        max_trials: int,
        show: Callable[[str], None],
    ) -> None:
        self.evaluate, self.target, self.max_trials, self.show = evaluate, target, max_trials, show
        self.trials: dict[frozenset[str], Trial] = {}
        self.best: tuple[Trial, GraphModule] | None = None

    def _is_success(self, trial: Trial) -> bool:
        has_narrow = trial.cost.narrow_layers or not self._plain(trial).cost.narrow_layers
        return trial.score >= self.target and bool(has_narrow)

    def _plain(self, otherwise: Trial) -> Trial:
        return self.trials.get(frozenset(), otherwise)

    def _merit(self, trial: Trial) -> tuple[float, ...]:
        """Successes by their cost, and then the others by their score."""
        cheapness = -trial.cost.cured_weights, -len(trial.recipe)
        if self._is_success(trial):
            return 1, *cheapness, trial.score
        return 0, -math.inf if math.isnan(trial.score) else trial.score, *cheapness

    def require_a_trial(self) -> None:
        if len(self.trials) >= self.max_trials:
            raise OutOfTrials

    def _trial(self, recipe: Ops) -> Trial:
        if (key := frozenset(recipe)) not in self.trials:
            self.require_a_trial()
            gc.collect()  # A graph is full of cycles, so only this frees the last trial's model.
            trial, model = self.evaluate(recipe)
            if self.best is None or self._merit(trial) > self._merit(self.best[0]):
                self.best = trial, model
            self.trials[key] = trial
            self.show(f"trial {len(self.trials)} of at most {self.max_trials}: {trial}")
        return self.trials[key]

    def passes(self, recipe: Ops) -> bool:
        return self._is_success(self._trial(recipe))

    def _scores_enough(self, recipe: Ops) -> bool:
        return self._trial(recipe).score >= self.target

    def _one_by_one(self, steps: list[Ops]) -> Ops | None:
        recipe: Ops = ()
        for step in steps:
            if self._merit(self._trial(recipe + step)) > self._merit(self._trial(recipe)):
                recipe += step
                if self.passes(recipe):
                    return recipe
        return None

    def run(self, ranking: Ranking) -> str:
        """Returns why it ended, unless it raises `OutOfTrials`."""
        steps = ranking.steps
        count = fewest_steps(steps, _ladder(len(steps)), self._scores_enough)
        recipe = self._one_by_one(steps) if count is None else joined(steps[:count])
        if recipe is not None:
            pruned(recipe, _pieces(recipe, ranking.weights), lambda _, fewer: self.passes(fewer))
        if any(map(self._is_success, self.trials.values())):
            return "No entry could be taken back."
        return (
            "No recipe that was tried meets the target and leaves something quantized as it "
            f"was. Try a larger max_drop, a wider quantizer, or QAT. {ranking.obstacle}"
        ).strip()

    def result(
        self, float_score: float, parameter: str, reason: str, error: BaseException | None = None
    ) -> Tuned:
        assert self.best
        trial, model = self.best
        return Tuned(
            model=model,
            reached=self._is_success(trial),
            score=trial.score,
            float_score=float_score,
            recipe=list(trial.recipe),
            parameter=parameter,
            cost=trial.cost,
            trials=list(self.trials.values()),
            reason=reason,
            error=error,
        )
