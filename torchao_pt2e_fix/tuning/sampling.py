"""Keep some of the inputs that the user's `score` gives a model, to rank the ops on.

A range is fitted to the batches that calibrate it. So a ranking on those can put last an op whose
range is too narrow for the data that are scored, and every recipe without that op would fail.
"""

from __future__ import annotations

import torch

from ..compat.tensors import tree_map_only

_MOST_CALLS = 16

Call = tuple[tuple[object, ...], dict[str, object]]


class InputSampler:
    """A hook for before `forward`. Its `calls` are evenly spread over all that it has seen."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._seen, self._stride = 0, 1

    def __call__(
        self, model: torch.nn.Module, args: tuple[object, ...], keywords: dict[str, object]
    ) -> None:
        if torch.compiler.is_compiling():  # `score` lowers the model, and these tensors are fake.
            return
        if self._seen == _MOST_CALLS * self._stride:
            self.calls, self._stride = self.calls[::2], self._stride * 2
        if self._seen % self._stride == 0:
            self.calls.append(tree_map_only(torch.Tensor, torch.clone, (args, keywords)))
        self._seen += 1
