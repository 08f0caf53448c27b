"""Make the converted model of one recipe, and score it."""

from __future__ import annotations

import copy
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node

from ..api import convert_pt2e, prepare_pt2e
from ..calibrating import calibrate
from ..calibrating.batches import Arguments
from ..calibrating.state import StateRestorer
from ..compat.flow import forget_converted_models
from ..compat.names import Quantizer
from ..compat.observers import settle_scale
from ..compat.tensors import memory_of
from ..graph import ops
from ..graph.constants import Constants
from ..graph.editing import tensors_of
from ..graph.index import GraphIndex
from ..mixing import WIDENED, MixedQuantizer
from ..observing.records import recorded_options
from ..options import Options
from .records import Cost, Trial
from .sampling import Sample


class ScoreError(RuntimeError):
    """The user's `score` raised, or gave no number."""


def copy_of(exported: GraphModule) -> GraphModule:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # of torch's, on its own calling convention
        return copy.deepcopy(exported)


def installed_options_for(exported: GraphModule, quantizer: Quantizer) -> Options:
    """They serve every model of the program. A `prepare` tells which patterns fit this one."""
    used = recorded_options(prepare_pt2e(copy_of(exported), quantizer))
    return used


@dataclass(frozen=True)
class Setup:
    exported: GraphModule
    quantizer: Quantizer
    wide: Quantizer | None
    options: Options
    batches: list[Arguments]

    @property
    def parameter(self) -> str:
        return "keep_float" if self.wide is None else "widen"

    def calibrated(self, recipe: Sequence[str]) -> GraphModule:
        quantizer, options = self.quantizer, self.options
        if self.wide is None:
            options = dataclasses.replace(options, keep_float=[*options.keep_float, *recipe])
        elif recipe:
            quantizer = MixedQuantizer(quantizer, self.wide, widen=recipe)
        prepared = prepare_pt2e(copy_of(self.exported), quantizer, options=options)
        return calibrate(prepared, self.batches)


def layers_of(index: GraphIndex) -> dict[Node, bool]:
    """Each conv and linear of a prepared model, and whether its weight is rounded narrowly."""
    layers = [node for node in index.nodes if ops.name_of(node) in ops.WEIGHTED]
    return {x: ops.weights_of(x)[0] in index.observer_at and WIDENED not in x.meta for x in layers}


def size_of_weight(layer: Node, index: GraphIndex, constants: Constants) -> int:
    weight = index.tensor(ops.weights_of(layer)[0])
    return constants.value(weight).numel() if weight in constants else 0


class Evaluator:
    def __init__(self, setup: Setup, score: Callable[[GraphModule], float]) -> None:
        self.setup, self.score, self.sample = setup, score, Sample()

    @torch.no_grad()
    def _scored(self, model: GraphModule, what: str) -> float:
        """Buffers that the model writes to get their values back, so a second score is the same."""
        with StateRestorer(GraphIndex(model)).buffers_restored():
            try:
                result = self.score(model)
            except Exception as error:
                raise ScoreError(f"score raised {error!r} on {what}.") from error
        try:
            return float(result)
        except (TypeError, ValueError, RuntimeError):
            raise ScoreError(f"score must return one number, but gave {result!r}.") from None

    def float_score(self) -> float:
        """It also fills `sample`."""
        model = copy_of(self.setup.exported)
        model.register_forward_pre_hook(self.sample, with_kwargs=True)
        score = self._scored(model, "the float model")
        if not math.isfinite(score):
            raise ValueError(
                f"score gives {score} for the float model, so there is no target. It must give a "
                "finite number, where higher is better."
            )
        return score

    def evaluate(self, recipe: Sequence[str]) -> tuple[Trial, GraphModule]:
        start, prepared = time.perf_counter(), self.setup.calibrated(recipe)
        index = GraphIndex(prepared)
        layers, constants = layers_of(index), Constants(prepared, index.storages)
        cured = [size_of_weight(x, index, constants) for x, narrow in layers.items() if not narrow]
        for observer in index.observer_at.values():
            settle_scale(observer)
        model = convert_pt2e(prepared)
        forget_converted_models()
        sizes = {memory_of(x): x.nbytes for x in tensors_of(model).values()}
        cost = Cost(sum(sizes.values()), len(layers), len(layers) - len(cured), sum(cured))
        converted = time.perf_counter()
        score = self._scored(model, f"the model with {len(recipe)} entries in its recipe")
        end = time.perf_counter()
        return Trial(list(recipe), score, cost, end - start, end - converted), model
