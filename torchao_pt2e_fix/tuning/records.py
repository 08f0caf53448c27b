"""What `tune` returns."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from ..report.advising.remedies import Recipe
from ..report.records import show_bytes

ALL: Recipe = ("*",)
_SHOWN = 8  # entries of a recipe
_NO_TIME = "No time was measured, and multiply-adds may say little of it. To compare, pass cost."


@dataclass(frozen=True)
class Cost:
    """What a converted model takes. A layer is a conv or a linear."""

    weight_bytes: int  # of all its tensors, with integers counted by their bits
    layers: int
    narrow_layers: int  # whose weights are quantized as by the plain quantizer
    cured_weights: int  # how many weights the other layers have
    multiply_adds: int = 0  # of all layers, for the inputs of the export
    cured_multiply_adds: int = 0  # of the other layers

    @property
    def narrow_share(self) -> float:
        return self.narrow_layers / self.layers if self.layers else 0.0

    def __str__(self) -> str:
        share = 1 - self.cured_multiply_adds / (self.multiply_adds or 1)
        work = f"{share:.0%} of {self.multiply_adds / 1e6:.4g} M multiply-adds"
        return (
            f"{show_bytes(self.weight_bytes)} of weights, {self.narrow_layers} of {self.layers} "
            f"convs and linears plainly quantized, with {work}"
        )


def _show_score(score: float) -> str:
    return "NaN, which fails" if math.isnan(score) else f"{score:.6g}"


@dataclass(frozen=True)
class Trial:
    """One real conversion."""

    recipe: list[str]
    score: float  # in Python
    cost: Cost
    seconds: float  # to convert and score it
    scoring_seconds: float  # of those, in the user's `score`
    error: str = ""  # why it could not be converted, or lowered
    lowered_score: float | None = None  # of a finalist
    measured_cost: float | None = (
        None  # by the user's `cost`, of a finalist that passes or is all wide
    )

    @property
    def is_all_wide(self) -> bool:
        return tuple(self.recipe[:1]) == ALL

    @property
    def shipped_score(self) -> float:
        return self.score if self.lowered_score is None else self.lowered_score

    def outcome(self) -> str:
        if self.error:
            return f"fails: {self.error}"
        lowered = self.lowered_score
        cost = self.measured_cost
        return (
            f"score {_show_score(self.score)}"
            + ("" if lowered is None else f", and {_show_score(lowered)} once lowered")
            + ("" if cost is None else f", cost {cost:.6g}")
            + f"; {self.cost}"
        )

    def __str__(self) -> str:
        entries = f"{len(self.recipe)} entr{'y' if len(self.recipe) == 1 else 'ies'}"
        return f"{'all of wide' if self.is_all_wide else entries}, {self.outcome()}"


@dataclass(frozen=True, repr=False)
class Tuned:
    """The result of `tune`. Print it for a summary.

    It describes the cheapest finalist that met the target or, if none did, the one with the best
    score. docs/tuning.md explains each field.
    """

    model: GraphModule  # converted, and ready to lower
    reached: bool
    score: float  # of `lowered`, if there is one
    float_score: float
    recipe: list[str]
    parameter: str  # that takes the recipe: "keep_float" or "widen"
    cost: Cost
    trials: list[Trial]
    reason: str  # why the search ended
    error: BaseException | None = None  # that ended it early
    lowered: Any = None  # what `lower` made of `model`
    measured_cost: float | None = None  # what the user's `cost` gave for it
    fitted_ranges: bool = False  # whether `model` has the ranges of `fit_ranges`
    equalized: bool = False  # whether `model` and `recipe` are of `equalize(exported, batches)`

    @property
    def all_wide(self) -> Trial | None:
        """The trial of `wide` alone."""
        return next((trial for trial in self.trials if trial.is_all_wide), None)

    def __repr__(self) -> str:
        more = len(self.recipe) - _SHOWN
        plain = self.trials[0]
        whose = "the score" if self.lowered is None else "the lowered model's score"
        measured = "" if self.measured_cost is None else f"{self.measured_cost:.6g} as measured; "
        lines = [
            f"{'Reached' if self.reached else 'Not reached'}: {whose} is {self.score:.6g}, with "
            f"{self.float_score:.6g} in float and {plain.shipped_score:.6g} with no recipe.",
            f"{self.parameter}={self.recipe[:_SHOWN]}" + (f" and {more} more" if more > 0 else ""),
            f"Cost: {measured}{self.cost}.",
            f"With no recipe: {plain.cost}.",
            *([f"With all of wide: {self.all_wide.outcome()}."] if self.all_wide else []),
            *([_NO_TIME] if all(x.measured_cost is None for x in self.trials) else []),
            f"{len(self.trials)} trial{'s' * (len(self.trials) > 1)}. {self.reason}",
            "The recipe was chosen by this score, so check it on other data.",
        ]
        wrapper = textwrap.TextWrapper(
            100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        return "\n".join(map(wrapper.fill, lines))
