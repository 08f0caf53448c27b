"""Choose the winner among a few finalists, by the score and the cost of the model that ships.

The search runs in Python, whose score can be better or worse than the lowered model's. So each
finalist that fails once lowered corrects the target that the search aims at.
"""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import GraphModule

from ..graph.index import GraphIndex
from ..observing.copying import copy_model
from ..report.lowering import LoweringCheck
from ..report.simulating.simulation import Simulation
from ..running.state import StateRestorer
from .calling import LikeTheFloatModel
from .evaluating import Evaluator, describe_model
from .records import ALL, Trial
from .scoring import CallbackError, call, number_from
from .search import LEAST_SAVING, TrialSearch

_TO_COMPARE = 3  # With `cost`, so many of the cheapest recipes that pass in Python are finalists.


class Finalist(NamedTuple):
    trial: Trial
    model: GraphModule
    lowered: Any


def _distance(first: float, second: float) -> float:
    distance = abs(first - second)
    return math.inf if math.isnan(distance) else distance


class Finals:
    """Lowers and measures the finalists, and keeps the best.

    Without `lower` and `cost`, a finalist is just a trial.
    """

    def __init__(
        self,
        search: TrialSearch,
        evaluator: Evaluator,
        lower: Callable[[GraphModule], Any] | None,
        cost: Callable[[Any], float] | None,
    ) -> None:
        self.search, self.evaluator, self.scorer = search, evaluator, evaluator.scorer
        self.lower, self.cost = lower, cost
        self.judged: set[frozenset[str]] = set()
        self.adapts: bool | None = None  # whether `score` calls a lowered model like the float one
        self.failures = 0  # of treated models, once lowered
        self.best: Finalist | None = None
        self.error: CallbackError | None = None  # the first that a finalist met

    def is_reached(self, trial: Trial) -> bool:
        may_win = trial.is_all_wide or self.search.leaves_a_layer_narrow(trial)
        return may_win and trial.shipped_score >= self.scorer.float_score - self.scorer.max_drop

    def _merit(self, trial: Trial) -> tuple[float, ...]:
        price = math.inf if trial.is_all_wide else self.search.ranking.price(trial.recipe)
        if self.is_reached(trial):
            return 1, -(trial.measured_cost or 0), -price
        return 0, -math.inf if math.isnan(trial.shipped_score) else trial.shipped_score, -price

    def _lowered_score(self, trial: Trial, model: GraphModule, lowered: Any) -> float:
        """Score a lowered model, called like the float one or as it is, whichever `score` expects.

        The first finalist decides. A score that is written for the lowered model's own way of
        calling fails on the other, or is then further from the score in Python.
        """
        what = f"{describe_model(trial.recipe)}, once lowered"
        adapted = LikeTheFloatModel(lowered, model)
        if self.adapts is not None:
            return self.scorer(adapted if self.adapts else lowered, what)
        scores: dict[bool, float] = {}
        with contextlib.suppress(CallbackError):
            scores[True] = self.scorer(adapted, what)
        if adapted.has_adapted or not scores:
            try:
                scores[False] = self.scorer(self._afresh(trial, model, lowered), what)
            except CallbackError:
                if not scores:
                    raise
        self.adapts = min(sorted(scores), key=lambda key: _distance(scores[key], trial.score))
        return scores[self.adapts]

    def _afresh(self, trial: Trial, model: GraphModule, lowered: Any) -> Any:
        """Lower a model with a state again, since one that was scored has moved on."""
        if not self.lower or not StateRestorer(GraphIndex(model)).buffers:
            return lowered
        return call("lower", self.lower, copy_model(model, True), describe_model(trial.recipe))

    def _measured_cost(self, trial: Trial, model: GraphModule, lowered: Any) -> float:
        assert self.cost
        what = describe_model(trial.recipe)
        try:
            cost = number_from("cost", self.cost, lowered if self.lower else model, what)
        except CallbackError:
            if not self.lower or not self.adapts:
                raise
            cost = number_from("cost", self.cost, LikeTheFloatModel(lowered, model), what)
        if math.isnan(cost):
            raise CallbackError(f"cost gave NaN for {what}.")
        return cost

    def _measured(self, trial: Trial, model: GraphModule) -> Finalist:
        lowered = None
        if self.lower:
            lowered = call("lower", self.lower, model, describe_model(trial.recipe))
            score = self._lowered_score(trial, model, lowered)
            trial = dataclasses.replace(trial, lowered_score=score)
        if self.cost and (trial.is_all_wide or self.is_reached(trial)):
            cost = self._measured_cost(trial, model, lowered)
            trial = dataclasses.replace(trial, measured_cost=cost)
        return Finalist(trial, model, lowered)

    def _model_of(self, trial: Trial) -> GraphModule:
        if (kept := self.search.best) and kept[0].recipe == trial.recipe:
            return kept[1]
        return self.evaluator.convert(tuple(trial.recipe))[0]

    def ops_that_lowering_harms(self, trial: Trial) -> list[str]:
        """Search as `explain(lower=...)` does, if the judged trial got worse or failed to lower."""
        trial = self.search.trials[frozenset(trial.recipe)]
        if not self.lower or not self.evaluator.replica:
            return []
        if not trial.error and not trial.shipped_score < trial.score:
            return []
        simulation = Simulation(self.evaluator.replica, defaultdict(dict))
        check = LoweringCheck(simulation, self._model_of(trial), self.lower)
        _, fault = check.run(simulation.score_model(copy_model(check.converted, True)))
        if not fault or not fault.entries:
            return []
        self.search.show(str(fault.finding))
        return fault.entries

    def judge(self, trial: Trial) -> bool:
        """Lower and measure the trial's model, and return whether it reaches the target."""
        self.judged.add(key := frozenset(trial.recipe))
        model = self._model_of(trial)
        try:
            with StateRestorer(GraphIndex(model)).buffers_restored():  # `lowered` may share them.
                finalist = self._measured(trial, model)
        except CallbackError as error:
            self.error = self.error or error
            trial = dataclasses.replace(trial, error=str(error))
        else:
            trial = finalist.trial
            may_win = self.cost or not trial.is_all_wide
            if may_win and (not self.best or self._merit(trial) > self._merit(self.best.trial)):
                self.best = finalist
        self.search.trials[key] = trial
        if self.lower or self.cost:
            self.search.show(f"finalist: {trial}")
        return not trial.error and self.is_reached(trial)

    def correct_the_search(self, failed: Trial) -> None:
        """Raise the search's target, after a trial that passed in Python failed once lowered.

        The new target is that trial's drop in Python, shrunk by the factor by which the lowered
        model missed. If Python shows no drop, or this fails again, the least price of a recipe
        rises instead.
        """
        search, in_float = self.search, self.scorer.float_score
        failed = search.trials[frozenset(failed.recipe)]
        if failed.lowered_score is None:
            return
        in_python, lowered = in_float - failed.score, in_float - failed.lowered_score
        if 0 < in_python < math.inf and lowered > 0:
            at_least = min(in_python / 2, in_float - search.target)
            search.target = in_float - max(in_python * self.scorer.max_drop / lowered, at_least)
        if failed.recipe:
            full_price = sum(map(search.ranking.price, search.ranking.steps()))
            price = search.ranking.price(failed.recipe) * 4**self.failures + LEAST_SAVING / 2
            search.least_price = min(price, full_price - LEAST_SAVING / 2)
            self.failures += 1

    def waiting(self) -> list[Trial]:
        """The candidates that have not been judged, best first."""
        return [x for x in self.search.candidates() if frozenset(x.recipe) not in self.judged]

    def compare_by_cost(self) -> None:
        """Judge a few more recipes that pass, so that the user's `cost` can choose among them."""
        if not self.cost:
            return
        passing = [trial for trial in self.waiting() if self.search.is_success(trial)]
        for trial in passing[: _TO_COMPARE - 1]:
            self.judge(trial)

    def judge_all_wide(self) -> None:
        """Measure `wide` alone as the finalists are measured, since it takes no search at all."""
        all_wide = self.search.trials.get(frozenset(ALL))
        if all_wide and not all_wide.error and (self.lower or self.cost):
            self.judge(all_wide)

    def winner(self) -> Finalist:
        """Return the best finalist. A lowered model with a state is made afresh."""
        if self.best and (self.lower or self.is_reached(self.best.trial)):
            return self.best._replace(lowered=self._afresh(*self.best))
        assert self.search.best  # With nothing to lower, the search's own best needs no judging.
        return Finalist(*self.search.best, lowered=None)
