"""`tune`: from a model and the user's own metric to a model that meets it and ships.

checks.py       refuses a setup in which a result would mean nothing
evaluating.py   one recipe: prepare, calibrate, convert and score
replay.py       runs the quantizer once for all recipes
scoring.py      calls the user's functions, and keeps some inputs of `score`
calling.py      lets `score` call a lowered model as it calls the float one
costs.py        counts bytes and multiply-adds, and so prices the remedies
search.py       which recipes to try
finals.py       lowers a few of them, and picks the winner
records.py      what the user gets back
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import GraphModule

from ..compat.names import Quantizer
from ..equalizing import equalized
from ..options import Options, check_options
from ..problems import Problem
from ..running.batches import Batches
from . import checks
from .costs import rank
from .evaluating import Evaluator
from .finals import Finals
from .records import ALL, Cost, Trial, Tuned
from .scoring import CallbackError, Scorer
from .search import OutOfTrials, TrialSearch

__all__ = ["Cost", "Trial", "Tuned", "tune"]

_MOST_FAILED_FINALISTS = 5
_NO_RECIPE = (
    "No recipe that was tried meets the target and leaves something quantized as it was. Try a "
    "larger max_drop, a wider quantizer, or QAT."
)


def _show(line: str) -> None:
    print(f"tune: {line}", file=sys.stderr, flush=True)


def _search_for_a_recipe(search: TrialSearch, evaluator: Evaluator, finals: Finals) -> bool:
    """Search and judge the winner, again and again until one passes.

    Return whether the trials ran out.
    """
    finalist = search.trial(())
    is_spent = len(search.trials) == search.max_trials
    if is_spent:
        return True
    assert evaluator.replica
    search.show("ranking the ops by their noise and their cost")
    wide = None if evaluator.wide is None else evaluator.wide_layers
    search.ranking = rank(evaluator.replica, wide, finalist.cost.weight_bytes)
    for _ in range(_MOST_FAILED_FINALISTS):
        finals.correct_the_search(finalist)
        try:
            search.run()
        except OutOfTrials:
            is_spent = True
        if not (waiting := finals.waiting()):
            break
        # If even the best score fails in Python and once lowered, the others will too.
        if finals.judge(finalist := waiting[0]) or not search.is_success(finalist):
            break
    return is_spent


def _repair_lowering(search: TrialSearch, finals: Finals) -> bool:
    """Add to every recipe the ops that lowering harms. Return whether that meets the target."""
    trial = search.trial(())
    with contextlib.suppress(OutOfTrials):
        while new := [x for x in finals.ops_that_lowering_harms(trial) if x not in search.required]:
            trial = search.trial(tuple(new))
            if trial.error:
                break
            search.required = tuple(trial.recipe)
            if finals.judge(trial):
                return True
    if finals.error and not finals.best:  # No model can be judged, so a search means nothing.
        raise finals.error
    return False


def _run(search: TrialSearch, evaluator: Evaluator, finals: Finals) -> str:
    """Judge the plain model, search if it is not good enough, and return why the search ended."""
    plain = search.trial(())
    # A plain model that fails in Python may pass once lowered.
    is_done = (finals.lower or search.is_success(plain)) and finals.judge(plain)
    is_done = is_done or _repair_lowering(search, finals)
    if evaluator.wide is not None and search.max_trials > 1:
        search.trial(ALL)
    is_spent = not is_done and _search_for_a_recipe(search, evaluator, finals)
    finals.compare_by_cost()
    finals.judge_all_wide()
    if is_done and search.required:
        return "Lowering harmed these ops, and the rest meets the target as it is."
    if is_done:
        return "The plain quantizer meets the target."
    if is_spent:
        return f"All {search.max_trials} trials are spent. More, with max_trials, may do better."
    if finals.is_reached(finals.winner().trial):
        return "Little is left to win."
    if obstacle := evaluator.replica and evaluator.replica.obstacle:
        return f"{_NO_RECIPE} The noise was not measured, because {obstacle}."
    return _NO_RECIPE


def _better_of(plain: Evaluator, of_equalized: Evaluator) -> tuple[Evaluator, str]:
    """Return the evaluator whose model scores higher with no recipe, and say what happened."""
    before, after = plain.plain_score(), of_equalized.plain_score()
    is_better = after > before or math.isnan(before)
    verdict = "is kept" if is_better else "is dropped"
    remark = f"equalize takes the score from {before:.6g} to {after:.6g}, and {verdict}."
    return of_equalized if is_better else plain, remark


def _failures(trials: Iterable[Trial]) -> str:
    errors = [trial.error for trial in trials if trial.error]
    return f"{len(errors)} failed, the first because {errors[0].rstrip('.')}." if errors else ""


def _in_words(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "it was interrupted."
    return str(error) if isinstance(error, CallbackError) else f"the next step raised {error!r}."


def tune(
    exported: GraphModule,
    quantizer: Quantizer,
    batches: Iterable[object],
    *,
    score: Callable[[Any], float],
    max_drop: float,
    wide: Quantizer | None = None,
    lower: Callable[[GraphModule], Any] | None = None,
    cost: Callable[[Any], float] | None = None,
    max_trials: int = 20,
    options: Options | None = None,
    progress: bool = True,
    fit_weights: bool = False,
    widen_io: bool = False,
    fit_ranges: bool = False,
    equalize: bool = False,
) -> Tuned:
    """Find the cheapest set of ops to keep in float or to widen, so that a score meets a target.

    Such a set is a *recipe*. Each one that is tried is really prepared, calibrated and converted.

    Args:
        exported: What `prepare_pt2e` takes. It is left unchanged.
        quantizer: Any PT2E quantizer. Only copies of it run.
        batches: What `calibrate` takes. They calibrate each trial.
        score: Gets a model, without gradients, and returns a number. Higher is better.
        max_drop: How far the score may fall below the float model's, in its own unit.
        wide: The quantizer that the ops of a recipe get. Without it they stay in float.
        lower: As for `explain`. `score` can call its result just as it calls the float model. The
            plain model and a few finalists are lowered, and then only those scores count. If
            lowering harms a layer, it is found as by `explain`, and is part of every recipe.
        cost: Gets a finalist that passes, lowered if there is `lower`, and returns a number, such
            as a latency. The lowest wins.
        max_trials: The most recipes to try.
        options: For each `prepare_pt2e`. A recipe is added to their `keep_float`.
        progress: Whether to print a line on stderr for each trial.
        fit_weights: Whether to fit the weights' integers to `batches`, once, before the search.
        widen_io: Whether `wide` may change the types of the model's inputs and outputs.
        fit_ranges: Whether to try `fit_ranges` first. Its ranges are kept if `score` rises.
        equalize: Whether to try `equalize` before that. Its model is kept if `score` rises.

    Returns:
        A `Tuned`, with the converted `model`, its `recipe`, and whether it `reached` the target. If
        the search is interrupted or `score` raises, it is the best so far, with a warning.

    Raises:
        TypeError: If an argument has the wrong type, or a quantizer cannot be copied.
        ValueError: If no weight is quantized, if the float model gives random results, or if
            `score` rises as the model gets worse.
        RuntimeError: If `score` fails on the float or the plain model, or nothing can be lowered.

    Example::

        tuned = tune(exported, quantizer, batches, score=accuracy, max_drop=0.01, lower=to_pte)
        print(tuned)
    """
    checks.check_export(exported)
    checks.check_function("score", score, "a number")
    max_drop, max_trials = checks.check_budget(max_drop, max_trials)
    checks.check_quantizer("quantizer", quantizer)
    if wide is not None:
        checks.check_quantizer("wide", wide)
    if lower is not None:
        checks.check_function("lower", lower, "what score can call")
    if cost is not None:
        checks.check_function("cost", cost, "a number")
    check_options(options)
    flags = {"fit_weights": fit_weights, "fit_ranges": fit_ranges, "equalize": equalize}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is True or False here. tune fits to its own batches.")
    calibration = Batches(exported, batches, once=False, name="batches")
    show = _show if progress else lambda line: None
    scorer = Scorer(score, exported, max_drop, calibration)
    show(f"the float model scores {scorer.float_score:.6g}")
    settings = quantizer, wide, options, list(calibration), scorer, fit_weights, widen_io
    evaluator = Evaluator(exported, *settings)
    about_equalizing = ""
    if equalize:
        model, summary = equalized(exported, calibration)
        for line in summary.lines():
            show(line)
        evaluator, about_equalizing = _better_of(evaluator, Evaluator(model, *settings))
        show(about_equalizing)
    if about_ranges := evaluator.try_fitted_ranges() if fit_ranges else "":
        show(about_ranges)
    search = TrialSearch(evaluator.evaluate, scorer.float_score - max_drop, max_trials, show)
    finals = Finals(search, evaluator, lower, cost)
    stopped_by = None
    try:
        reason = _run(search, evaluator, finals)
    except (KeyboardInterrupt, Exception) as error:
        if isinstance(error, checks.SetupError) or not (finals.best if lower else search.trials):
            raise
        reason = f"Stopped after {len(search.trials)} finished trials: {_in_words(error)}"
        Problem("tune-stopped", f"{reason} The result is the best of those.").warn(UserWarning)
        stopped_by = error
    trial, model, lowered = finals.winner()
    remarks = [reason, _failures(search.trials.values()), evaluator.remark]
    remarks += [about_equalizing, about_ranges]
    return Tuned(
        model=model,
        reached=finals.is_reached(trial),
        score=trial.shipped_score,
        float_score=scorer.float_score,
        recipe=evaluator.replayable(trial).recipe,
        parameter="keep_float" if wide is None else "widen",
        cost=trial.cost,
        trials=list(map(evaluator.replayable, search.trials.values())),
        reason=" ".join(filter(None, remarks)),
        error=stopped_by,
        lowered=lowered,
        measured_cost=trial.measured_cost,
        equalized=evaluator.exported is not exported,
        fitted_ranges=bool(evaluator.ranges),
    )
