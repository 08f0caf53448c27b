"""Hold ours to stock and to the last release, and `calibrate` to a plain loop.

python -m benchmarks.never_worse [--parts PART ...] [--programs N] [--first SEED] [--keep DIR]

`programs` are random ones with writes and norms, taken down to the .pte or through Vela.
`ordinary` are the kinds of model in harness/judges/ordinary.py. `softmaxes` have data at
any offset and scale, and `architectures` are tiny models from transformers. `convnets` are random
ones, whose figure after lowering is held to their figure in Python. `times` are those of `prepare`.
`fits` tries both fits on sorted, clustered, repeated and rare data.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import io
import itertools
import json
import logging
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tqdm import tqdm

from harness.backends.pattern_cache import patterns_cached
from harness.backends.quantizers import BACKENDS
from harness.judges import against_a_loop, fits, prepare_time
from harness.judges.against_a_loop import Subject
from harness.judges.against_stock import Case, Result, Verdict, attempt, judge
from harness.judges.in_integers import MARGIN, Figures, figures_of
from harness.judges.last_release import LAST_RELEASE, release_at
from harness.judges.ordinary import KINDS, attempt_ordinary, ordinary_faults
from harness.judges.sides import OURS, STOCK
from harness.models.architectures import ARCHITECTURES
from harness.models.random_convnets import random_convnet
from harness.table import table

from .machine import machine

HEADER = ["Quantizer", "Flow", "Programs", "Stock ran", "Ours ran", "Right parts", "Lowered"]
HEADER += ["Paid", "Faults"]
LOOP_HEADER = ["Quantizer", "Models", "Stock ran", "Ours ran", "Over 1 dB better"]
LOOP_HEADER += ["Least gain (dB)", "Median gain (dB)", "Faults"]
PARTS = ["ordinary", "programs", "softmaxes", "architectures", "convnets", "fits", "times"]
SATURATING = ["ethos-u", "ethos-u-legacy", "cortex-m", "cadence-fused"]  # They delete clips.
# By seed, how the fault begins. docs/benchmarks.md explains them.
KNOWN_FAULTS = {
    579: 'its lowering fails with RuntimeError("A delegate input is not used',
    1189: "its lowering fails with RuntimeError",
}


def _stock(folder: Path | None, seed: int, case: Case) -> Result:
    if folder is None:
        return attempt(case, STOCK)
    path = folder / f"{seed}-{case.lowers}-{case.in_place}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dataclasses.asdict(attempt(case, STOCK))))
    return Result(**json.loads(path.read_text()))


def _counts(verdicts: list[Verdict]) -> list[int]:
    rows = [
        (1, x.stock_ran, x.ours_ran, x.parts, x.lowered, x.pays_for_a_write, bool(x.faults))
        for x in verdicts
    ]
    return list(map(sum, zip(*rows, strict=True)))


def is_known(seed: int, fault: str) -> bool:
    return seed in KNOWN_FAULTS and fault.startswith(KNOWN_FAULTS[seed])


def check_programs(seeds: range, keep: Path | None, release: Callable[..., Result]) -> int:
    """Prints a table, and returns the number of faults that are not known."""
    verdicts, new_faults = defaultdict(list), 0
    for seed in tqdm(seeds, disable=None):
        case = Case.of(seed)
        with contextlib.redirect_stdout(io.StringIO()):  # Qualcomm's quantizer prints.
            verdict = judge(case, OURS, partial(_stock, keep, seed), partial(release, attempt))
        verdicts[case.backend, "QAT" if case.is_qat else "PTQ"].append(verdict)
        for fault in verdict.faults:
            new_faults += not is_known(seed, fault)
            print(f"Seed {seed}{' (known)' * is_known(seed, fault)}: {fault}", flush=True)
    everything = [verdict for each in verdicts.values() for verdict in each]
    rows = [[*setting, *_counts(each)] for setting, each in verdicts.items()]
    print(table(HEADER, [*rows, ["Total", "", *_counts(everything)]]), end="\n\n", flush=True)
    return new_faults


def check_ordinary(kinds: list[str], most: int | None, release: Callable[..., Result]) -> int:
    """Likewise. `most` limits the variants of each kind."""
    rows = []
    for kind in kinds:
        _, names, variants, _ = KINDS[kind]
        names, faulty, stock_ran = [x for x in names if BACKENDS[x].is_available], 0, 0
        cases = list(itertools.product(range(variants)[:most], names))
        for seed, name in tqdm(cases, kind, disable=None):
            with contextlib.redirect_stdout(io.StringIO()):
                stock, ours = (attempt_ordinary(kind, seed, name, x) for x in (STOCK, OURS))
            others = {
                "stock": stock,
                "the last release": release(attempt_ordinary, kind, seed, name),
            }
            faults = ordinary_faults(kind, ours, others)
            for fault in faults:
                print(f"{kind} {seed}, with {name}: {fault}", flush=True)
            faulty, stock_ran = faulty + bool(faults), stock_ran + (not stock.error)
        rows.append((kind, len(cases), stock_ran, faulty))
    print(table(["Kind", "Models", "Stock ran", "Faults"], rows), end="\n\n", flush=True)
    return sum(row[-1] for row in rows)


def _convnet_fault(stock: Figures, ours: Figures) -> str:
    """Ours must lose nothing, and may fail to lower only where stock's fails too, or is ruined."""
    if ours.quantized < stock.quantized:
        return f"it quantizes {ours.quantized} operands, and stock {stock.quantized}"
    if ours.lowering_error:
        return f"its lowering fails with {ours.lowering_error}" if stock.lost <= MARGIN else ""
    return "" if ours.lost <= MARGIN else f"it loses {ours.lost:.1f} dB, and stock {stock.lost:.1f}"


