"""Convert a copy of a prepared model, to measure what the user's own conversion will give."""

import warnings

from torch.fx import GraphModule

from ..compat.flow import forget_converted_models, mark_prepared, prepared_for_qat
from ..graph.ops import graphs_of
from ..observing.copying import copy_model
from ..observing.records import record_backend, recorded_backend
from .install import run_flow


def converted_copy(prepared: GraphModule) -> GraphModule:
    """Return a real conversion of `prepared`, which keeps its observers and its weights."""
    model = copy_model(prepared, shares_weights=True)
    for graph in graphs_of(model):
        # The runner follows the user's model by its record, so the copy gets one of its own.
        mark_prepared(graph, {}, bool(prepared_for_qat(prepared)))
        record_backend(graph, recorded_backend(prepared))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user's own conversion will give them.
        converted = run_flow("convert_pt2e", model)
    forget_converted_models()
    return converted
