"""`fit_weights`: choose the integers of the weights from data, where convert takes the nearest.

    layers.py     which weights can be fitted, and each layer's inputs as rows
    moments.py    runs the batches, and sums the second moments of those rows
    gptq.py       from one layer's moments to its integers

The fit only reads the prepared model. That is then converted as ever, and the fitted integers take
the place of the nearest ones.
"""

from collections.abc import Callable, Iterable

import torch
from torch.fx import GraphModule, Node

from ..calibrating import require_prepared
from ..compat.flow import prepared_for_qat
from ..compat.observers import nncf_bits, override_nncf_integers
from ..converting import adjust_scales
from ..graph import ops
from ..graph.editing import Attributes, as_parameter_like, tensors_of
from ..graph.index import GraphIndex
from ..observing.copying import copy_model
from ..problems import Problem, merged
from ..running.batches import Batches
from ..running.passes import progress
from .layers import Weight, digest_of, find_weights
from .moments import sum_moments

Fitted = dict[str, torch.Tensor]  # the integers, by the digest of the nearest ones

_TOO_FEW = (
    "This layer keeps the nearest integers, because it got too few different finite inputs to "
    "judge a fit on. Give fit_weights more samples."
)
_NO_GAIN = "No weight changed, because no fit gained on the samples that were held out."
_NO_WEIGHTS = "No weight changed, because the model has no conv or linear with integer weights."
_COMPUTED = (
    "This layer keeps the nearest integers. Its weight is computed in the graph, as weight_norm "
    "does, and with fold_quantize=False no tensor holds the result. Remove that parametrization "
    "before you export, or convert with fold_quantize=True."
)


@torch.no_grad()
def fit(prepared: GraphModule, given: Iterable[object]) -> Fitted:
    """Return the fitted integers of each weight that gains from them. The model is only read."""
    require_prepared(prepared, "convert_pt2e with fit_weights")
    if prepared_for_qat(prepared):
        raise ValueError(
            "fit_weights is for a model from prepare_pt2e. QAT has trained this one for the "
            "nearest rounding, so convert it without fit_weights."
        )
    batches = Batches(prepared, given, once=False, name="fit_weights")
    batches.refuse_nans()
    # Convert may raise a scale to make room for a bias, and the integers must suit that scale.
    adjust_scales(model := copy_model(prepared, shares_weights=True))
    index = GraphIndex(model)
    weights = find_weights(index)
    fitted = Fitted()
    unjudged = list[Node]()
    with progress("Fitting the weights", len(weights), "weight") as tick:
        all_moments = sum_moments(index, batches, [*weights.values()])
        for key, moments in zip(weights, all_moments, strict=True):
            if not moments.can_be_judged:
                unjudged += moments.weight.layers
            elif digest_of(integers := moments.fit()) != key:
                fitted[key] = integers
            tick()
    if unjudged:
        Problem.at("not-fitted", _TOO_FEW, *unjudged).warn(UserWarning)
    elif not fitted:
        Problem("not-fitted", _NO_GAIN if weights else _NO_WEIGHTS).warn(UserWarning)
    return fitted


def fitted_weights(prepared: GraphModule, fitted: Fitted) -> dict[Weight, torch.Tensor]:
    """Match fitted integers to the weights of a model, which may be another preparation."""
    if not fitted:
        return {}
    adjust_scales(prepared)
    weights = find_weights(GraphIndex(prepared))
    return {weight: fitted[key] for key, weight in weights.items() if key in fitted}


@torch.no_grad()
def convert_fitted(
    prepared: GraphModule, fitted: Fitted, convert: Callable[[GraphModule], GraphModule]
) -> GraphModule:
    """Run `convert`, and put the fitted integers in the place of the nearest ones."""
    weights = fitted_weights(prepared, fitted)
    unfolded = {}
    computed = {}
    for weight, integers in weights.items():
        for call in weight.calls:
            if nncf_bits(observer := ops.attribute(call)):  # It packs the integers by itself.
                override_nncf_integers(observer, integers)
            elif (source := call.all_input_nodes[0]).op != "get_attr":
                computed[source.name] = Problem.at("not-fitted", _COMPUTED, *weight.layers)
            unfolded[str(call.all_input_nodes[0].target)] = weight
    converted = convert(prepared)
    for name, tensor in converted.named_buffers(recurse=False):
        is_an_integer_weight = tensor.ndim > 1 and not tensor.is_floating_point()
        if fitted and name.startswith("_frozen_param") and is_an_integer_weight:
            tensor.copy_(fitted.get(digest_of(tensor), tensor))
    # Without `fold_quantize` the float weight stays. It gets values that round to the integers.
    attributes = converted.graph.find_nodes(op="get_attr")
    read_in_float = {x.target for x in attributes if not all(map(ops.is_quantize, x.users))}
    for name in unfolded.keys() & {str(x.target) for x in attributes} - read_in_float:
        weight = unfolded[name]
        old = tensors_of(converted)[name]
        new = weight.grid.dequantized(weights[weight]).to(old.dtype)
        Attributes(converted).set(name, as_parameter_like(old, new))
    for problem in merged(computed[x.name] for x in converted.graph.nodes if x.name in computed):
        problem.warn(UserWarning)
    return converted
