"""Make the converted model of one recipe, and score it."""

import copy
import dataclasses
import gc
import math
import time
from collections.abc import Sized
from functools import partial

import torch
from torch.fx import GraphModule, Node

from ..api import convert_pt2e, prepare_pt2e
from ..calibrating import calibrate
from ..compat.flow import forget_converted_models
from ..compat.names import Quantizer, is_observer
from ..compat.observers import cache_qparams
from ..fitting.ranges import FittedRanges, apply_ranges, find_better_ranges
from ..fitting.weights import Fitted, convert_fitted, fit, fitted_weights
from ..hosting.copies import converted_copy
from ..hosting.install import installed_options
from ..mixing import NARROW_IO, MixedQuantizer
from ..observing.copying import copy_model
from ..observing.records import recorded_options
from ..options import Options
from ..report.advising.remedies import Recipe
from ..report.simulating.replica import Replica
from ..running.batches import Arguments
from .checks import check_something_is_quantized, why_never_quantized
from .costs import Layer, cost_of, layers_of
from .records import ALL, Cost, Trial
from .replay import ReplayingQuantizer, can_replay
from .scoring import Scorer, allow_eval


class Evaluator:
    """Makes and scores the model of each recipe.

    The plain model, which has an empty recipe, must come first. The ranking is made from it.
    """

    def __init__(
        self,
        exported: GraphModule,
        quantizer: Quantizer,
        wide: Quantizer | None,
        options: Options | None,
        batches: list[Arguments],
        scorer: Scorer,
        fit_weights: bool,
        widen_io: bool,
    ) -> None:
        self.exported = exported
        self.options = options
        self.batches = batches
        self.scorer = scorer
        self.narrow, self.wide = (
            ReplayingQuantizer(x) if x is not None and can_replay(exported, x) else x
            for x in (quantizer, wide)
        )
        self.replica: Replica | None = None  # of the plain model, to rank its ops on
        self.wide_layers: dict[str, Layer] = {}  # by node name, with all of them wide
        self.fit_weights = fit_weights
        self.widen_io = widen_io
        self.fitted: Fitted = {}  # on the plain model. A treated one has some of the same weights.
        self.ranges: FittedRanges = {}
        self.keep_io: set[frozenset[str]] = set()  # the recipes in which `NARROW_IO` has an effect
        self.remark = ""  # on layers that no trial quantizes

    def _prepared(self, recipe: Recipe) -> GraphModule:
        quantizer = _unused(self.narrow)
        options = self.options
        # A replay takes nothing from the export. A real run of the quantizer may write to it.
        is_replay = isinstance(quantizer, ReplayingQuantizer) and quantizer.annotated is not None
        if recipe and self.wide is not None:
            widen = recipe if self.widen_io else (*recipe, NARROW_IO)
            quantizer = MixedQuantizer(quantizer, _unused(self.wide), widen=widen)
        elif recipe and options:
            options = dataclasses.replace(options, keep_float=[*options.keep_float, *recipe])
        model = prepare_pt2e(copy_model(self.exported, is_replay), quantizer, options=options)
        if recipe and isinstance(quantizer, MixedQuantizer) and quantizer.keeps_io:
            self.keep_io.add(frozenset(recipe))
        if self.options is None:  # Of the installed patterns, only those that fit are kept.
            fallback = installed_options().fallback_spec
            self.options = dataclasses.replace(recorded_options(model), fallback_spec=fallback)
        return model

    def _examine_plain(self, prepared: GraphModule, layers: dict[Node, Layer]) -> None:
        """Check the plain model, keep a replica of it for the ranking, and fit its weights."""
        check_something_is_quantized(prepared, layers)
        in_float = [node for node, layer in layers.items() if not layer.is_narrow]
        if hidden := [node for node in in_float if node.graph is not prepared.graph]:
            self.remark = why_never_quantized(prepared, hidden)
        inputs = self.scorer.sample.calls or self.batches
        with torch.inference_mode(False):
            # It holds nodes of the model that it gets, which would keep the converted one alive.
            self.replica = Replica(copy_model(prepared, shares_weights=True), inputs, once=False)
        if self.fit_weights:
            self.fitted = fit(prepared, self.batches)
            weights = fitted_weights(self.replica.prepared.model, self.fitted)
            for weight, integers in weights.items():
                dequantized = partial(weight.grid.dequantized, integers)
                self.replica.quantizing.fitted |= dict.fromkeys(weight.calls, dequantized)

    def plain_score(self) -> float:
        """Score the model with no recipe, before the search. It has fitted weights if so asked."""
        prepared = calibrate(self._prepared(()), self.batches)
        fitted = fit(prepared, self.batches) if self.fit_weights else {}
        model = convert_fitted(prepared, fitted, convert_pt2e)
        forget_converted_models()
        return self.scorer(allow_eval(model), describe_model(()))

    def try_fitted_ranges(self) -> str:
        """Fit the plain model's ranges, keep them if `score` rises, and say what happened."""
        prepared = calibrate(self._prepared(()), self.batches)
        ranges, outcome = find_better_ranges(prepared, self.batches)
        if not ranges:
            return outcome
        before = self.scorer(allow_eval(converted_copy(prepared)), describe_model(()))
        apply_ranges(prepared, ranges)
        after = self.scorer(allow_eval(converted_copy(prepared)), "the model with fitted ranges")
        is_better = after > before or math.isnan(before)
        self.ranges = ranges if is_better else {}
        verdict = "are kept" if is_better else "are dropped"
        return f"The fitted ranges take the score from {before:.6g} to {after:.6g}, and {verdict}."

    def replayable(self, trial: Trial) -> Trial:
        """Return the trial with the recipe that gives the same annotations outside `tune`."""
        keeps_io = frozenset(trial.recipe) in self.keep_io
        return dataclasses.replace(trial, recipe=[*trial.recipe, NARROW_IO]) if keeps_io else trial

    def convert(self, recipe: Recipe) -> tuple[GraphModule, Cost]:
        """Prepare, calibrate and convert the model with this recipe."""
        gc.collect()  # A graph is full of cycles, so only this frees the last trial's model.
        prepared = calibrate(self._prepared(recipe), self.batches)
        apply_ranges(prepared, self.ranges)
        for observer in filter(is_observer, prepared.modules()):
            cache_qparams(observer)
        layers = layers_of(prepared)
        if not recipe and self.replica is None:
            self._examine_plain(prepared, layers)
        elif recipe == ALL:
            self.wide_layers = {node.name: layer for node, layer in layers.items()}
        model = convert_fitted(prepared, self.fitted, convert_pt2e)
        forget_converted_models()
        return allow_eval(model), cost_of(list(layers.values()), model)

    def evaluate(self, recipe: Recipe) -> tuple[Trial, GraphModule | None]:
        """Convert and score a recipe.

        If it cannot be converted, that is a failed trial. For the empty recipe the error is raised,
        since no other recipe could do better.
        """
        start = time.perf_counter()
        try:
            model, cost = self.convert(recipe)
        except Exception as error:
            if not recipe:
                raise
            seconds = time.perf_counter() - start
            failure = f"converting it raised {error!r}"
            return Trial(list(recipe), math.nan, Cost(0, 0, 0, 0), seconds, 0, failure), None
        converted = time.perf_counter()
        score = self.scorer(model, describe_model(recipe))
        end = time.perf_counter()
        return Trial(list(recipe), score, cost, end - start, end - converted), model


def describe_model(recipe: Sized) -> str:
    """How an error names the model that a user's function was given."""
    return f"the model with {len(recipe)} entries in its recipe"


def _unused(quantizer: Quantizer) -> Quantizer:
    """Return a fresh copy of the quantizer. Some annotate only once, and some keep each graph."""
    return quantizer if isinstance(quantizer, ReplayingQuantizer) else copy.deepcopy(quantizer)