def check_convnets(seeds: range) -> int:
    """Likewise. The seeds take turns between the quantizers."""
    results, faults = defaultdict(list), 0
    for seed in tqdm(seeds, disable=None):
        name, net = SATURATING[seed % len(SATURATING)], random_convnet(seed)
        try:
            stock = figures_of(net, name, STOCK)
        except RecursionError as error:
            stock = Figures(0, -math.inf, 0, repr(error))
        try:
            ours = figures_of(net, name, OURS)
        except Exception as error:
            fault = f"prepare or convert fails with {error!r:.200}"
        else:
            fault = _convnet_fault(stock, ours)
            results[name, "stock"].append(stock)
            results[name, "ours"].append(ours)
        if fault:
            faults += 1
            print(f"Convnet {seed}, with {name}: {fault}", flush=True)
    rows = []
    for key, each in results.items():
        lost = [x.lost for x in each if not x.lowering_error]
        ruined = sum(not x <= MARGIN for x in lost)
        rows.append([*key, len(each), len(lost), ruined, f"{max(lost, default=0):.1f}"])
    header = ["Quantizer", "Side", "Models", "Lowered", "Over 3 dB lost", "Most dB lost"]
    print(table(header, rows), end="\n\n", flush=True)
    return faults


def check_fits(seeds: range) -> int:
    """Likewise. No fit may lose on fresh data, and nine in ten of the clear gains must be kept."""
    rows, faults, worth, missed = [], 0, 0, 0
    for kind in fits.DATA:
        gains = [fits.gains_on(kind, seed) for seed in tqdm(seeds, kind, disable=None)]
        for seed, each in zip(seeds, gains, strict=True):
            if min(each.ranges, each.weights) < -fits.MOST_LOSS:
                faults += 1
                print(f"Fits on {kind} data, seed {seed}: {each}", flush=True)
        found = sum(each.is_worth_keeping for each in gains)
        not_kept = sum(each.was_missed for each in gains)
        worth += found
        missed += not_kept
        of_ranges = [each.ranges for each in gains]
        of_weights = [each.weights for each in gains]
        spans = [f"{min(x):.1f} to {max(x):.1f}" for x in (of_ranges, of_weights)]
        rows.append([kind, len(gains), *spans, found, found - not_kept])
    header = ["Data", "Models", "fit_ranges (dB)", "fit_weights (dB)", "Found 3 dB", "Kept"]
    print(table(header, rows), end="\n\n", flush=True)
    return faults + (missed > worth / 10)


