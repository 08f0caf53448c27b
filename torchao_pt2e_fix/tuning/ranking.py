"""Order the ops by how much a cure should help. The report only orders: it decides nothing."""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

from ..graph.constants import Constants
from ..graph.index import GraphIndex
from ..report import explain
from ..report.advising.search import Ops, steps_of
from ..sharing.annotations import read_specs
from ..sharing.floating import with_their_weights
from ..sharing.fusion import FusedPatterns
from ..sharing.patterns import OpIndex
from .evaluating import Setup, layers_of, size_of_weight
from .sampling import Sample


@dataclass(frozen=True)
class Ranking:
    steps: list[Ops]  # of addresses. All of them together still leave a conv or linear narrow.
    weights: dict[str, int]  # how many weights each address takes with it
    obstacle: str = ""  # why the order is only the graph's


def _sparing_a_layer(
    steps: list[Ops], index: GraphIndex, narrow: set[Node], widens: bool
) -> list[Ops]:
    """Curing everything is no success. So the layer whose turn comes last is never cured."""
    if not narrow:
        return steps[:-1]
    turn = {name: at for at, step in enumerate(steps) for name in step}
    spared = {max(narrow, key=lambda layer: (turn.get(layer.name, len(steps)), layer))}
    edges = index.edges()
    if widens:  # A fused pattern is widened whole.
        spared = FusedPatterns(edges, read_specs(index.model)).whole(spared)
    names = {node.name for node in with_their_weights(spared, edges)}
    return list(filter(None, (tuple(x for x in step if x not in names) for step in steps)))


def rank(setup: Setup, sample: Sample) -> Ranking:
    prepared = setup.calibrated(())
    report = explain(prepared, inputs=sample.calls or setup.batches)
    index, names = GraphIndex(prepared), OpIndex(prepared)
    narrow = {layer for layer, is_narrow in layers_of(index).items() if is_narrow}
    groups = report.groups if report.noise is None else [entry.group for entry in report.noise]
    steps = _sparing_a_layer(steps_of(groups), index, narrow, widens=setup.wide is not None)
    constants = Constants(prepared, index.storages)
    return Ranking(
        steps=[tuple(map(names.portable, step)) for step in steps],
        weights={names.portable(x.name): size_of_weight(x, index, constants) for x in narrow},
        obstacle=" ".join(x.message for x in report.findings if x.kind == "not-simulated"),
    )
