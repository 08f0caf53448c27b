"""What an observer sees in the place of a masked entry: the mildest value that still masks."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch.fx import Node

from .masks import Place, Region, milder, mildest_mask

GAP = 16.0  # A score so far below the others gets a weight of 1e-7.
_USUAL_SCORES = (-42.0, 42.0)  # if no observer sees them


class Floors:
    """The masks of one batch. `inputs` has the value of each placeholder."""

    def __init__(self, regions: Mapping[Node, list[Region]], inputs: Mapping[Node, object]) -> None:
        self.regions = regions
        self.masks: dict[Region, float] = {}  # the mildest, as the softmax sees it
        for region in {region for some in regions.values() for region in some}:
            given = (mildest_mask(inputs.get(x), region.places[x].gain) for x in region.inputs)
            if not math.isnan(mask := milder([region.constant, *given])):
                self.masks[region] = mask
        self.scores: dict[Region, tuple[float, float]] = {}  # their least and greatest so far

    def _places(self, tensor: Node) -> list[tuple[Region, Place]]:
        return [(x, x.places[tensor]) for x in self.regions.get(tensor, ()) if x in self.masks]

    def masked(self, tensor: Node, value: torch.Tensor) -> torch.Tensor | None:
        """Which entries are masked, or None if none is. It notes the range of the others."""
        if not (places := self._places(tensor)):
            return None
        # Half of the mask parts them, unless there are several of very different sizes.
        cutoff = max(max(self.masks[region] / place.gain, -2e3) for region, place in places) / 2
        masked = value <= cutoff
        if (others := value[~masked]).numel():
            low, high = map(float, others.aminmax())
            for region, place in places if low < high else ():
                least, greatest = self.scores.get(region, (math.inf, -math.inf))
                self.scores[region] = min(least, low * place.gain), max(greatest, high * place.gain)
        return masked if masked.any() else None

    def must_wait(self, tensor: Node, masked: torch.Tensor) -> bool:
        """Whether its floor depends on scores that are still to be computed."""
        places = self._places(tensor)
        return bool(masked.all()) or any(x.is_addend or r not in self.scores for r, x in places)

    def raised(self, tensor: Node, value: torch.Tensor, masked: torch.Tensor) -> torch.Tensor:
        """`value` with its masked entries at the floor, but no lower than they were."""
        floors = []
        for region, place in self._places(tensor):
            least, greatest = self.scores.get(region, _USUAL_SCORES)
            # An addend must take the greatest score below the least.
            floors.append((least - max(greatest, 0) * place.is_addend - GAP) / place.gain)
        return torch.where(masked, value.clamp(min=min(floors)), value)
