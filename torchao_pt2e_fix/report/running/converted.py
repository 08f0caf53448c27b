"""Convert a copy of the prepared model, as the user will convert the model itself."""

from __future__ import annotations

import copy
import warnings

from torch.fx import GraphModule

from ...api import convert_pt2e
from ...compat.flow import forget_converted_models, mark_prepared, prepared_for_qat
from ...compat.names import Q_ANNOTATION_KEY
from ...graph.ops import graphs_of
from ...sharing.annotations import is_annotated
from .replica import copy_with_observers


def _own_annotations(graph: GraphModule) -> None:
    """A copy's annotations name the original's nodes, but convert looks them up in the copy."""
    by_name = {node.name: node for node in graph.graph.nodes}
    for node in filter(is_annotated, graph.graph.nodes):
        annotation = node.meta[Q_ANNOTATION_KEY] = copy.copy(node.meta[Q_ANNOTATION_KEY])
        annotation.input_qspec_map = {
            by_name.get(key.name, key): spec for key, spec in annotation.input_qspec_map.items()
        }


def converted_copy(snapshot: GraphModule) -> GraphModule:
    model = copy_with_observers(snapshot, lambda observer, _: observer)  # Convert only reads them.
    for graph in graphs_of(model):
        _own_annotations(graph)
        # The runner follows the user's model by its record, so this one gets its own.
        mark_prepared(graph, {}, bool(prepared_for_qat(snapshot)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user's own conversion will say it all.
        converted = convert_pt2e(model)
    forget_converted_models()
    return converted
