"""Hold ours to stock on random programs, with shipped quantizers at int8, down to the .pte.

python -m benchmarks.never_worse [--programs N] [--first SEED] [--keep DIR]
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import io
import json
import logging
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

from tqdm import tqdm

from harness.against_stock import Case, Result, Verdict, attempt, judge
from harness.pattern_cache import patterns_cached
from harness.sides import OURS, STOCK
from harness.table import table

from .machine import machine

HEADER = ["Quantizer", "Flow", "Programs", "Stock ran", "Right parts", "Lowered", "Paid", "Faults"]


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


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.never_worse", description=__doc__)
    parser.add_argument("--programs", type=int, default=1200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--keep", type=Path, help="keeps stock's results for the next run")
    args = parser.parse_args()
    gc.freeze()  # Otherwise each full collection goes through all of torch.
    logging.disable(logging.CRITICAL)
    print(machine(), end="\n\n")
    verdicts = defaultdict(list)
    with patterns_cached():
        for seed in tqdm(range(args.first, args.first + args.programs), disable=None):
            case = Case.of(seed)
            with contextlib.redirect_stdout(io.StringIO()):  # Qualcomm's quantizer prints.
                verdict = judge(case, OURS, partial(_stock, args.keep, seed))
            verdicts[case.backend, "QAT" if case.is_qat else "PTQ"].append(verdict)
            for fault in verdict.faults:
                print(f"Seed {seed}: {fault}", flush=True)
    everything = [verdict for each in verdicts.values() for verdict in each]
    rows = [[*setting, *_counts(each)] for setting, each in verdicts.items()]
    print(table(HEADER, [*rows, ["Total", "", *_counts(everything)]]))
    return 1 if any(verdict.faults for verdict in everything) else 0


if __name__ == "__main__":
    sys.exit(main())
