"""The steps of prepare, convert and the change of mode, in the order in which they run.

A function here is a step of ours. A `StockStep` is one that torchao runs as it always does.
`PREPARE`, `PREPARE_QAT`, `CONVERT` and `SET_MODE` are whole calls. torchao's own functions drive
them, and `hosting/slots.py` hangs our steps into those. `test/test_pipeline.py` traces real calls,
and fails if they run anything else, or in another order.

Three calls that the user chooses change a model outside these steps. `calibrate` and `fit_ranges`
change the observers' state. `fit_weights` replaces the weights' integers once `CONVERT` has run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from torch.fx import GraphModule, Node
from torch.nn import Module

from . import guarding, norms
from .compat.backends import Backend, backend_by_marks, backend_of
from .compat.flow import prepared_for_qat
from .compat.names import Quantizer
from .converting import adjust_scales, biases
from .converting.dropped import (
    accept_former_keys,
    delete_unread_tensors,
    drop_state,
    keep_a_parameter,
)
from .converting.fences import fence_float_ops, separate_float_readers
from .converting.folded_biases import observe_folded_biases
from .converting.trained_scales import keep_trained_scales
from .graph.editing import SetAside
from .graph.ops import GUARDS, graphs_of
from .norms.pairs import CONVS
from .observing.copying import adopt_annotations
from .observing.notices import find_lack_of_annotations, find_lack_of_rounding
from .observing.planner import Planner
from .observing.records import record_problems, recorded_backend, recorded_flags, recorded_options
from .options import Options
from .prepare import Callback, prepare
from .problems import Problem, warn_of
from .saving import add_record_hooks, layout_for, observer_names
from .sharing.layout import ALL_FLAGS, LAYOUT_KEY, Flag, Flags, Layout
from .sharing.patterns import OpIndex
from .writes import Writes
from .writes.buffers import hide_written_tensors, merge_buffer_names, reveal_written_tensors


class StockStep(NamedTuple):
    """A step of torchao's own, or of the quantizer's."""

    name: str
    why: str


class Watcher:
    """Follows the models that go through the pipeline, as the runner does."""

    def preparing(self, call: Call) -> None:
        """Called once the model is annotated, and `call.unmatched_patterns` is known."""

    def prepared(self, call: Call) -> None: ...

    def converting(self, call: Call) -> None: ...


class Host(NamedTuple):
    """What `hosting/` gives each call."""

    options: Options
    options_are_installed: bool  # They then serve every model of the program.
    watchers: Sequence[Watcher]


@dataclass
class Call:
    """The state of one call of prepare, convert or the change of mode. Every step gets it."""

    model: GraphModule
    host: Host
    options: Options
    quantizer: Quantizer
    is_loop_body: bool
    # What torchao passes to its steps, under its names.
    node_name_to_scope: dict[str, tuple[str, type]] = field(default_factory=dict)
    is_qat: bool = False
    obs_or_fq_callback: Callback | None = None
    train_to_eval: bool = False
    # What our steps note for later ones.
    problems: list[Problem] = field(default_factory=list)
    writes: Writes = field(default_factory=Writes)
    nested: list[tuple[GraphModule, str, Module]] = field(default_factory=list)  # subgraphs
    hiding_views: list[Node] = field(default_factory=list)
    observer_names: dict[str, str] = field(default_factory=dict)
    backend: Backend | None = None
    guards: SetAside | None = None
    layout: Layout = field(default_factory=Layout)
    flags: Flags = ALL_FLAGS  # the layout's, which convert knows too
    shown_layout_in: dict[str, object] = field(default_factory=dict)  # a model's metadata
    merged_names: list[str] = field(default_factory=list)  # of buffers
    unmatched_patterns: dict[tuple[str, str], str] = field(default_factory=dict)  # why, by option


Step: TypeAlias = Callable[[Call], None] | StockStep

# ---- prepare_pt2e and prepare_qat_pt2e


def choose_layout(call: Call) -> None:
    """Take the rules that `Options.layout` asks for, and show them to a `MixedQuantizer`."""
    if call.options.layout:
        call.layout = layout_for(call.options)
        call.flags = call.layout.flags
        call.shown_layout_in = call.model.meta
        call.shown_layout_in[LAYOUT_KEY] = call.layout


def set_guards_aside(call: Call) -> None:
    """Remove the node that checks the inputs' shapes, if the backend's passes would fail on it."""
    call.backend = backend_of(call.quantizer)
    if call.backend and call.backend.fails_on_guards:
        if guards := call.model.graph.find_nodes(op="call_module", target=GUARDS):
            call.guards = SetAside(call.model, guards)


def write_out_joined_norms(call: Call) -> None:
    """Undo `equalize`'s joining of RMS norms, if the backend would leave those to the CPU."""
    if call.backend and call.backend.lacks_rms_norm:
        norms.write_out_joined_norms(call.model)


