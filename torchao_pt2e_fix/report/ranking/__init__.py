"""Rank the groups by the noise that each adds to the output.

Gradients rank them all. The top is then measured directly, and the rest is measured together, to
catch a group that the first order misses. All noise here is relative to the signal, with each
output counted on its own scale, so that a large output hides no small one.
"""

import math
from typing import NamedTuple

from ...compat.flow import prepared_for_qat
from ...equalizing import tensors_it_would_change
from ...graph import ops
from ...judging.scoring import Score, decibels
from ...observing.records import has_fitted_ranges
from ...observing.rounding import has_one_static_range
from ...observing.statistics import calibrated_range, range_of_grid
from ...sites import Edge, Site, tensor_of
from ..records import EQUALIZE, FIT_RANGES, FIT_WEIGHTS, MORE_DATA, Group, Noise
from ..simulating.simulation import Simulation
from .first_order import BOTH, Estimates

_CONFIRMED = 12  # So many groups are measured at first.
_TOP = 10  # So many of the noisiest must be measured in the end.
_ROUNDS = 4  # of measuring whatever has come to the top
_SEARCH_PASSES = 48  # for halving the rest
_NOISIER_BY_CHANCE = 4  # A group alone may be so many times noisier than all are together.
_ONE_BY_ONE = 64  # So many groups with no estimate are measured singly. More are halved.


class _GroupSet(NamedTuple):
    noise: float  # with all these groups quantized, and no other
    groups: list[int]


