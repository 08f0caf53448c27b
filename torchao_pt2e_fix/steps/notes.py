"""What the steps before `prepare` hand on to it.

torchao's pipeline gives each step only the model, which the quantizer may replace. But it passes
the first step's result, a dict of scopes, to `prepare`. So the notes start in the model's metadata,
and the scopes carry a reference to that.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from ..observing.records import Remark
from .lost_writes import Tally

_KEY = "torchao_pt2e_fix_notes"


@dataclass
class Notes:
    remarks: list[Remark] = field(default_factory=list)
    writes: list[Tally] | None = None  # before the quantizer's own passes
    source: GraphModule | None = (
        None  # the float graph, if it has writes that older layouts differ in
    )

    def __deepcopy__(self, memo: dict[int, Any]) -> Notes:
        return self  # A quantizer may copy the model, and the notes hold its buffers.


class Scopes(dict[str, tuple[str, type]]):
    """torchao's `node_name_to_scope`, and the metadata of the model that the call began with."""

    original_meta: dict[str, Any]


def notes_of(model: GraphModule) -> Notes:
    return model.meta.setdefault(_KEY, Notes())


def take_notes(model: GraphModule, scopes: dict[str, tuple[str, type]]) -> Notes:
    """Remove the notes from the metadata of `model`, and of the model that the call began with."""
    own = model.meta.pop(_KEY, Notes())
    first = scopes.original_meta.pop(_KEY, own) if isinstance(scopes, Scopes) else own
    return Notes(list(dict.fromkeys(first.remarks + own.remarks)), first.writes, first.source)