def protect_writes(call: Call) -> None:
    """Rewrite the in-place writes that the quantizer's passes, or dead code removal, would lose."""
    call.writes.protect(call.model, call.quantizer, call.options, call.flags)


FIND_SCOPES = StockStep("find_scopes", "Convert looks up each node's module.")


def fold_norms_into_convs(call: Call) -> None:
    """Fold each batch norm into its conv, where it costs nothing at run time."""
    call.problems += norms.fold_norms(call.model, CONVS)


def fold_norms_into_linears(call: Call) -> None:
    """Fold each batch norm into its linear, as torchao does from 0.17 on."""
    call.problems += norms.fold_norms(call.model, {"linear"})


QUANTIZER = (
    StockStep("transform_for_annotation", "The backend may need other ops than export gave."),
    StockStep("annotate", "The quantizer says which tensors are quantized, and how."),
    StockStep("validate", "It may refuse what its backend cannot run."),
)


def fuse_norms_with_convs(call: Call) -> None:
    """Fuse each batch norm with its conv, so that training quantizes the folded weight."""
    call.problems += norms.fuse_norms(call.model)


def hide_layout(call: Call) -> None:
    """Take the layout out of the model's metadata, now that the quantizer has run."""
    for meta in (call.shown_layout_in, call.model.meta):
        meta.pop(LAYOUT_KEY, None)


def put_guards_back(call: Call) -> None:
    """Restore the shape guards that were removed for the quantizer's passes."""
    if call.guards:
        call.guards.put_back(call.model)


def check_writes(call: Call) -> None:
    """Raise or warn if the quantizer's passes have lost a write all the same."""
    call.problems += call.writes.check(call.model, call.flags, call.is_qat)


def drop_patterns_that_do_not_fit(call: Call) -> None:
    """Drop the patterns that match nothing in a loop body, or in one model of a program."""
    if call.is_loop_body or call.host.options_are_installed:
        call.options, call.unmatched_patterns = OpIndex(call.model).fitted(call.options)


def announce_preparing(call: Call) -> None:
    """Tell the watchers, which report a pattern that fits no model at all."""
    for watcher in call.host.watchers:
        watcher.preparing(call)


def clear_observers_from_writes(call: Call) -> None:
    """Remove the annotations that would put an observer between a tensor and a write to it."""
    call.problems += call.writes.clear(call.model, call.options, call.flags)


def check_that_something_is_quantized(call: Call) -> None:
    """Warn if the quantizer annotated no layer, or if QAT would only train the float model."""
    backend = call.backend or backend_by_marks(call.model)
    if not call.is_loop_body:
        warn_of(x for x in find_lack_of_annotations(call.model, backend) if x.sites)
    if call.is_qat:
        warn_of(problems := find_lack_of_rounding(call.model, backend))
        call.problems += problems


def insert_observers(call: Call) -> None:
    """Insert one observer for each group of tensors that share a scale. See `prepare.py`."""
    arguments = call.node_name_to_scope, call.is_qat, call.obs_or_fq_callback
    planner = Planner(call.model, call.options, call.layout, call.backend, call.writes.storages)
    call.model = prepare(call.model, *arguments, _planner=planner)
    call.backend = planner.backend


def put_counters_back(call: Call) -> None:
    """Restore the updates of counters that were removed for the quantizer's passes."""
    if call.writes.counters:
        call.writes.counters.put_back(call.model)


