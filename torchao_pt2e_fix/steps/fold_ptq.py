"""Before PTQ, fold each batch norm into the conv or linear before it, wherever that is valid."""

from __future__ import annotations

from torch.fx import GraphModule

from ..aliasing.storages import find_storages
from ..errors import warn
from ..observing.records import Remark
from ..sharing.sites import Site
from .norms import CONVS, Constants, Fold, Pair, find_pairs, fold_all, has_norms
from .notes import notes_of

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


def _message(obstacle: str) -> str:
    return f"This batch norm is not folded into its conv or linear, because {obstacle}."


def _fold(model: GraphModule, layers: set[str]) -> dict[Pair, str]:
    """Returns the pairs that are left, each with the reason."""
    if not has_norms(model):
        return {}
    left: dict[Pair, str] = {}
    model.graph.eliminate_dead_code()
    # A fold can bring the next norm up to the layer, as in bn2(bn1(conv(x))).
    while pairs := [pair for pair in find_pairs(model, layers) if pair not in left]:
        changing = {x for storage in find_storages(model) for x in storage.tensors}
        constants = Constants(model, changing)
        left |= {pair: reason for pair in pairs if (reason := _obstacle(pair, constants))}
        fold_all(model, [Fold(p, p.weight, p.bias) for p in pairs if p not in left], constants)
        model.graph.eliminate_dead_code()
        left |= {p: _OTHER_READERS for p in pairs if p not in left and p.norm in p.layer.users}
    model.recompile()
    for pair, reason in left.items():
        notes_of(model).remarks.append(Remark("norm-left", _message(reason), Site.of(pair.norm)))
    if training := [Site.of(pair.norm) for pair, reason in left.items() if reason is _TRAINING]:
        warn("norm-left", _message(_TRAINING), training)
    return left


def fold_into_convs(model: GraphModule) -> None:
    _fold(model, CONVS)


def fold_into_linears(model: GraphModule) -> None:
    left = _fold(model, {"linear"})
    if places := [Site.of(pair.norm) for pair, reason in left.items() if reason is _OTHER_AXIS]:
        # Stock warns here too, and programs filter for these first words.
        warn("Not fusing linear+bn", _message(_OTHER_AXIS), places, UserWarning)
