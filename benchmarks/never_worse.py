"""Hold ours to stock and to the last release, and `calibrate` to a plain loop.

python -m benchmarks.never_worse [--parts PART ...] [--programs N] [--first SEED] [--keep DIR]

`programs` are random ones with writes and norms, taken down to the .pte or through Vela.
`ordinary` are the kinds of model in harness/judges/ordinary.py. `softmaxes` have data at
any offset and scale, and `architectures` are tiny models from transformers. `convnets` are random
ones, whose figure after lowering is held to their figure in Python.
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
from harness.judges import against_a_loop
from harness.judges.against_a_loop import Subject
from harness.judges.against_stock import Case, Result, Verdict, attempt, faults_against, judge
from harness.judges.last_release import LAST_RELEASE, release_at
from harness.judges.ordinary import KINDS, attempt_ordinary
from harness.judges.sides import FLOWS, OURS, STOCK
from harness.models import random_convnets
from harness.models.architectures import ARCHITECTURES
from harness.table import table

from .machine import machine

HEADER = ["Quantizer", "Flow", "Programs", "Stock ran", "Right parts", "Lowered", "Paid", "Faults"]
LOOP_HEADER = ["Quantizer", "Models", "Stock ran", "Ours ran", "Over 1 dB better"]
LOOP_HEADER += ["Least gain (dB)", "Median gain (dB)", "Faults"]
PARTS = ["ordinary", "programs", "softmaxes", "architectures", "convnets"]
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
        (1, x.stock_ran, x.parts, x.lowered, x.pays_for_a_write, bool(x.faults)) for x in verdicts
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


def check_ordinary(most: int | None, release: Callable[..., Result]) -> int:
    """Likewise. `most` limits the variants of each kind."""
    rows = []
    for kind, (_, names, variants) in KINDS.items():
        names, faulty, stock_ran = [x for x in names if BACKENDS[x].is_available], 0, 0
        cases = list(itertools.product(range(variants)[:most], names))
        for seed, name in tqdm(cases, kind, disable=None):
            with contextlib.redirect_stdout(io.StringIO()):
                stock, ours = (attempt_ordinary(kind, seed, name, x) for x in (STOCK, OURS))
            faults = faults_against("stock", stock, ours)
            faults += faults_against(
                "the last release", release(attempt_ordinary, kind, seed, name), ours
            )
            for fault in faults:
                print(f"{kind} {seed}, with {name}: {fault}", flush=True)
            faulty, stock_ran = faulty + bool(faults), stock_ran + (not stock.error)
        rows.append((kind, len(cases), stock_ran, faulty))
    print(table(["Kind", "Models", "Stock ran", "Faults"], rows), end="\n\n", flush=True)
    return sum(row[-1] for row in rows)


def _lost_in_lowering(seed: int, name: str, side: str) -> float:
    """In dB. A model that cannot be lowered has lost all, and its error is printed."""
    net = random_convnets.random_convnet(seed)
    try:
        in_python, in_integers = random_convnets.in_python_and_in_integers(net, name, FLOWS[side])
    except Exception as error:
        print(f"Convnet {seed}, with {name} and {side}: {error!r:.200}", flush=True)
        return math.inf
    return in_python - in_integers


def check_convnets(seeds: range) -> int:
    """Likewise. The seeds take turns between the quantizers. Ours must lose nothing, and may fail
    to lower only where stock's fails too, or is ruined."""
    losses, faults, margin = defaultdict(list), 0, random_convnets.MARGIN
    for seed in tqdm(seeds, disable=None):
        name = SATURATING[seed % len(SATURATING)]
        stock, ours = (_lost_in_lowering(seed, name, side) for side in ("stock", "ours"))
        losses[name, "stock"].append(stock)
        losses[name, "ours"].append(ours)
        if not (ours <= margin or (ours == math.inf and stock > margin)):
            faults += 1
            print(f"Convnet {seed}: it loses {ours:.1f} dB, and {stock:.1f} with stock", flush=True)
    rows = []
    for key, each in losses.items():
        lowered = [x for x in each if x != math.inf]
        ruined = sum(not x <= margin for x in lowered)
        rows.append([*key, len(each), len(lowered), ruined, f"{max(lowered, default=0):.1f}"])
    header = ["Quantizer", "Side", "Models", "Lowered", "Over 3 dB lost", "Most dB lost"]
    print(table(header, rows), end="\n\n", flush=True)
    return faults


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
    parser.add_argument("--architectures", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    parser.add_argument(
        "--quantizers",
        nargs="+",
        choices=BACKENDS,
        default=against_a_loop.QUANTIZERS,
        help="to calibrate with",
    )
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
            faults += check_ordinary(args.variants, release)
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
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