def keep_problems_for_the_report(call: Call) -> None:
    """Record what the earlier steps found, since the prepared graph no longer shows it."""
    record_problems(call.model, call.problems)


def guard_against_stocks_mode_change(call: Call) -> None:
    """Add a hook that keeps eps, momentum and p if torchao's own function changes the mode."""
    guarding.guard_against_stocks_mode_change(call.model)


def guard_against_stocks_convert(call: Call) -> None:
    """Add a hook that keeps norms and writes right if torchao's own convert gets the model."""
    has_writes = bool(call.writes.counts or call.writes.counters)
    guarding.guard_against_stocks_convert(call.model, has_writes)


def record_observers_in_state(call: Call) -> None:
    """Add the hooks by which a `state_dict` tells which tensors its observers belong to."""
    if not call.is_loop_body:
        add_record_hooks(call.model, call.options, call.flags, call.backend or Backend())


def announce_prepared(call: Call) -> None:
    """Tell the watchers. With `--report`, the runner then starts to keep the first batches."""
    for watcher in call.host.watchers:
        watcher.prepared(call)


# These steps run before the quantizer sees the model.
START = (choose_layout, set_guards_aside, write_out_joined_norms, protect_writes, FIND_SCOPES)
# These take the place of torchao's inner `prepare`, once the model is annotated.
OBSERVE = (
    hide_layout,
    put_guards_back,
    check_writes,
    drop_patterns_that_do_not_fit,
    announce_preparing,
    clear_observers_from_writes,
    check_that_something_is_quantized,
    insert_observers,
    put_counters_back,
    keep_problems_for_the_report,
    guard_against_stocks_mode_change,
    guard_against_stocks_convert,
    record_observers_in_state,
    announce_prepared,
)
LOOP_BODIES = StockStep("loop_bodies", "Each scan and while_loop body is a call of its own.")

PREPARE = (
    *START,
    fold_norms_into_convs,
    fold_norms_into_linears,
    *QUANTIZER,
    *OBSERVE,
    LOOP_BODIES,
)
PREPARE_QAT = (*START, *QUANTIZER, fuse_norms_with_convs, *OBSERVE)

# ---- convert_pt2e


def drop_guard_against_stocks_convert(call: Call) -> None:
    """Remove the hook for torchao's convert, since ours has the model."""
    guarding.drop_guard_against_stocks_convert(call.model)


def read_layout(call: Call) -> None:
    """Read what prepare recorded in the model, before torchao's convert drops that record."""
    call.options = recorded_options(call.model)
    call.flags = recorded_flags(call.model)
    call.backend = recorded_backend(call.model)
    call.is_qat = bool(prepared_for_qat(call.model))


def point_annotations_at_own_nodes(call: Call) -> None:
    """Repair the annotations of a deep copy, which name the nodes of the original."""
    adopt_annotations(call.model)


def announce_converting(call: Call) -> None:
    """Tell the watchers, for which this is the last chance to look at the observers."""
    for watcher in call.host.watchers:
        watcher.converting(call)


def use_trained_scales(call: Call) -> None:
    """Keep the scales that QAT trained, where convert would compute quite different ones."""
    if Flag.ADJUSTED_SCALES in call.flags:
        warn_of(keep_trained_scales(call.model))


def quantize_folded_biases(call: Call) -> None:
    """Quantize the bias that folding a norm will give a conv, if the backend needs integers."""
    if call.backend and call.backend.needs_integer_bias and Flag.FOLDED_BIASES in call.flags:
        observe_folded_biases(call.model)


def give_each_buffer_one_name(call: Call) -> None:
    """Undo a quantizer's renaming of a written buffer, which export cannot lower."""
    call.merged_names = merge_buffer_names(call.model)


def fit_scales_to_the_backend(call: Call) -> None:
    """Raise the scales that integer kernels cannot work with: at a hardsigmoid, or under a bias."""
    warn_of(adjust_scales(call.model))


def clamp_saturating_biases(call: Call) -> None:
    """Clamp a bias that overflows and saturates its output, so that an integer sum cannot wrap."""
    biases.clamp_saturating_biases(call.model)


