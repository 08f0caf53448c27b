"""What we add to torchao's convert, apart from what `writes/` and `norms/` do there.

before observers become ops   dq -> pool (kept in float)    becomes   dq -> alias -> pool
around that step              a subgraph inside another     is put back once it is deleted
after `constant_fold`         a float weight that is unread is dropped (`dropped.py`)

`trained_scales.py` keeps the scales of QAT, `biases.py` raises those at which a bias overflows,
and `saved_scales.py` saves all with the state.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule

from ..graph.ops import graphs_of
from .fences import fence_float_ops


@dataclass
class Conversion:
    """What one call sets aside while torchao replaces the observers."""

    nested: list[tuple[GraphModule, str, torch.nn.Module]] = field(default_factory=list)

    def before_observers(self, model: GraphModule) -> None:
        fence_float_ops(model)
        inner = set(graphs_of(model)) - {model}
        self.nested = [(x, *item) for x in inner for item in x.named_children() if item[1] in inner]

    def after_observers(self) -> None:
        for parent, name, child in self.nested:
            setattr(parent, name, child)
