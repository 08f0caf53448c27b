"""Release 0.6's test of which tensors stay within given bounds. Only `layout="0.6"` runs it.

Each op is run on trial operands: within the bounds where the operand is known to stay there, and of
any sign and size where it is not. Buffers count with the values that they have. That is slow on
large tensors and can miss a negative value, but it decided where that release put its observers.
"""

import math
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from ..compat.tensors import example_size, tree_leaves, tree_map_only
from ..graph import ops
from ..graph.bounds import ANY, Bounds, clip_bounds
from ..graph.constants import Constants, computed_from, is_pure, run_op
from ..graph.index import GraphIndex

_SIZES = (0, 1e-3, 0.3, 1, 2, 5, 100, 3e4)  # of the trial values. Half precision holds them all.
_TRIALS = 12
_PERIOD = 251  # A larger trial tensor repeats its entries.
_ROUNDING = 2**-10  # An average of values at a bound may pass it by so much of it.


def _trial_tensor(like: torch.Tensor, bounds: Bounds, trial: int, position: int) -> torch.Tensor:
    """Make a trial operand. The first four trials put all entries at one end, and the rest mix."""
    low, high = bounds
    if not like.dtype.is_floating_point:
        low, high = (-100, 100) if like.dtype.is_signed else (0, 100)
    values = torch.tensor(sorted({min(max(x, low), high) for y in _SIZES for x in (y, -y)}))
    if trial < 4:
        entries = values[[-((trial + position * (trial > 1)) % 2)]]
    else:
        generator = torch.Generator().manual_seed(trial + position * _TRIALS)
        entries = values[torch.randint(len(values), (_PERIOD,), generator=generator)]
    shape = list(map(example_size, like.shape))
    repeated = entries.to(like.device, like.dtype).repeat(math.prod(shape) // len(entries) + 1)
    return repeated[: math.prod(shape)].view(shape)


class BoundsChecker:
    """Tells whether a tensor stays within `bounds`. It tries each op at most once, on demand."""

    def __init__(self, index: GraphIndex, bounds: Bounds) -> None:
        self.bounds = bounds
        self.constants = Constants(index.model, index.storages)
        self.changing = {
            x for storage in index.storages if storage.matters for x in storage.tensors
        }
        # Training or loading may give a parameter any value, so only the others count as known.
        attributes = (x for x in self.constants.nodes if x.op == "get_attr")
        buffers = [x for x in attributes if not isinstance(ops.attribute(x), torch.nn.Parameter)]
        self.known = computed_from(
            buffers, filter(self.constants.__contains__, index.nodes), is_pure
        )
        self.verdicts: dict[Node, bool] = {}

    def stays_within(self, tensor: Node) -> bool:
        worklist = [tensor]
        while tensor not in self.verdicts:
            node = worklist.pop()
            if node not in self.verdicts and (open_operands := self._decide(node)):
                worklist += [node, *open_operands]
        return self.verdicts[tensor]

    def _decide(self, node: Node) -> list[Node]:
        """Give the node its verdict, or return the operands that need theirs first."""
        # The cases that need no other verdict come first: a clip, a known constant, an op that
        # cannot be run, one that fails even on bounded operands, and one that passes on any. Only
        # the rest depends on which operands stay within the bounds.
        clip = clip_bounds(node)
        operands = node.all_input_nodes
        if clip and self.bounds[0] <= clip[0] and clip[1] <= self.bounds[1]:
            self.verdicts[node] = True
        elif node in self.known:
            self.verdicts[node] = self._holds(self.constants.value(node))
        elif not is_pure(node) and not ops.name_of(node) or node in self.changing:
            self.verdicts[node] = False
        elif not self._passes(node, bounded=set(operands)):
            self.verdicts[node] = False
        elif self._passes(node, bounded=()):
            self.verdicts[node] = True
        elif open_operands := [x for x in operands if x not in self.verdicts]:
            return open_operands
        else:
            self.verdicts[node] = self._passes(node, set(filter(self.verdicts.get, operands)))
        return []

    def _holds(self, result: object) -> bool:
        low, high = self.bounds
        low, high = low - abs(low) * _ROUNDING, high + abs(high) * _ROUNDING
        tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        floats = [x for x in tensors if x.is_floating_point()]
        return not any(x.is_meta or ((x < low) | (x > high)).any() for x in floats)

    @torch.no_grad()
    def _passes(self, node: Node, bounded: Container[Node]) -> bool:
        """Whether the op's results stay within the bounds, if the `bounded` operands do."""
        given = ops.arguments(node)
        operands = node.all_input_nodes
        indices = ops.nodes_in([given.get("index"), given.get("indices")])
        examples = tree_leaves([x.meta.get("val") for x in operands if x not in self.known])
        sizes = [size for x in examples for size in getattr(x, "shape", [x])]
        if not all(
            isinstance(x, int | torch.SymInt) and example_size(x) is not None for x in sizes
        ):
            return False  # A size that depends on the data, or an operand of no known shape.

        def operand(x: Node, trial: int, position: int) -> Any:
            if x in self.known:
                return tree_map_only(torch.Tensor, torch.clone, self.constants.value(x))
            bounds = self.bounds if x in bounded else ANY

            def filled(like: torch.Tensor) -> torch.Tensor:
                tensor = _trial_tensor(like, bounds, trial, position)
                return tensor * 0 if x in indices and like.dtype != torch.bool else tensor

            value = tree_map_only(torch.SymInt, example_size, x.meta["val"])
            return tree_map_only(torch.Tensor, filled, value)

        with torch.random.fork_rng(range(len(torch.cuda.default_generators))):
            for trial in range(_TRIALS):
                values = {x: operand(x, trial, at) for at, x in enumerate(operands)}
                try:
                    result = run_op(node, values)
                except (RuntimeError, IndexError):  # It takes only some values, so we cannot tell.
                    return False
                if not self._holds(result):
                    return False
        return True
