"""Find a cheap recipe that passes. A subclass judges: by simulation, or by real conversions.

1. Bisect for how many steps of the ranking it takes.
2. Swap the costliest kernel for cheaper ones.
3. Take back what is not needed, starting with what removes the least noise for its price.
"""

import abc
import bisect
import itertools
import math
from collections.abc import Iterable

from .remedies import Recipe, RemedyOrder

_PRICE_STEP = 1.15  # Bisection tries prices this far apart.
_MOST_MISSES = 3  # Taking back ends after so many failures in a row. What follows is less likely.
_PIECES = 8  # It takes back about so large a part of the price at a time.


def joined(steps: Iterable[Recipe]) -> Recipe:
    return tuple(name for step in steps for name in step)


class Search(abc.ABC):
    """The search for a recipe. It spends no trial on a saving in price below `least_saving`."""

    def __init__(self, ranking: RemedyOrder, target: float, least_saving: float) -> None:
        self.ranking = ranking
        self.target = target
        self.least_saving = least_saving
        self.scores: dict[Recipe, float] = {}  # of those that were judged

    @abc.abstractmethod
    def passes(self, recipe: Recipe) -> bool: ...

    def _running_prices(self, steps: list[Recipe]) -> list[float]:
        return list(itertools.accumulate(map(self.ranking.price, steps)))

    def bisected(self, steps: list[Recipe]) -> Recipe | None:
        """Bisect for the fewest of the `steps` that pass, to within `_PRICE_STEP` of the price."""
        # Choose the numbers of steps worth trying, from all of them downwards, so that each is
        # clearly cheaper than the last.
        counts: list[int] = []
        limit = math.inf
        for count, price in reversed(list(enumerate(self._running_prices(steps), start=1))):
            if price <= limit:
                counts.insert(0, count)
                limit = min(price / _PRICE_STEP, price - self.least_saving)
        at = bisect.bisect_left(counts, True, key=lambda count: self.passes(joined(steps[:count])))
        return joined(steps[: counts[at]]) if at < len(counts) else None

    def _swapped(self, recipe: Recipe) -> Recipe:
        """Try to replace the recipe's costliest kernel by cheaper ones, for as long as that works.

        The ranking may come to a costly kernel just when several cheap ones would have been enough.
        """
        ranking = self.ranking
        banned = list[Recipe]()
        while kernels := ranking.kernels_in(recipe):
            banned.append(max(kernels, key=ranking.prices.__getitem__))
            steps = ranking.steps(without=banned)
            budget = ranking.price(recipe) - self.least_saving
            del steps[bisect.bisect(self._running_prices(steps), budget) :]
            failed = [x for x, score in self.scores.items() if not score >= self.target]
            # As much noise as a recipe that has failed is not worth a trial.
            too_noisy = min(map(ranking.noise_left, failed), default=math.inf)
            if ranking.noise_left(joined(steps)) >= too_noisy or not self.passes(joined(steps)):
                break
            recipe = self.bisected(steps) or ()
        return recipe

    def trimmed(self, recipe: Recipe) -> Recipe:
        """Make a `recipe` that passes as cheap as a few more trials can make it."""
        ranking = self.ranking
        misses = 0
        recipe = self._swapped(recipe)

        def without(names: Recipe) -> Recipe:
            return tuple(name for name in recipe if name not in names)

        def gain_for_price(kernel: Recipe) -> float:
            gain = ranking.noise_left(without(kernel)) - ranking.noise_left(recipe)
            return gain / ranking.prices[kernel]

        # Gather the least useful kernels into a piece that is worth a trial, and try the recipe
        # without it.
        piece: Recipe = ()
        for kernel in sorted(ranking.kernels_in(recipe), key=gain_for_price):
            piece += kernel
            if ranking.price(piece) >= max(self.least_saving, ranking.price(recipe) / _PIECES):
                if self.passes(without(piece)):
                    recipe = without(piece)
                    misses = 0
                elif (misses := misses + 1) == _MOST_MISSES:
                    break
                piece = ()
        return recipe