class NoiseRanking:
    """Estimates and measures each group's noise over the signal, as `noise`.

    `score` is that of the model with all groups quantized.
    """

    def __init__(self, simulation: Simulation, score: Score) -> None:
        self.total = score.relative_noise
        self.simulation = simulation
        self.estimates = Estimates(simulation, score)
        self.alone: dict[int, Score] = {}  # of the groups that were run so
        guesses = self.estimates.output[:, BOTH].tolist()
        local = self.estimates.local[:, BOTH]
        groups = sorted({rounder.group for rounder in simulation.everything.values()})
        self.noise = {group: guesses[group] if local[group] else 0.0 for group in groups}
        self.measured = {group for group in groups if not local[group]}

    def order(self) -> list[int]:
        """Return the groups, worst first. A group with no estimate comes before all others."""
        return sorted(
            self.noise, key=lambda g: -math.inf if math.isnan(self.noise[g]) else -self.noise[g]
        )

    def _is_plausible(self, noise: float) -> bool:
        return math.isfinite(noise) and noise <= _NOISIER_BY_CHANCE * self.total

    def shares(self) -> dict[int, float]:
        """Return each group's share of the noise.

        A group may give inf or NaN, or be far noisier alone than all are together. Its noise is
        then capped, so that it hides no other group.
        """
        plausible = filter(self._is_plausible, self.noise.values())
        most = max([self.total if self.total < math.inf else 1, *plausible])
        capped = {group: min(noise, most) for group, noise in self.noise.items()}
        whole = sum(capped.values()) or 1
        return {group: noise / whole for group, noise in capped.items()}

    def measure(self, sets: list[list[int]]) -> list[float]:
        """Run the model with each set of groups quantized alone, and return each set's noise."""
        scores = self.simulation.scores(list(map(self.simulation.only, sets)))
        for groups, score in zip(sets, scores, strict=True):
            if len(groups) == 1:
                self.noise[groups[0]] = score.relative_noise
                self.alone[groups[0]] = score
                self.measured.add(groups[0])
        return [score.relative_noise for score in scores]

    def _is_unexplained(self, groups: list[int], noise: float) -> bool:
        """Whether these groups together have noise that matters, and far more than estimated."""
        measured = filter(self._is_plausible, (self.noise[group] for group in self.measured))
        matters = noise > max(measured, default=0) / 10
        expected = sum(self.noise[group] for group in groups)  # NaN if one has no estimate
        return len(groups) > 1 and matters and not noise <= 4 * expected

    def _search(self, groups: list[int], noise: float) -> None:
        """Halve the noisiest set that is noisier than its estimates, until the budget is spent."""
        sets = [_GroupSet(noise, groups)]
        for _ in range(_SEARCH_PASSES // 2):
            if not (suspects := [x for x in sets if self._is_unexplained(x.groups, x.noise)]):
                break
            # Of two that are about as noisy, the smaller is nearer to an answer.
            chosen = max(suspects, key=lambda x: x.noise / math.sqrt(len(x.groups)))
            sets.remove(chosen)
            middle = len(chosen.groups) // 2
            halves = [chosen.groups[:middle], chosen.groups[middle:]]
            sets += map(_GroupSet._make, zip(self.measure(halves), halves, strict=True))
        for noise, groups in sets:
            for group in (group for group in groups if math.isnan(self.noise[group])):
                self.noise[group] = noise / len(groups)

    def estimates_add_up(self) -> bool:
        """Whether the first order explains the noise of all groups together."""
        estimated = sum(self.noise.values())  # NaN if one has no estimate
        low, high = self.total / _NOISIER_BY_CHANCE, self.total * _NOISIER_BY_CHANCE
        return low <= estimated <= high < math.inf

    def confirm(self) -> None:
        """Measure the top, and look for a group that the first order misses."""
        order = [group for group in self.order() if group not in self.measured]
        # Groups with no estimate come first in the order. If they are few, each is measured. If
        # they are many, all go to the search by halving.
        unknown = sum(not math.isfinite(self.noise[group]) for group in order)
        count = max(_CONFIRMED, unknown) if unknown <= _ONE_BY_ONE else 0
        top = order[:count]
        rest = order[count:]
        measured = self.measure([*([group] for group in top), *filter(None, [rest])])
        if rest:
            self._search(rest, measured[-1])
        # Measuring may lower a group's noise, and so bring an unmeasured one to the top.
        for _ in range(_ROUNDS):
            if unmeasured := [[x] for x in self.order()[:_TOP] if x not in self.measured]:
                self.measure(unmeasured)


def widest_site(simulation: Simulation, group: Group) -> Site:
    """Return the first site of the group's widest tensor."""
    ranges = simulation.ranges[group.index]
    return max(
        (site for site in group.sites if site.tensor in ranges),
        key=lambda site: group.grid.width(ranges[site.tensor].range),
    )


def _layer_with_this_weight(simulation: Simulation, group: int) -> Edge | None:
    """Return the edge into a layer, if this group quantizes that layer's weight."""
    index = simulation.prepared.index
    sites = simulation.sites[group]
    for tensor, op in (site for site in sites if isinstance(site, tuple)):
        is_matrix = tensor in simulation.replica.constants and ops.name_of(op) in ops.PRODUCTS
        if is_matrix or tensor in map(index.tensor, ops.weights_of(op)):
            return tensor, op
    return None


def _exceeds_calibration(simulation: Simulation, group: int) -> bool:
    """Whether the inputs pass the calibrated range by more than the observer itself clips."""
    observer = simulation.everything[simulation.sites[group][0]].observer
    now = simulation.range_of(group, simulation.sites[group])
    seen = calibrated_range(observer)
    if not now or not seen:
        return False
    kept = range_of_grid(observer)
    beyond = max(seen[0] - now[0], now[1] - seen[1])
    return beyond > max(kept[0] - seen[0], seen[1] - kept[1], 0)


def _next_step(simulation: Simulation, group: int, layer: Edge | None, cause: str) -> str:
    """Return the cheapest step that can reduce this group's noise."""
    model = simulation.prepared.model
    is_ptq = not prepared_for_qat(model)
    if layer is not None:
        name = ops.name_of(layer[1])
        can_fit = name in ops.WEIGHTED | ops.PRODUCTS and "transpose" not in name
        return FIT_WEIGHTS if can_fit and is_ptq else "more bits, or keep_float"
    if not has_fitted_ranges(model):  # Fitted ranges clip on purpose.
        if cause == "clipping" and _exceeds_calibration(simulation, group):
            return MORE_DATA
        if is_ptq and has_one_static_range(
            simulation.everything[simulation.sites[group][0]].observer
        ):
            return FIT_RANGES
    return "tune, keep_float or widen"


def _groups_in_a_stream(simulation: Simulation) -> set[int]:
    """Return the groups with a static range on a tensor that `equalize` would rotate."""
    static = {}
    for site, rounder in simulation.everything.items():
        is_activation = tensor_of(site) not in simulation.replica.constants
        if is_activation and has_one_static_range(rounder.observer):
            static[site] = rounder.group
    names = tensors_it_would_change(simulation.prepared.model) if static else set()
    return {group for site, group in static.items() if tensor_of(site).name in names}


def noise_records(ranking: NoiseRanking, groups: list[Group]) -> list[Noise]:
    """Turn the ranking into the report's records."""
    simulation = ranking.simulation
    shares = ranking.shares()
    entries = []
    in_a_stream = _groups_in_a_stream(simulation)
    for index in ranking.order():
        layer = _layer_with_this_weight(simulation, index)
        cause = ranking.estimates.cause(index)
        entry = Noise(
            group=groups[index],
            share=shares[index],
            cause=cause,
            sqnr=decibels(1, ranking.noise[index]),
            measured=index in ranking.measured,
            site=Site.of(layer) if layer else widest_site(simulation, groups[index]),
            is_weight=bool(layer),
            next_step=EQUALIZE
            if index in in_a_stream
            else _next_step(simulation, index, layer, cause),
            range=simulation.range_of(index, simulation.sites[index]),
        )
        entries.append(entry)
    return entries
