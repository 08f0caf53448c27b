"""Write back into the graph what is left of the annotations once some ops have gone to float."""

import copy
from collections import defaultdict

from torch.fx import Node

from ..compat.backends import mark_as_float
from ..compat.names import Q_ANNOTATION_KEY
from ..graph.index import GraphIndex
from ..sharing.annotations import Spec, SpecBySite, is_annotated

KEPT_FLOAT = "torchao_pt2e_fix_kept_float"  # in the metadata of each op that lost its annotation
WIDENED = "torchao_pt2e_fix_widened"  # in that of each op that a `MixedQuantizer` has widened


def write_annotations(nodes: list[Node], specs: SpecBySite, kept_float: set[Node]) -> None:
    """Replace the nodes' annotations by `specs`, and remove those of the ops in `kept_float`."""
    inputs: dict[Node, dict[Node, Spec]] = defaultdict(dict)
    for site, spec in specs.items():
        if isinstance(site, tuple):
            inputs[site[1]][site[0]] = spec
    for node in filter(is_annotated, nodes):
        node.meta = dict(node.meta)  # QAT's fusion gives two nodes one dict.
        annotation = copy.copy(node.meta.pop(Q_ANNOTATION_KEY))  # It may serve several nodes.
        if node in kept_float:
            node.meta[KEPT_FLOAT] = True
            mark_as_float(node)
            continue
        annotation.input_qspec_map = inputs[node]
        annotation.output_qspec = specs.get(node)
        node.meta[Q_ANNOTATION_KEY] = annotation


def put_observers_first(index: GraphIndex) -> None:
    """Make an observer the first user of its tensor, also where an op in float reads that too.

    Qualcomm's observer for cat takes the first user of each input for that input's observer.
    """
    if not any(KEPT_FLOAT in node.meta for node in index.nodes):
        return
    observed = {call.all_input_nodes[0] for call in index.observer_at}
    for node in index.nodes:
        if node not in index.observer_at and not observed.isdisjoint(node.all_input_nodes):
            node.args = node.args  # torch.fx then moves it to the end of its inputs' users.
