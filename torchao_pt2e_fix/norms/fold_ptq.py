"""Before PTQ, fold each batch norm into the conv or linear before it, wherever that is valid."""

from __future__ import annotations

import dataclasses

from torch.fx import GraphModule

from ..graph.constants import Constants
from ..graph.storages import find_storages
from ..problems import Problem
from .folding import Fold, fold_all
from .pairs import Pair, find_pairs, has_norms

_TRAINING = (
    "it is in training mode, where it uses each batch's own statistics. Call model.eval() before "
    "exporting"
)
_NO_STATISTICS = "it keeps no running statistics"
_OTHER_AXIS = "it acts on another axis than the layer's channels"
_OTHER_READERS = "another op reads the layer's result too"
_CHANGING = "the layer's weights or the norm's change from call to call"


def _obstacle(pair: Pair, constants: Constants) -> str | None:
    if pair.settings["running_var"] is None:
        return _NO_STATISTICS
    if pair.settings.get("training"):
        return _TRAINING
    if not pair.has_channels_second:
        return _OTHER_AXIS
    if pair.other_readers:
        return _OTHER_READERS
    if not all(x in constants for x in (pair.weight, pair.bias, *pair.norm_tensors)):
        return _CHANGING
    return None


def fold_norms(model: GraphModule, layers: set[str]) -> list[Problem]:
    """Returns why each of the other norms is left."""
    if not has_norms(model):
        return []
    left: dict[Pair, str] = {}
    model.graph.eliminate_dead_code()
    # A fold can bring the next norm up to the layer, as in bn2(bn1(conv(x))).
    while pairs := [pair for pair in find_pairs(model, layers) if pair not in left]:
        constants = Constants(model, find_storages(model))
        left |= {pair: reason for pair in pairs if (reason := _obstacle(pair, constants))}
        fold_all(model, [Fold(p, p.weight, p.bias) for p in pairs if p not in left], constants)
        model.graph.eliminate_dead_code()
        left |= {p: _OTHER_READERS for p in pairs if p not in left and p.norm in p.layer.users}
    model.recompile()
    start = "This batch norm is not folded into its conv or linear, because"
    problems = []
    for why in dict.fromkeys(left.values()):
        norms = [pair.norm for pair in left if left[pair] is why]
        problems.append(problem := Problem.at("norm-left", f"{start} {why}.", *norms))
        if why is _TRAINING:
            problem.warn()
        elif why is _OTHER_AXIS and "linear" in layers:
            # Stock warns here too, and programs filter for these first words.
            dataclasses.replace(problem, kind="Not fusing linear+bn").warn(UserWarning)
    return problems
