"""The table of torchao's globals that we replace, and which of our steps run in each.

One call of torchao's `prepare_pt2e(model, quantizer)` passes through here like this:

    torchao's function calls        which is now                and runs
    _get_node_name_to_scope(model)  the first `Slot`            START; it makes the `Call`
    _fuse_conv_bn_(model)           the next one                fold_norms_into_convs
    quantizer.annotate(model)       as it was
    prepare(model, ...)             the last one                OBSERVE, with the same `Call`

The slots must share that `Call`, and the first needs the quantizer, which torchao does not pass to
it. A wrapper around `prepare_pt2e` could hand over both. But a program that ran
`from torchao... import prepare_pt2e` before `install()` holds the function itself, and would never
meet the wrapper. Its calls still look up these globals. So a slot finds the running frame of that
function, reads the quantizer there, and keeps the `Call` among its locals. The `Call` is then
private to one call and one thread, and is freed when the call ends.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

from torch.fx import GraphModule

from .. import pipeline
from ..compat.flow import CALL, is_called_in, running_frame
from ..compat.names import torchaos_export_utils, torchaos_flow
from ..compat.releases import OLDEST, is_at_least, torchao_version
from ..graph.collector import collector_paused
from ..pipeline import Call, Host, Step, StockStep
from ..problems import Problem

_LOGGER = logging.getLogger("torchao_pt2e_fix")
_ENTRY_POINTS = (
    "prepare_pt2e",
    "prepare_qat_pt2e",
    "convert_pt2e",
    "_move_exported_model_to_eval",
    "_move_exported_model_to_train",
)


@dataclass(frozen=True, eq=False)
class Slot:
    """One global of torchao's, and the steps that run in its place.

    A `StockStep` among the `steps` stands for the function that was there.
    """

    module: ModuleType
    name: str
    steps: Sequence[Step]
    loss: str  # what the user loses if torchao no longer calls it
    parameters: tuple[str, ...] = ()  # after the model; they are fields of `Call`
    since: tuple[int, int] = OLDEST

    @property
    def wraps(self) -> bool:
        return any(isinstance(step, StockStep) for step in self.steps)

    @collector_paused()
    def run(
        self,
        host: Host,
        stock: Callable[..., object],
        model: GraphModule,
        *args: object,
        **kwargs: object,
    ) -> object:
        """Run the steps, and return what torchao's function would have returned."""
        call = _current_call(model, host)
        result = None
        call.model = model
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        vars(call).update({name: given[name] for name in self.parameters if name in given})
        for step in self.steps:
            before = _lines_to_log(call.model)
            if isinstance(step, StockStep):
                result = stock(call.model, *args, **kwargs)
                if isinstance(result, GraphModule):
                    call.model = result
            else:
                step(call)
            _log_change(step, before, _lines_to_log(call.model))
        return call.model if result is None else result


def _lines_to_log(model: GraphModule) -> list[str]:
    """Return a line for each node, but only if the log takes them, since that is slow."""
    if not _LOGGER.isEnabledFor(logging.DEBUG):
        return []
    return [str(node.format_node()) for node in model.graph.nodes]


def _log_change(step: Step, before: list[str], after: list[str]) -> None:
    if before != after:
        name = step.name if isinstance(step, StockStep) else step.__name__
        _LOGGER.debug("%s changed the graph, from %d to %d nodes", name, len(before), len(after))


def _current_call(model: GraphModule, host: Host) -> Call:
    """Return the `Call` of the running entry point, and make it if this is its first slot."""
    frame = running_frame(*_ENTRY_POINTS)
    names = frame.f_locals if frame else {}
    if CALL not in names:
        outer = frame and running_frame(frame.f_code.co_name, outside=frame)
        is_loop_body = bool(outer and model in outer.f_locals["model"].modules())
        names[CALL] = Call(model, host, host.options, names.get("quantizer"), is_loop_body)
    return names[CALL]


_FLOW = torchaos_flow
_MODES = torchaos_export_utils
_FOLDS = "Batch norms can be folded wrongly"
_SETTINGS = "eps, momentum and p can be reset"
_OBSERVING = ("node_name_to_scope", "is_qat", "obs_or_fq_callback")
SLOTS = (
    Slot(_FLOW, "_get_node_name_to_scope", pipeline.START, "In-place writes can be lost"),
    Slot(_FLOW, "_fuse_conv_bn_", [pipeline.fold_norms_into_convs], _FOLDS),
    Slot(_FLOW, "_fuse_linear_bn_", [pipeline.fold_norms_into_linears], _FOLDS, since=(0, 17)),
    Slot(_FLOW, "_fuse_conv_bn_qat", [pipeline.fuse_norms_with_convs], _SETTINGS),
    Slot(_FLOW, "prepare", pipeline.OBSERVE, "Sharing can recurse", _OBSERVING),
    Slot(_FLOW, "_convert_to_reference_decomposed_fx", pipeline.TO_OPS, "Lowering can fail"),
    Slot(_FLOW, "_fold_conv_bn_qat", [pipeline.fold_fused_norms], _FOLDS),
    Slot(_FLOW, "constant_fold", pipeline.FREEZE, "Written buffers can be frozen"),
    Slot(_MODES, "_replace_dropout", pipeline.SET_MODE[:1], _SETTINGS, ("train_to_eval",)),
    Slot(_MODES, "_replace_batchnorm", pipeline.SET_MODE[1:], _SETTINGS, ("train_to_eval",)),
)


def warn_of_missing_slots(*modules: ModuleType) -> None:
    """Warn of each step of ours that cannot run, because this torchao no longer calls its slot."""
    for slot in SLOTS:
        is_expected = slot.module in modules and is_at_least(slot.since)
        if is_expected and not is_called_in(slot.module, slot.name):
            message = (
                f"torchao {torchao_version()} no longer calls {slot.name}, so ours does not run in "
                f"its place. {slot.loss}, as with stock. Upgrade torchao_pt2e_fix, or use a "
                "torchao that docs/releases.md lists."
            )
            Problem("step-missing", message).warn()
