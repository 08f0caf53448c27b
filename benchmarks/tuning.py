"""What the fits, `equalize` and `tune` ship, beside what one line with no search gives.

python -m benchmarks.tuning [--models NAME ...] [--only-ranges]

Each score is of the lowered model, on data that neither calibration nor tuning has seen. No NPU
runs: for Ethos-U the score is the TOSA reference model's, and the cycles are Vela's estimate.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import logging
import sys
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from executorch.extension.pybindings import portable_lib
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

from examples.tune import to_pte
from harness.backends.lowering import as_tosa, on_ethos_u
from harness.backends.pattern_cache import patterns_cached
from harness.backends.quantizers import BACKENDS
from harness.table import table
from torchao_pt2e_fix import calibrate, convert_pt2e, fit_ranges, prepare_pt2e, tune
from torchao_pt2e_fix.observing.copying import copy_model
from torchao_pt2e_fix.tuning import Tuned

from . import equalizing
from .files import Row, rows_of
from .machine import machine
from .pretrained import SUBJECTS, Subject

XNNPACK = BACKENDS["xnnpack"]
OF_INT8S_ERROR, OF_PERPLEXITY, OF_COSINE = 0.7, 0.03, 0.01  # how far each score may fall
FITTED, FITTED_WITH_ONE_SCALE, FITTED_AND_TUNED = 0.72, 0.45, 0.55  # of the plain error, at most
MOST_FITTED_SIZE = 1.15  # times int8's, for a fitted and tuned ResNet
MOST_SIZE, MOST_TIME = 1.3, 0.8  # for a tuned ResNet: times int8's size, and float's time
# The least score of static int8 with fitted ranges. Any other model must merely lose nothing.
# The order of the batches alone moves a cosine by up to 0.003.
WITH_FITTED_RANGES = {"minilm": 0.975, "minilm-2-layers": 0.985, "distilbert-sst2": -0.10}
MOST_FITTING_SECONDS, CHANCE = 180, 0.02  # A score may fall by so much of itself on other data.


class Result(NamedTuple):
    rows: dict[str, Row]
    tuned: Tuned
    seconds: float  # of CPU time, for all of `tune`


def _converted(subject: Subject, quantizer: Any, fits: bool = False) -> nn.Module:
    prepared = prepare_pt2e(XNNPACK.export(subject.net, subject.calibration[0]), quantizer)
    batches = subject.calibration
    return convert_pt2e(calibrate(prepared, batches), fit_weights=batches if fits else None)


def _tuned(subject: Subject, quantizer: Any, **settings: Any) -> tuple[float, Tuned]:
    exported = XNNPACK.export(subject.net, subject.calibration[0])
    score, start = subject.score_on(subject.tuning), time.process_time()
    tuned = tune(exported, quantizer, subject.calibration, score=score, **settings)
    print(tuned, file=sys.stderr)
    return time.process_time() - start, tuned


def on_xnnpack(name: str, subject: Subject) -> Result:
    """A convnet starts from static int8, and a transformer from dynamic."""
    lower = partial(to_pte, example_inputs=subject.calibration[0])
    score, quantizer = subject.score_on(subject.tuning), XNNPACK.quantizer(is_per_channel=True)
    files = {"float": lower(subject.net), "int8": lower(_converted(subject, quantizer))}
    if name.startswith("resnet"):
        max_drop = -OF_INT8S_ERROR * score(files["int8"])
        fitted_drop = -0.9 * FITTED_AND_TUNED * score(files["int8"])  # with room for other data
        files["fitted"] = lower(_converted(subject, quantizer, fits=True))
        settings = {"max_drop": fitted_drop, "lower": lower, "fit_weights": True}
        files["fitted and tuned"] = _tuned(subject, quantizer, **settings)[1].lowered
        for variant in ("one scale", "one scale, fitted") if name.startswith("resnet18") else ():
            files[variant] = lower(_converted(subject, XNNPACK.quantizer(), "fitted" in variant))
    else:
        quantizer = XNNPACK.quantizer(is_per_channel=True, is_dynamic=True)
        files["dynamic"] = lower(_converted(subject, quantizer))
        max_drop = OF_COSINE if name == "minilm" else -OF_PERPLEXITY * score(subject.net)
    seconds, tuned = _tuned(subject, quantizer, max_drop=max_drop, lower=lower)
    files["tuned"] = tuned.lowered
    return Result(rows_of(subject, files), tuned, seconds)


def in_4_bits(subject: Subject) -> Result:
    """Dynamic int8 inputs with 4-bit weights: by channel, or in groups of 32 with `quantize_`."""
    lower = partial(to_pte, example_inputs=subject.calibration[0])
    four = XNNPACK.quantizer(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7)
    eight = XNNPACK.quantizer(is_per_channel=True, is_dynamic=True)
    grouped = copy.deepcopy(subject.net)
    quantize_(grouped, Int8DynamicActivationIntxWeightConfig(vars(torch)["int4"], PerGroup(32)))
    files = {"float": lower(subject.net), "groups of 32": lower(grouped)}
    files["4 bits"] = lower(_converted(subject, four))
    files["fitted"] = lower(_converted(subject, four, fits=True))
    max_drop = -subject.score_on(subject.tuning)(files["groups of 32"])
    settings = {"wide": eight, "lower": lower, "fit_weights": True, "max_trials": 8}
    seconds, tuned = _tuned(subject, four, max_drop=max_drop, **settings)
    return Result(rows_of(subject, files | {"fitted and tuned": tuned.lowered}), tuned, seconds)


def on_ethos(subject: Subject) -> Result:
    example, last_score = subject.calibration[0], subject.score_on(subject.unseen)
    narrow, wide = (BACKENDS[name].quantizer for name in ("ethos-u", "ethos-u-16a8w"))
    lower = partial(as_tosa, inputs=example)
    seconds, tuned = _tuned(
        subject, narrow(), max_drop=OF_COSINE, wide=wide(), lower=lower, widen_io=True
    )
    models = {"int8": _converted(subject, narrow()), "all 16 bits": _converted(subject, wide())}
    models["all 16 bits, fitted"] = _converted(subject, wide(), fits=True)
    rows = {}
    for variant, model in (models | {"tuned": tuned.model}).items():
        compiled = on_ethos_u(model, example)
        print(variant, compiled, file=sys.stderr)
        in_integers = tuned.lowered if variant == "tuned" else lower(model)
        rows[variant] = Row(last_score(in_integers), compiled.size, compiled.cycles / 1e6)
    return Result(rows, tuned, seconds)


def with_fitted_ranges(name: str, subject: Subject) -> tuple[list[object], list[str]]:
    """Static int8 before and after `fit_ranges`. Returns a row of the table, and what it misses."""
    backend = BACKENDS["ethos-u" if name == "minilm-2-layers" else "xnnpack-by-channel"]
    example, score = subject.calibration[0], subject.score_on(subject.unseen)
    prepared = prepare_pt2e(backend.export(subject.net, example), backend.quantizer())
    plain = convert_pt2e(copy_model(calibrate(prepared, subject.calibration)))
    start = time.process_time()
    fit_ranges(prepared, [*subject.calibration, *subject.tuning])
    seconds, models = time.process_time() - start, (plain, convert_pt2e(prepared))
    if name == "minilm-2-layers":
        before, after = (score(as_tosa(model, example)) for model in models)
        costs = [on_ethos_u(model, example).cycles for model in models]
    else:
        files = [to_pte(model, example) for model in models]
        (before, after), costs = map(score, files), [len(file.buffer) for file in files]
    least = WITH_FITTED_RANGES.get(name, before - CHANCE * abs(before))
    checks = {
        f"it scores {after:.4g}, for {least:.4g}": after >= least,
        f"its bytes or cycles go from {costs[0]} to {costs[1]}": costs[1] <= costs[0] * 1.01,
        f"it takes {seconds:.0f} s": seconds <= MOST_FITTING_SECONDS,
    }
    row = [name, f"{abs(before):.4g}", f"{abs(after):.4g}", *costs, f"{seconds:.0f}"]
    return row, [f"with fitted ranges, {miss}" for miss, is_met in checks.items() if not is_met]


def _missed_by_fitting(name: str, rows: Mapping[str, Row]) -> Iterator[str]:
    limits = [("fitted and tuned", "int8", FITTED_AND_TUNED, MOST_FITTED_SIZE)]
    if name.startswith("resnet18"):
        limits += [
            ("fitted", "int8", FITTED, 1),
            ("one scale, fitted", "one scale", FITTED_WITH_ONE_SCALE, 1),
        ]
    for variant, other, most_error, most_size in (x for x in limits if {x[0], x[1]} <= rows.keys()):
        error, size = (rows[variant][at] / rows[other][at] for at in range(2))
        if error > most_error or size > most_size:
            yield f"{variant} has {error:.2f} of the error of {other}, at {size:.2f} times the size"


def missed_targets(name: str, result: Result) -> Iterator[str]:
    yield from _missed_by_fitting(name, result.rows)
    if "tuned" not in result.rows:
        return
    rows = {k: x for k, x in result.rows.items() if "fitted" not in k}
    tuned = rows["tuned"]
    if not result.tuned.reached:
        yield "it does not reach its score"
    yield from (
        f"{variant} beats it on all three" for variant in rows if rows[variant].beats(tuned)
    )
    if name.startswith("resnet") and tuned.size > MOST_SIZE * rows["int8"].size:
        yield f"it has over {MOST_SIZE} times int8's size"
    # On a CPU with no int8 dot product, plain int8 is hardly faster than float.
    most_time = MOST_TIME if rows["int8"].time <= MOST_TIME else 1
    if name.startswith("resnet") and tuned.time > most_time:
        yield f"it takes over {most_time} of float's time"


def _cells(name: str, result: Result) -> Iterator[list[object]]:
    for variant, row in result.rows.items():
        search = f"{len(result.tuned.trials)} in {result.seconds:.0f} s"
        yield [name, variant, *row.cells(), search if variant == [*result.rows][-1] else ""]


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    models = [*SUBJECTS, *equalizing.CASES]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--only-ranges", action="store_true", help="leave out all but fit_ranges")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    portable_lib._unsafe_reset_threadpool(1)
    cells, misses = list[list[object]](), list[str]()
    of_ranges = []
    for name in filter(SUBJECTS.__contains__, args.models):
        with contextlib.redirect_stdout(sys.stderr):  # Vela prints.
            subject = SUBJECTS[name]()
            if name not in ("distilgpt2", "smollm2"):  # Static int8 ruins these in any case.
                row, missed = with_fitted_ranges(name, subject)
                print("With fitted ranges:", *row, flush=True)
                of_ranges.append(row)
                misses += (f"{name}: {miss}" for miss in missed)
            if args.only_ranges:
                continue
            others = {"minilm-2-layers": on_ethos, "distilbert-sst2": in_4_bits}
            result = others.get(name, partial(on_xnnpack, name))(subject)
            print(*_cells(name, result), sep="\n", flush=True)
        cells += _cells(name, result)
        misses += (f"{name}: {miss}" for miss in missed_targets(name, result))
        del result
    for name in filter(equalizing.CASES.__contains__, [] if args.only_ranges else args.models):
        with contextlib.redirect_stdout(sys.stderr), patterns_cached():
            rows, missed = equalizing.CASES[name]()
            for variant, figures in rows.items():
                cells.append([name, variant, *figures.cells(), ""])
                print(*cells[-1], flush=True)
        misses += (f"{name}: {miss}" for miss in missed)
    header = ["Model", "Variant", "Score", "MB", "Time ÷ float's, or M cycles", "Trials"]
    of_fits = ["Model", "Calibrated", "Fitted ranges", "Bytes or cycles", "Once fitted", "Seconds"]
    tables = [table(of_fits, of_ranges), *([table(header, cells)] if cells else [])]
    print(machine(), *tables, *misses, sep="\n\n")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
