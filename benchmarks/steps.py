"""Turn each step of `pipeline.py` off in turn, and see a test or a gate fail.

python -m benchmarks.steps [--only NAME ...]

It also breaks the inside of some steps, in ways that ruin a model. It fails if a step has no case,
if a case passes all the same, or if a case fails with nothing turned off.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import math
import multiprocessing
import sys
from collections.abc import Callable
from typing import Any

import pytest

from harness.processes import ROOT
from harness.table import table
from torchao_pt2e_fix import pipeline
from torchao_pt2e_fix.compat.observers import override_qparams
from torchao_pt2e_fix.converting import biases, folded_biases
from torchao_pt2e_fix.graph.index import GraphIndex
from torchao_pt2e_fix.hosting.slots import SLOTS
from torchao_pt2e_fix.observing.statistics import qparams_of
from torchao_pt2e_fix.sharing import clips


def _ordinary(case: str) -> str:
    """One of the models that `never_worse` judges, as the tests run it."""
    return f"backends/test_matrix.py::test_ordinary_models_are_no_worse_than_with_stock[{case}]"


_RECORD = "saving/test_record.py::test_"
_NORMS = "norms/test_norms.py::test_"
_WRITES = "writes/test_writes.py::test_"
_MATRIX = "backends/test_matrix.py::test_"
_MICRO = "backends/test_microcontrollers.py::test_"
_STATE = "backends/test_converted_state.py::test_"
_NEVER_WORSE = "backends/test_never_worse.py::test_"
_GUARDS = _MATRIX + "an_export_with_guards_is_prepared_and_keeps_them"

# For each step, a test below test/ on which it matters.
CASES = {
    "choose_layout": _RECORD + "a_state_opens_in_a_release_with_other_rules",
    "set_guards_aside": _GUARDS,
    "write_out_joined_norms": "backends/test_equalize.py::test_each_joined_op_lowers[ethos-u]",
    "protect_writes": _WRITES + "a_write_that_the_quantizers_passes_would_lose_is_rewritten_first",
    "fold_norms_into_convs": _NORMS + "norms_that_stock_folds_wrongly",
    "fold_norms_into_linears": _NORMS + "where_stock_is_right_every_stage_is_stocks",
    "fuse_norms_with_convs": _NORMS + "where_stock_is_right_every_stage_is_stocks",
    "hide_layout": _RECORD + "the_widened_ops_come_from_the_state",
    "put_guards_back": _GUARDS,
    "check_writes": _WRITES + "a_lost_write_is_an_error_for_a_buffer_and_a_warning_for_an_input",
    "drop_patterns_that_do_not_fit": "hosting/test_install.py::"
    "test_an_installed_pattern_need_not_fit_every_model",
    "clear_observers_from_writes": _NEVER_WORSE
    + "a_write_that_stock_loses_costs_its_neighbours_nothing",
    "check_that_something_is_quantized": _MICRO + "prepare_says_why_no_layer_is_annotated",
    "insert_observers": _ordinary("dead channels-0-qualcomm-16a8w"),
    "put_counters_back": "backends/test_writes_with_backends.py::"
    "test_a_counter_counts_on_though_arms_passes_lose_its_write",
    "keep_problems_for_the_report": _WRITES + "a_write_in_float_is_a_finding",
    "guard_against_stocks_mode_change": "hosting/test_hooks.py::"
    "test_torchaos_export_utils_keeps_the_settings_of_a_shallow_copy",
    "guard_against_stocks_convert": "hosting/test_hooks.py::"
    "test_a_written_buffer_survives_convert_with_any_observer",
    "record_observers_in_state": _RECORD
    + "other_layers_in_float_are_refused_and_the_error_says_which",
    "drop_guard_against_stocks_convert": _WRITES + "our_convert_leaves_no_trace_of_hiding_a_buffer",
    "read_layout": _ordinary("folded bias-0-ethos-u"),
    "point_annotations_at_own_nodes": _RECORD
    + "a_deep_copy_with_dynamic_quantization_converts_as_its_original",
    "use_trained_scales": _STATE + "convert_keeps_the_scales_of_training",
    "quantize_folded_biases": _ordinary("folded bias-0-ethos-u"),
    "give_each_buffer_one_name": _MICRO + "a_streaming_buffer_lowers_for_cortex_m",
    "fit_scales_to_the_backend": _ordinary("dead channels-0-qualcomm-16a8w"),
    "clamp_saturating_biases": _ordinary("saturating bias-0-cortex-m"),
    "note_which_ops_share_a_scale": "backends/test_methods.py::"
    "test_decode_reads_the_cache_at_the_scale_that_prefill_wrote",
    "fence_float_ops_and_save_subgraphs": _NEVER_WORSE
    + "every_kind_of_op_lowers_to_xnnpack_when_it_is_kept_in_float",
    "restore_subgraphs": _WRITES + "a_write_in_nested_blocks",
    "give_float_ops_their_own_dequantize": "backends/test_keep_float.py::"
    "test_a_conv_in_float_beside_an_output_of_the_delegate_runs",
    "save_scales_with_state": _STATE + "an_export_with_another_batch_size_is_the_same_graph",
    "fold_fused_norms": _ordinary("folded bias-0-ethos-u"),
    "hide_written_buffers": _WRITES + "install_reaches_convert",
    "reveal_written_buffers": _WRITES + "our_convert_leaves_no_trace_of_hiding_a_buffer",
    "drop_unread_tensors": "converting/test_small.py::test_it_is_under_a_third_of_the_float_model",
    "set_dropout_modes": _ordinary("attention after QAT-0-qualcomm-8a8w"),
    "set_norm_modes": _NORMS + "other_dropouts_and_norms_switch_too",
    "drop_unused_modules": _NORMS + "a_change_of_mode_drops_unused_modules_as_stock_does",
}
# These only tell the runner of a model, and change nothing.
WATCHING = {"announce_preparing", "announce_prepared", "announce_converting"}


def _ignore_upper_bounds(patch: pytest.MonkeyPatch) -> None:
    lies_within = clips.lies_within
    patch.setattr(clips, "lies_within", lambda x, bounds: lies_within(x, (bounds[0], math.inf)))


def _never_raise_a_weights_scale(patch: pytest.MonkeyPatch) -> None:
    ways = biases._ways_to_split

    def of_the_input(layer: Any, *arguments: Any) -> Any:
        return ({layer.input: x[layer.input]} for x in ways(layer, *arguments))

    patch.setattr(biases, "_ways_to_split", of_the_input)


def _double_the_folded_biass_scale(patch: pytest.MonkeyPatch) -> None:
    product = folded_biases._product_of_scales
    patch.setattr(folded_biases, "_product_of_scales", lambda x: (product(x)[0] * 2, product(x)[1]))


def _double_the_inputs_scale(patch: pytest.MonkeyPatch) -> None:
    adjust_scales = pipeline.adjust_scales

    def doubled(model: Any) -> Any:
        index = GraphIndex(model)
        calls = [x for x in index.observer_at if index.tensor(x).op == "placeholder"]
        scale, zero = qparams_of(observer := index.observer_at[calls[0]])
        override_qparams(observer, scale * 2, zero)
        return adjust_scales(model)

    patch.setattr(pipeline, "adjust_scales", doubled)


Sabotage = Callable[[pytest.MonkeyPatch], None]
SABOTAGES: dict[Sabotage, str] = {
    _ignore_upper_bounds: _ordinary("clip with a top-0-cortex-m"),
    _never_raise_a_weights_scale: _ordinary("dead channels-0-qualcomm-16a8w"),
    _double_the_folded_biass_scale: _ordinary("folded bias-0-ethos-u"),
    _double_the_inputs_scale: _MATRIX + "the_matrix_holds_prepare_to_stocks_scales",
}


def steps() -> list[str]:
    """Return the names of all steps of ours."""
    found = [step for slot in SLOTS for step in slot.steps if callable(step)]
    return list(dict.fromkeys(step.__name__ for step in found))


def _turning_off(name: str) -> Sabotage:
    def turn_off(patch: pytest.MonkeyPatch) -> None:
        patch.setattr(getattr(pipeline, name), "__code__", (lambda call: None).__code__)

    return turn_off


def _exit_with_status(cases: list[str], sabotage: Sabotage | None) -> None:
    if sabotage:
        sabotage(pytest.MonkeyPatch())
    paths = [str(ROOT / "test" / case) for case in cases]
    with contextlib.redirect_stdout(io.StringIO() if sabotage else sys.stderr):
        status = pytest.main(["-xq", "--disable-warnings", "-p", "no:cacheprovider", *paths])
    importlib.import_module("harness.backends.lowering").stop_worker()
    sys.exit(status)


def _status(cases: list[str], sabotage: Sabotage | None = None) -> int | None:
    """Run the tests in a fork, which has torch imported already and leaves this process whole."""
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=_exit_with_status, args=(cases, sabotage))
    process.start()
    process.join()
    return process.exitcode


def main() -> int:
    trials = {name: (_turning_off(name), case) for name, case in CASES.items()}
    for sabotage, case in SABOTAGES.items():
        trials[sabotage.__name__.lstrip("_")] = sabotage, case
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=trials, default=list(trials), metavar="NAME")
    chosen = parser.parse_args().only
    for module in ("arm.quantizer", "cortex_m.quantizer.quantizer"):
        importlib.import_module(f"executorch.backends.{module}")
    rows = [[name, "NO CASE"] for name in steps() if name not in CASES.keys() | WATCHING]
    if _status(list(dict.fromkeys(trials[name][1] for name in chosen))) != pytest.ExitCode.OK:
        rows.append(["nothing", "A CASE FAILS"])
    for name in chosen:
        sabotage, case = trials[name]
        is_caught = _status([case], sabotage) == pytest.ExitCode.TESTS_FAILED
        rows.append([name, "caught" if is_caught else "MISSED"])
        print(*rows[-1], file=sys.stderr, flush=True)
    print(table(["Turned off or broken", "Result"], rows))
    return 0 if all(result == "caught" for _, result in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
