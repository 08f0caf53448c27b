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


class _Merit(NamedTuple):
    """Finalists compare by these fields, in order. The greatest wins."""

    is_reached: bool
    worth: float  # the negated cost if the target is reached, and otherwise the score
    negated_price: float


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
        self.search = search
        self.evaluator = evaluator
        self.scorer = evaluator.scorer
        self.lower = lower
        self.cost = cost
        self.judged: set[frozenset[str]] = set()
        self.adapts: bool | None = None  # whether `score` calls a lowered model like the float one
        self.failures = 0  # of treated models, once lowered
        self.best: Finalist | None = None
        self.error: CallbackError | None = None  # the first that a finalist met

    def is_reached(self, trial: Trial) -> bool:
        may_win = trial.is_all_wide or self.search.leaves_a_layer_narrow(trial)
        target = self.scorer.float_score - self.scorer.max_drop
        return may_win and trial.shipped_score >= target

    def _merit(self, trial: Trial) -> _Merit:
        price = math.inf if trial.is_all_wide else self.search.ranking.price(trial.recipe)
        if self.is_reached(trial):
            return _Merit(True, -(trial.measured_cost or 0), -price)
        score = -math.inf if math.isnan(trial.shipped_score) else trial.shipped_score
        return _Merit(False, score, -price)

    def _beats_the_best(self, trial: Trial) -> bool:
        if trial.is_all_wide and not self.cost:  # Only a measured cost can speak for it.
            return False
        return not self.best or self._merit(trial) > self._merit(self.best.trial)

    def _lowered_score(self, trial: Trial, model: GraphModule, lowered: Any) -> float:
        """Score a lowered model, called like the float one or as it is, whichever `score` expects.

        The first finalist decides. A score that is written for the lowered model's own way of
        calling fails on the other, or is then further from the score in Python.
        """
        what = f"{describe_model(trial.recipe)}, once lowered"
        adapted = LikeTheFloatModel(lowered, model)
        if self.adapts is not None:
            return self.scorer(adapted if self.adapts else lowered, what)
        scores: dict[bool, float] = {}  # by whether the call was adapted
        with contextlib.suppress(CallbackError):
            scores[True] = self.scorer(adapted, what)
        if adapted.has_adapted or not scores:
            try:
                scores[False] = self.scorer(self._afresh(trial, model, lowered), what)
            except CallbackError:
                if not scores:
                    raise
        # At a tie the model is called as it is, since False sorts first.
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
        """Return the trial's converted model. The search keeps that of its best trial."""
        if self.search.best:
            best_trial, best_model = self.search.best
            if best_trial.recipe == trial.recipe:
                return best_model
        model, *_ = self.evaluator.convert(tuple(trial.recipe))
        return model

    def ops_that_lowering_harms(self, trial: Trial) -> list[str]:
        """Search as `explain(lower=...)` does, if the judged trial got worse or failed to lower."""
        trial = self.search.trials[frozenset(trial.recipe)]
        if not self.lower or not self.evaluator.replica:
            return []
        was_harmed = trial.error or trial.shipped_score < trial.score
        if not was_harmed:
            return []
        simulation = Simulation(self.evaluator.replica, defaultdict(dict))
        check = LoweringCheck(simulation, self._model_of(trial), self.lower)
        in_python = simulation.score_model(copy_model(check.converted, shares_weights=True))
        _, fault = check.run(in_python)
        if not fault or not fault.entries:
            return []
        self.search.show(str(fault.finding))
        return fault.entries

    def judge(self, trial: Trial) -> bool:
        """Lower and measure the trial's model, and return whether it reaches the target."""
        key = frozenset(trial.recipe)
        self.judged.add(key)
        model = self._model_of(trial)
        try:
            with StateRestorer(GraphIndex(model)).buffers_restored():  # `lowered` may share them.
                finalist = self._measured(trial, model)
        except CallbackError as error:
            self.error = self.error or error
            trial = dataclasses.replace(trial, error=str(error))
        else:
            trial = finalist.trial
            if self._beats_the_best(trial):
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
        search = self.search
        in_float = self.scorer.float_score
        failed = search.trials[frozenset(failed.recipe)]
        if failed.lowered_score is None:
            return
        drop_in_python = in_float - failed.score
        drop_once_lowered = in_float - failed.lowered_score
        if 0 < drop_in_python < math.inf and drop_once_lowered > 0:
            shrunk_drop = drop_in_python * self.scorer.max_drop / drop_once_lowered
            # One failure at most halves the drop, since its gap to Python may be chance.
            least_drop = min(drop_in_python / 2, in_float - search.target)
            search.target = in_float - max(shrunk_drop, least_drop)
        if failed.recipe:
            # The next recipe must cost more: just more at first, and far more with each failure.
            price = search.ranking.price(failed.recipe) * 4**self.failures + LEAST_SAVING / 2
            full_price = sum(map(search.ranking.price, search.ranking.steps()))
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