def note_which_ops_share_a_scale(call: Call) -> None:
    """Record which observer each call runs, since the quantize ops will no longer show that."""
    call.observer_names = observer_names(call.model)


def fence_float_ops_and_save_subgraphs(call: Call) -> None:
    """Mark off the ops that are kept in float, and note the subgraphs that convert will delete."""
    fence_float_ops(call.model)
    inner = set(graphs_of(call.model)) - {call.model}
    call.nested = [(x, *item) for x in inner for item in x.named_children() if item[1] in inner]


REPLACE_OBSERVERS = StockStep("replace_observers", "Each becomes a quantize and a dequantize op.")


def restore_subgraphs(call: Call) -> None:
    """Reattach the nested subgraphs that torchao's convert deleted."""
    for parent, name, child in call.nested:
        setattr(parent, name, child)


def give_float_ops_their_own_dequantize(call: Call) -> None:
    """Copy each dequantize op that serves ops both inside and outside a delegate."""
    separate_float_readers(call.model)


def save_scales_with_state(call: Call) -> None:
    """Add the same hooks, which now also save the per-tensor scales that are in the graph."""
    if not call.is_loop_body:
        backend = call.backend or Backend()
        add_record_hooks(call.model, call.options, call.flags, backend, call.observer_names)
    accept_former_keys(call.model, call.merged_names)


def fold_fused_norms(call: Call) -> None:
    """Fold the norms that QAT fused into their convs, with their final statistics."""
    warn_of(norms.fold_fused_norms(call.model, call.is_qat))


TIDY = (
    StockStep("duplicate_dequantize_ops", "Each quantized op must have its own, to be lowered."),
    StockStep("port_metadata", "The new ops need the tags of the ops that they serve."),
)


def hide_written_buffers(call: Call) -> None:
    """Hide written buffers from `constant_fold`, which would freeze them or run their writes."""
    call.hiding_views = hide_written_tensors(call.model)


FOLD_CONSTANTS = StockStep("fold_constants", "A weight is quantized once, and stored that way.")


def reveal_written_buffers(call: Call) -> None:
    """Remove the views that hid the written buffers."""
    reveal_written_tensors(call.model, call.hiding_views)


def drop_unread_tensors(call: Call) -> None:
    """Delete the float weights that `constant_fold` leaves beside their quantized copies.

    A hook lets a `state_dict` that has those tensors load all the same.
    """
    had = next(call.model.parameters(), None)
    drop_state(call.model, delete_unread_tensors)
    keep_a_parameter(call.model, like=had)


# These surround torchao's step that turns the observers into ops.
TO_OPS = (
    drop_guard_against_stocks_convert,
    read_layout,
    point_annotations_at_own_nodes,
    announce_converting,
    use_trained_scales,
    quantize_folded_biases,
    give_each_buffer_one_name,
    fit_scales_to_the_backend,
    clamp_saturating_biases,
    note_which_ops_share_a_scale,
    fence_float_ops_and_save_subgraphs,
    REPLACE_OBSERVERS,
    restore_subgraphs,
    give_float_ops_their_own_dequantize,
    save_scales_with_state,
    guard_against_stocks_mode_change,
)
FREEZE = (hide_written_buffers, FOLD_CONSTANTS, reveal_written_buffers, drop_unread_tensors)

CONVERT = (LOOP_BODIES, *TO_OPS, fold_fused_norms, *TIDY, *FREEZE)

# ---- move_exported_model_to_eval and move_exported_model_to_train


def set_dropout_modes(call: Call) -> None:
    """Set the mode of each dropout, which export has fixed as an argument."""
    norms.set_dropout_modes(call.model, training=not call.train_to_eval)


def set_norm_modes(call: Call) -> None:
    """Set the mode of each norm, which export has fixed as an argument."""
    norms.set_norm_modes(call.model, training=not call.train_to_eval)


def drop_unused_modules(call: Call) -> None:
    """Delete the modules that the graph does not use, so that the keys are those of stock."""
    drop_state(call.model, GraphModule.delete_all_unused_submodules)


SET_MODE = (set_dropout_modes, set_norm_modes, drop_unused_modules)
