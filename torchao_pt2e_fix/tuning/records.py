"""What `tune` returns."""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass

from torch.fx import GraphModule

from ..report.records import show_bytes

_SHOWN = 8  # entries of a recipe


@dataclass(frozen=True)
class Cost:
    """What a converted model takes. A layer is a conv or a linear."""

    weight_bytes: int  # of all its tensors as they are stored, where 3 bits take a byte
    layers: int
    narrow_layers: int  # whose weights have the plain quantizer's rounding
    cured_weights: int  # how many weights the other layers have

    @property
    def narrow_share(self) -> float:
        return self.narrow_layers / self.layers if self.layers else 0.0

    def __str__(self) -> str:
        layers = f"{self.narrow_layers} of {self.layers} convs and linears narrow"
        return f"{show_bytes(self.weight_bytes)} of weights, {layers}"


@dataclass(frozen=True)
class Trial:
    """One real conversion."""

    recipe: list[str]
    score: float
    cost: Cost
    seconds: float  # for all of it
    scoring_seconds: float  # of those, in the user's `score`

    def __str__(self) -> str:
        entries = f"{len(self.recipe)} entr{'y' if len(self.recipe) == 1 else 'ies'}"
        score = "NaN, which fails" if math.isnan(self.score) else f"{self.score:.6g}"
        return f"{entries}, score {score}; {self.cost}"


@dataclass(frozen=True, repr=False)
class Tuned:
    """The cheapest trial that met the target or, if none did, the one with the best score."""

    model: GraphModule  # converted, and ready to lower
    reached: bool
    score: float
    float_score: float
    recipe: list[str]
    parameter: str  # that takes the recipe: "keep_float" or "widen"
    cost: Cost
    trials: list[Trial]
    reason: str  # why the search ended
    error: BaseException | None = None  # that ended it early

    def __repr__(self) -> str:
        more = len(self.recipe) - _SHOWN
        lines = [
            f"{'Reached' if self.reached else 'Not reached'}: the score is {self.score:.6g}, with "
            f"{self.float_score:.6g} in float and {self.trials[0].score:.6g} with no cure.",
            f"{self.parameter}={self.recipe[:_SHOWN]}" + (f" and {more} more" if more > 0 else ""),
            f"Cost: {self.cost}. With no cure: {self.trials[0].cost}.",
            f"{len(self.trials)} trial{'s' * (len(self.trials) > 1)}. {self.reason}",
            "The recipe was chosen by this score, so check it on other data.",
        ]
        wrapper = textwrap.TextWrapper(100, subsequent_indent="  ", break_long_words=False)
        return "\n".join(map(wrapper.fill, lines))
