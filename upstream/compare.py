"""Put the shipped quantizers' random models through stock, the pull request and the package.

python -m upstream.compare [CHECKOUT] [--models N]

The pull request is applied in memory, to the checkout's prepare.py or else to the installed one.
"""

from __future__ import annotations

import argparse
import logging
import sys
import types
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from harness.fingerprint import describe
from harness.models import image
from harness.quantizers import BACKENDS
from harness.random_models import build, random_steps
from harness.sides import PREPARE, pipeline
from harness.table import table
from torchao_pt2e_fix import _compat

from .pull_request import PREPARE as PREPARE_FILE
from .transplant import new_prepare

QUANTIZERS = ["samsung", "cadence-wakeword", "ethos-u-legacy", "cortex-m"]
COLUMNS = [
    "stock recursed",
    "pull request recursed",
    "same as the package",
    "both refuse",
    "unlike",
]


def changed_prepare(path: Path = Path(_compat.stock.__file__)) -> Any:
    """torchao's `prepare` module with the pull request applied."""
    module = types.ModuleType("changed_prepare")
    exec(new_prepare(path.read_text(encoding="utf-8")), vars(module))
    return module


def _compare(name: str, seed: int, sides: dict[str, Any]) -> list[str]:
    backend, results = BACKENDS[name], dict[str, Any]()
    inputs = image(0), image(1)
    program = torch.export.export(build(random_steps(seed)), inputs, strict=backend.strict)
    for side, prepare in sides.items():
        try:
            model = program.module(check_guards=False)
            results[side] = describe(pipeline(prepare)(model, backend.quantizer()))
        except (RecursionError, KeyError, ValueError, AssertionError) as error:
            results[side] = "recursed" if isinstance(error, RecursionError) else "refused"
    counts = [f"{side} recursed" for side, result in results.items() if result == "recursed"]
    if results["pull request"] != results["ours"]:
        return [*counts, "unlike"]
    return [*counts, "both refuse" if results["ours"] == "refused" else "same as the package"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m upstream.compare", description=__doc__)
    parser.add_argument("checkout", type=Path, nargs="?", help="a clean one")
    parser.add_argument("--models", type=int, default=104, help="for each quantizer")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    changed = changed_prepare(args.checkout / PREPARE_FILE) if args.checkout else changed_prepare()
    sides, rows = {**PREPARE, "pull request": changed.prepare}, []
    for name in QUANTIZERS:
        seeds = tqdm(range(args.models), name, unit="model")
        counts = Counter(column for seed in seeds for column in _compare(name, seed, sides))
        rows.append([name, args.models, *(counts[column] for column in COLUMNS)])
    print(table(["Quantizer", "Models", *map(str.capitalize, COLUMNS)], rows))
    return 1 if any(row[3] or row[-1] for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
