"""The rules that decide where observers go, as one object that `Options.layout` can replace.

A state fits only a model with the same observers. So a release may change these rules only because
two subclasses bring the earlier results back:

    saving/layout.py       takes them from the record in a state
    migrating/layouts.py   has the rules of the releases whose states have no record

A step that edits the graph, or that changes what convert stores, cannot be told by groups. It has a
named flag instead. A state lists the flags of its release, so a later step is off for it.
"""

import enum
from collections.abc import Hashable
from typing import TypeAlias

from torch.fx import Node

from ..compat.backends import Backend
from ..graph.index import GraphIndex
from ..sites import EdgeOrNode
from .annotations import SpecBySite
from .clips import present_sides
from .fusion import fused_kernels
from .groups import Grouping
from .implicit import Rule
from .resolution import Resolution


class Flag(str, enum.Enum):
    """The steps that groups cannot express. States hold these values, so they must stay."""

    ASSIGNED_WRITES = "assigned-writes"  # A write at risk becomes its op and a `copy_`.
    BYPASSED_COPIES = "bypassed-copies"  # Readers take the new value from that op.
    SETTLED_BUFFERS = "settled-buffers"  # Counters are set aside, and constraints applied.
    ADJUSTED_SCALES = "adjusted-scales"  # Convert may use another scale than the observer's.
    FOLDED_BIASES = "folded-biases"  # Convert quantizes the bias that QAT's folding makes.
    STATIC_RINGS = "static-rings"  # A ring adopts no dynamic spec.


Flags: TypeAlias = frozenset[Flag]
ALL_FLAGS = frozenset(Flag)
LAYOUT_KEY = "torchao_pt2e_fix_layout"  # in a model's metadata, while the quantizer has the model


class Layout:
    """Today's rules."""

    flags: Flags = ALL_FLAGS

    @property
    def adopts_dynamic(self) -> bool:
        """Whether a ring may adopt a dynamic spec."""
        return Flag.STATIC_RINGS not in self.flags

    def ops_in_float(self, index: GraphIndex, matching: set[Node], specs: SpecBySite) -> set[Node]:
        """Return the ops that go to float, given those that `keep_float` matches."""
        return fused_kernels(index, specs).whole(matching) if matching else set()

    def wide_ops(self, index: GraphIndex, matching: set[Node], *both: SpecBySite) -> set[Node]:
        """Return the ops that a `MixedQuantizer` widens, given those that it matches."""
        return fused_kernels(index, *both).whole(matching)

    def sides(
        self, index: GraphIndex, resolution: Resolution, rule: Rule, backend: Backend
    ) -> dict[EdgeOrNode, Hashable]:
        """Return the labels that keep fused clips apart. See `Rule.sides`."""
        return present_sides(index, resolution, rule, backend)

    def regroup(self, index: GraphIndex, grouping: Grouping) -> Grouping:
        """Return the final groups, given those that the links make."""
        return grouping
