"""Write what `Options.keep_float` leaves of the annotations back into the graph."""

from __future__ import annotations

import copy

from torch.fx import Node

from .._compat import Q_ANNOTATION_KEY
from ..sharing.annotations import SpecBySite, is_annotated

KEPT_FLOAT = "torchao_pt2e_fix_kept_float"  # in the metadata of each op that lost its annotation


def write_annotations(nodes: list[Node], specs: SpecBySite, kept_float: set[Node]) -> None:
    for node in filter(is_annotated, nodes):
        node.meta = dict(node.meta)  # QAT's fusion gives two nodes one dict.
        annotation = copy.copy(node.meta.pop(Q_ANNOTATION_KEY))  # It may serve several nodes.
        if node in kept_float:
            node.meta[KEPT_FLOAT] = True
            continue
        inputs = [x for x in annotation.input_qspec_map if (x, node) in specs]
        annotation.input_qspec_map = {x: specs[x, node] for x in inputs}
        annotation.output_qspec = specs.get(node)
        node.meta[Q_ANNOTATION_KEY] = annotation
