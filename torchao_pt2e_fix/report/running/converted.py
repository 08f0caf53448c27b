"""Convert a copy of the prepared model, as the user will convert the model itself."""

from __future__ import annotations

import warnings

from torch.fx import GraphModule

from ...api import convert_pt2e
from ...compat.flow import forget_converted_models, mark_prepared, prepared_for_qat
from .replica import copy_with_observers


def converted_copy(snapshot: GraphModule) -> GraphModule:
    model = copy_with_observers(snapshot, lambda observer, _: observer)  # Convert only reads them.
    # The runner follows the user's model by its record, so this one gets its own.
    for graph in model.modules():
        if isinstance(graph, GraphModule):
            mark_prepared(graph, {}, bool(prepared_for_qat(snapshot)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user's own conversion will say it all.
        converted = convert_pt2e(model)
    forget_converted_models()
    return converted