def check_times(release: Callable[..., float]) -> int:
    """Likewise."""
    rows = []
    for case in itertools.product(prepare_time.WORKLOADS, prepare_time.QUANTIZERS):
        stock, ours = (prepare_time.seconds_to_prepare(*case, flow) for flow in (STOCK, OURS))
        released = release(prepare_time.seconds_to_prepare, *case)
        verdict = "too slow" if prepare_time.is_too_slow(ours, [stock, released]) else ""
        rows.append([*case, *(f"{x:.2f}" for x in (stock, released, ours)), verdict])
    header = ["Model", "Quantizer", "Stock (s)", "Last release (s)", "Ours (s)", "Fault"]
    print(table(header, rows), end="\n\n", flush=True)
    return sum(bool(row[-1]) for row in rows)


def check_calibration(subjects: Iterator[Subject], quantizers: list[str]) -> int:
    """Likewise. A gain counts where the loop has over 0 dB."""
    outcomes = defaultdict(list)
    for subject in tqdm(subjects, disable=None):
        for backend in quantizers:
            with contextlib.redirect_stdout(io.StringIO()):
                outcomes[backend].append(outcome := against_a_loop.compare(subject, backend))
            print(subject.name, backend, *outcome, sep=" | ", file=sys.stderr, flush=True)
            if outcome.fault:
                print(f"{subject.name}, with {backend}: {outcome.fault}", flush=True)
    rows = []
    for backend, each in outcomes.items():
        both = [(x.loop, x.ours) for x in each if x.loop is not None and x.ours is not None]
        gains = [0 if ours == loop else ours - loop for loop, ours in both if loop > 0] or [0]
        ran = [sum(x[side] is not None for x in each) for side in (0, 1)]
        better = sum(ours > loop + against_a_loop.MARGIN for loop, ours in both)
        figures = [f"{min(gains):.1f}", f"{statistics.median(gains):.1f}"]
        rows.append([backend, len(each), *ran, better, *figures, sum(bool(x.fault) for x in each)])
    print(table(LOOP_HEADER, rows), end="\n\n", flush=True)
    return sum(bool(x.fault) for x in itertools.chain(*outcomes.values()))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.never_worse", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--programs", type=int, default=1200)
    parser.add_argument("--softmaxes", type=int, default=60)
    parser.add_argument("--convnets", type=int, default=60)
    parser.add_argument("--fits", type=int, default=20, help="models for each kind of data")
    parser.add_argument("--architectures", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    parser.add_argument(
        "--quantizers",
        nargs="+",
        choices=BACKENDS,
        default=against_a_loop.QUANTIZERS,
        help="to calibrate with",
    )
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--variants", type=int, help="at most so many of each ordinary kind")
    parser.add_argument("--release", default=LAST_RELEASE, help="the commit to compare with")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--keep", type=Path, help="keeps stock's results on the programs")
    args = parser.parse_args()
    gc.freeze()  # Otherwise each full collection goes through all of torch.
    logging.disable(logging.CRITICAL)
    print(machine(), end="\n\n")
    faults = 0
    with patterns_cached(), release_at(args.release) as release:
        if "ordinary" in args.parts:
            faults += check_ordinary(args.kinds, args.variants, release)
        if "programs" in args.parts:
            faults += check_programs(
                range(args.first, args.first + args.programs), args.keep, release
            )
        if "softmaxes" in args.parts:
            seeds = range(args.first, args.first + args.softmaxes)
            faults += check_calibration(map(against_a_loop.random_softmax, seeds), args.quantizers)
        if "architectures" in args.parts:
            subjects = map(against_a_loop.architecture, args.architectures)
            faults += check_calibration(subjects, args.quantizers)
        if "convnets" in args.parts:
            faults += check_convnets(range(args.first, args.first + args.convnets))
        if "fits" in args.parts:
            faults += check_fits(range(args.first, args.first + args.fits))
        if "times" in args.parts:
            faults += check_times(release)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
