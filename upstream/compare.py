"""Put the shipped quantizers' random models through stock, the pull request and the package.

python -m upstream.compare [CHECKOUT] [--models N]

The pull request is applied in memory, to the checkout's prepare.py or else to the installed one.
It must give the package's graphs, and stock's wherever stock gives one.
"""

from __future__ import annotations

import argparse
import logging
import sys
import types
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from harness.backends.quantizers import BACKENDS
from harness.judges.fingerprint import describe
from harness.judges.sides import our_prepare, pipeline, stock_prepare
from harness.models.random_models import build, random_steps
from harness.models.small import image
from harness.table import table
from torchao_pt2e_fix import AnnotationError
from torchao_pt2e_fix.compat.names import torchaos_prepare

from .pull_request import PREPARE
from .transplant import new_prepare

QUANTIZERS = ["samsung", "cadence-wakeword", "ethos-u-legacy", "cortex-m"]
FAULTS = ["pull request recursed", "unlike the package", "unlike stock"]
COLUMNS = ["stock recursed", "same as the package", "both refuse", *FAULTS]


def changed_prepare(path: Path = Path(torchaos_prepare.__file__)) -> Any:
    """torchao's `prepare` module with the pull request applied."""
    module = types.ModuleType("changed_prepare")
    exec(new_prepare(path.read_text(encoding="utf-8")), vars(module))
    return module


def _results(name: str, seed: int, sides: dict[str, Any]) -> dict[str, Any]:
    """Each side's fingerprint of the prepared model, or the error that it raised."""
    backend, results = BACKENDS[name], dict[str, Any]()
    inputs = image(0), image(1)
    program = torch.export.export(build(random_steps(seed)), inputs, strict=backend.strict)
    for side, prepare in sides.items():
        try:
            model = program.module(check_guards=False)
            results[side] = describe(pipeline(prepare)(model, backend.quantizer()))
        except (RecursionError, KeyError, ValueError, AssertionError) as error:
            results[side] = error
    return results


def columns_for(stock: Any, changed: Any, ours: Any) -> Iterator[str]:
    """The columns that count a model with these results."""
    if isinstance(stock, RecursionError):
        yield "stock recursed"
    elif not isinstance(stock, Exception) and changed != stock:
        yield "unlike stock"
    if isinstance(changed, RecursionError):
        yield "pull request recursed"
    elif isinstance(changed, Exception) and isinstance(ours, AnnotationError):
        yield "both refuse"
    else:
        yield "same as the package" if changed == ours else "unlike the package"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m upstream.compare", description=__doc__)
    parser.add_argument("checkout", type=Path, nargs="?", help="a clean one")
    parser.add_argument("--models", type=int, default=104, help="for each quantizer")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    changed = changed_prepare(args.checkout / PREPARE) if args.checkout else changed_prepare()
    sides = {"stock": stock_prepare, "changed": changed.prepare, "ours": our_prepare}
    rows, faults = [], []
    for name in QUANTIZERS:
        counts = Counter[str]()
        for seed in tqdm(range(args.models), name, unit="model"):
            columns = list(columns_for(**_results(name, seed, sides)))
            counts.update(columns)
            faults += [f"{name}, seed {seed}: {column}" for column in columns if column in FAULTS]
        rows.append([name, args.models, *(counts[column] for column in COLUMNS)])
    print(table(["Quantizer", "Models", *map(str.capitalize, COLUMNS)], rows), *faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
