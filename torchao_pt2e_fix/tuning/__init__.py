"""`tune`: from a model and the user's own metric to a converted model that meets it.

evaluating.py   one recipe: prepare, calibrate, convert and score
sampling.py     some of the inputs that the score uses
ranking.py      which ops to cure first, by the report
search.py       which recipes to try
records.py      what the user gets back
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable

from torch.fx import GraphModule

from ..calibrating.batches import Batches
from ..compat.flow import prepared_for_qat
from ..compat.names import Quantizer
from ..options import Options, check_options
from ..problems import Problem
from .evaluating import Evaluator, ScoreError, Setup, installed_options_for
from .ranking import rank
from .records import Cost, Trial, Tuned
from .search import OutOfTrials, Search

__all__ = ["Cost", "Trial", "Tuned", "tune"]


def _check(exported: object, score: object, max_drop: object, max_trials: object) -> None:
    if not isinstance(exported, GraphModule):
        raise TypeError(
            f"tune takes a GraphModule, not a {type(exported).__name__}. "
            "Start from torch.export.export(model, inputs).module()."
        )
    if prepared_for_qat(exported) is not None:
        raise ValueError("This model is prepared already. Give tune a fresh export.")
    if not callable(score):
        raise TypeError(f"score must be a function from a model to a number, not {score!r}.")
    if not isinstance(max_drop, int | float) or not 0 <= max_drop < math.inf:
        raise ValueError(f"max_drop is how far the score may fall, 0 or more, not {max_drop!r}.")
    if not isinstance(max_trials, int) or max_trials < 1:
        raise ValueError(f"max_trials is a number of conversions, 1 or more, not {max_trials!r}.")


def _show(line: str) -> None:
    print(f"tune: {line}", file=sys.stderr, flush=True)


def _run(search: Search, evaluator: Evaluator, show: Callable[[str], None]) -> str:
    """Returns why the search ended."""
    if search.passes(()):
        return "The plain quantizer meets the target."
    search.require_a_trial()
    show("ranking the ops by their noise")
    return search.run(rank(evaluator.setup, evaluator.sample))


def tune(
    exported: GraphModule,
    quantizer: Quantizer,
    batches: Iterable[object],
    *,
    score: Callable[[GraphModule], float],
    max_drop: float,
    wide: Quantizer | None = None,
    max_trials: int = 20,
    options: Options | None = None,
    progress: bool = True,
) -> Tuned:
    """Find the cheapest recipe whose converted model scores within `max_drop` of the float one.

    Args:
        exported: What `prepare_pt2e` takes. It is left unchanged.
        quantizer: Any PT2E quantizer.
        batches: What `calibrate` takes. They calibrate each trial.
        score: Gets a model, without gradients, and returns a number. Higher is better.
        max_drop: How far the score may fall below the float model's, in its own unit.
        wide: The quantizer that the ops of a recipe get. Without it they stay in float.
        max_trials: The most real conversions to make.
        options: For each `prepare_pt2e`. A recipe is added to their `keep_float`.
        progress: Whether to print a line on stderr for each trial.

    If it is interrupted or a trial fails, it warns and returns the best of the finished trials.
    """
    _check(exported, score, max_drop, max_trials)
    check_options(options)
    kept = list(Batches(exported, batches, once=False, name="batches"))
    options = options or installed_options_for(exported, quantizer)
    setup = Setup(exported, quantizer, wide, options, kept)
    evaluator, show = Evaluator(setup, score), _show if progress else lambda line: None
    float_score = evaluator.float_score()
    show(f"the float model scores {float_score:.6g}")
    search = Search(evaluator.evaluate, float_score - max_drop, max_trials, show)
    try:
        reason = _run(search, evaluator, show)
    except OutOfTrials:
        reason = f"All {max_trials} trials are spent. More, with max_trials, may find a better one."
    except (KeyboardInterrupt, Exception) as error:
        if not search.trials:
            raise
        reason = f"Stopped after {len(search.trials)} finished trials: {_in_words(error)}"
        Problem("tune-stopped", f"{reason} The result is the best of those.").warn(UserWarning)
        return search.result(float_score, setup.parameter, reason, error)
    return search.result(float_score, setup.parameter, reason)


def _in_words(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "it was interrupted."
    return str(error) if isinstance(error, ScoreError) else f"the next step raised {error!r}."
