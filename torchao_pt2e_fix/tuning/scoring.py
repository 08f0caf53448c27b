"""Call the user's `score` on a model, and notice a score that points the wrong way."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from ..compat.tensors import tree_map_only
from ..graph.index import GraphIndex
from ..norms.modes import ops_in_train_mode
from ..observing.copying import copy_model
from ..running.batches import Batches
from ..running.state import StateRestorer
from ..sites import describe
from .checks import SetupError, check_repeatable

_DAMAGE = (0.5, 1, 2)  # the spreads of the logs of the factors
_SERIES = 3  # how often to try them
_MOST_CALLS = 16


class InputSampler:
    """A hook for before `forward`. Its `calls` are evenly spread over all that it has seen.

    The ops are ranked on these. A range fits the batches that calibrate it, so a ranking on those
    can put last an op whose range is too narrow for the data that are scored.
    """

    def __init__(self) -> None:
        self.calls: list[tuple[object, object]] = []  # each with its arguments and keywords
        self._seen = 0
        self._stride = 1

    def __call__(
        self, model: torch.nn.Module, args: tuple[object, ...], keywords: dict[str, object]
    ) -> None:
        if torch.compiler.is_compiling():  # `score` lowers the model, and these tensors are fake.
            return
        # When the list is full, drop every other call, and keep half as many from then on.
        if self._seen == _MOST_CALLS * self._stride:
            self.calls = self.calls[::2]
            self._stride = self._stride * 2
        if self._seen % self._stride == 0:
            self.calls.append(tree_map_only(torch.Tensor, torch.clone, (args, keywords)))
        self._seen += 1


class CallbackError(RuntimeError):
    """The user's `score`, `lower` or `cost` raised, or gave no number."""


def call(name: str, function: Callable[[Any], Any], model: object, what: str) -> Any:
    """Call one of the user's functions, without gradients, and name it in any error.

    Buffers that the model writes to get their values back, so a second call gives the same.
    """
    undo = contextlib.ExitStack()
    if isinstance(model, GraphModule):
        undo = StateRestorer(GraphIndex(model)).buffers_restored()
    with undo, torch.no_grad():
        try:
            return function(model)
        except Exception as error:
            raise CallbackError(f"{name} raised {error!r} on {what}.") from error


def number_from(name: str, function: Callable[[Any], Any], model: object, what: str) -> float:
    result = call(name, function, model, what)
    try:
        return float(result)
    except (TypeError, ValueError, RuntimeError):
        raise CallbackError(f"{name} must return one number, but gave {result!r}.") from None


def _keep_mode(model: GraphModule, mode: bool = False) -> GraphModule:
    if not mode and (training := ops_in_train_mode(model)):
        raise ValueError(
            f"{describe(training[0])} was exported in train mode, which eval() cannot change any "
            "more. Call model.eval() before you export"
        )
    return model


def allow_eval(model: GraphModule) -> GraphModule:
    """Let the model accept `eval()`. Most scores call it, and an exported model refuses it."""
    vars(model)["eval"] = vars(model)["train"] = functools.partial(_keep_mode, model)
    return model


class Scorer:
    """Calls the user's `score`. It scores the float model at once, and samples its inputs."""

    def __init__(
        self,
        score: Callable[[Any], float],
        exported: GraphModule,
        max_drop: float,
        batches: Batches,
    ) -> None:
        self.score = score
        self.exported = exported
        self.max_drop = max_drop
        model = allow_eval(copy_model(exported))
        self.sample = InputSampler()
        check_repeatable(model, batches)
        model.register_forward_pre_hook(self.sample, with_kwargs=True)
        self.float_score = number_from("score", score, model, "the float model")
        if not math.isfinite(self.float_score):
            raise ValueError(
                f"score gives {self.float_score} for the float model, so there is no target. It "
                "must give a finite number, where higher is better."
            )

    def _score_with_damage(self, spread: float, seed: int) -> float:
        """Score the float model with a random factor on each weight, or return NaN."""
        model = allow_eval(copy_model(self.exported))
        generator = torch.Generator().manual_seed(seed)
        for weight in model.parameters():
            factors = (torch.randn(weight.shape, generator=generator) * spread).exp()
            weight.data = weight.data * factors.to(weight)
        try:
            return number_from("score", self.score, model, "a damaged model")
        except CallbackError:
            return math.nan

    @functools.cached_property
    def _score_when_ruined(self) -> float:
        """Score ever more damaged models, and return the last score if each one was higher.

        Otherwise return -inf: the score then points the right way.
        """
        ends = []
        for seed in range(_SERIES):
            last = self.float_score
            for spread in _DAMAGE:
                score = self._score_with_damage(spread, seed)
                has_risen = score > last
                if not has_risen:
                    return -math.inf
                last = score
            ends.append(last)
        return min(ends)

    def __call__(self, model: object, what: str) -> float:
        """Score a model, and raise if the score seems to point the wrong way.

        A quantized model may beat the float one by luck. But if all damage raises the score, it is
        a loss.
        """
        score = number_from("score", self.score, model, what)
        if self.float_score + self.max_drop < score and score < self._score_when_ruined:
            raise SetupError(
                f"score rises as the model gets worse: it is {self.float_score:.4g} in float, "
                f"{score:.4g} once quantized, and {self._score_when_ruined:.4g} with ruined "
                "weights. Higher must be better, so negate a loss or a perplexity."
            )
        return score
