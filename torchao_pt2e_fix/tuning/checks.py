"""Refuse a setup in which "Reached" would mean nothing, and name the cause."""

import copy
import math
import numbers
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from ..compat.flow import prepared_for_qat, require_graph_module
from ..compat.tensors import tree_leaves
from ..graph import ops
from ..graph.constants import independent_of_inputs
from ..graph.index import GraphIndex
from ..norms.modes import ops_in_train_mode
from ..observing.statistics import are_alike
from ..running.batches import Batches
from ..running.state import StateRestorer, random_state_restored
from ..sites import describe


class SetupError(ValueError):
    """Raised for a mistake that no recipe can fix. It ends the search with no result."""


def as_number(value: object) -> object:
    """A numpy number or a tensor of one entry as Python's own. Anything else stays as it is."""
    is_single = math.prod(getattr(value, "shape", [0])) == 1
    return value.item() if is_single and hasattr(value, "item") else value


def check_budget(max_drop: object, max_trials: object) -> tuple[float, int]:
    drop = as_number(max_drop)
    trials = as_number(max_trials)
    if not isinstance(drop, numbers.Real) or not 0 <= float(drop) < math.inf:
        raise ValueError(f"max_drop is how far the score may fall, 0 or more, not {max_drop!r}.")
    if not isinstance(trials, int) or trials < 1:
        raise ValueError(f"max_trials is a number of recipes, 1 or more, not {max_trials!r}.")
    return float(drop), trials


def check_export(exported: GraphModule) -> None:
    require_graph_module(exported, "tune")
    if prepared_for_qat(exported) is not None:
        raise ValueError("This model is prepared already. Give tune a fresh export.")


def check_function(name: str, function: object, result: str) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function from a model to {result}, not {function!r}.")


def check_quantizer(name: str, quantizer: object) -> None:
    if isinstance(quantizer, type) or not hasattr(quantizer, "annotate"):
        raise TypeError(
            f"{name} must be one quantizer, not {quantizer!r}. To compare several, call tune with "
            "each."
        )
    try:
        copy.deepcopy(quantizer)
    except Exception as error:  # A used one may hold whole graphs, which fail in many ways.
        raise TypeError(
            f"Each trial needs an unused copy of {name}, but copying it raised {error!r}. Pass one "
            "that has not annotated a model yet, or give its class a __deepcopy__."
        ) from error


@torch.no_grad()
def check_repeatable(model: GraphModule, batches: Batches) -> None:
    """Raise if the float model gives different results for the same batch."""
    restorer = StateRestorer(GraphIndex(model))
    results = []
    batch = next(iter(batches))
    for seed in range(2):
        with restorer.buffers_restored(), random_state_restored(seed):
            with batches.failure_explained(batch, number=1):
                outputs = tree_leaves(model(*restorer.own_inputs(batch)))
            results.append([x.clone() for x in outputs if isinstance(x, torch.Tensor)])
    if all(map(are_alike, *results)):
        return
    cause = "An op keeps state outside the model's buffers. Put that state in a buffer."
    if training := list(filter(ops.is_random, ops_in_train_mode(model))):
        cause = f"{describe(training[0])} is in train mode. Call model.eval() before you export."
    elif drawing := [x for x in model.graph.nodes if ops.is_random(x) and _always_draws(x)]:
        cause = f"{describe(drawing[0])} draws random numbers. Pass them in as an input."
    raise SetupError(
        f"The float model gives other results each time, so scores cannot be compared. {cause}"
    )


def _always_draws(node: Node) -> bool:
    """Whether a random op draws in eval mode too. torch also tags dropouts as random."""
    return ops.arguments(node).keys().isdisjoint(("train", "training", "dropout_p"))


def why_never_quantized(prepared: GraphModule, layers: Iterable[Node]) -> str:
    """Why the plain quantizer leaves these convs and linears in float, and what to do."""
    layers = list(layers)
    if hidden := [layer for layer in layers if layer.graph is not prepared.graph]:
        return (
            f"{describe(hidden[0])} is in a subgraph, which torchao does not visit. For a no_grad "
            "block, export under torch.no_grad(). For a cond, compute both branches and choose "
            "with torch.where, or export each branch as a model of its own."
        )
    dtypes = {x.dtype for x in prepared.parameters() if x.is_floating_point()} - {torch.float32}
    if dtypes:
        return (
            f"The model has weights in {dtypes.pop()}, and most quantizers take only float32. "
            "Export model.float()."
        )
    example = f", such as {describe(layers[0])}" if layers else ""
    return (
        "Give the quantizer a config, as with set_global, and check that it knows the model's "
        f"ops{example}, and that keep_float leaves some."
    )


def check_something_is_quantized(prepared: GraphModule, layers: Iterable[Node]) -> None:
    """Raise if a model with convs or linears has no quantized weight, not even an embedding's."""
    layers = list(layers)
    for graph in ops.graphs_of(prepared):
        index = GraphIndex(graph)
        constants = independent_of_inputs(index)
        for call in index.observer_at:
            is_weight = any(call in ops.weights_of(user) for user in call.users)
            rank = getattr(index.tensor(call).meta.get("val"), "ndim", 0)
            is_matrix = call in constants and rank > 1
            if not layers or is_weight or is_matrix:
                return
    raise SetupError(
        f"The quantizer quantizes {'no weight' if layers else 'nothing'} in this model, so there "
        f"is nothing to tune. {why_never_quantized(prepared, layers)}"
    )
