"""Put seeded random models through the shipped quantizers, with stock's `prepare` and ours.

python -m benchmarks.robustness [--quick] [--models N] [--quantizers NAME ...] [--json FILE]
"""

from __future__ import annotations

import argparse
import json
import logging
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e
from tqdm import tqdm

from harness.fingerprint import describe
from harness.models import image
from harness.quantizers import BACKENDS
from harness.random_models import Step, build, random_steps, shrink
from harness.sides import PREPARE, pipeline, warning_kinds
from harness.table import table
from torchao_pt2e_fix import AnnotationError

from .machine import machine

OUTCOMES = ["ran", "clear error", "crash", "failed elsewhere"]
# The warnings that announce a difference from stock which docs/differences.md lists.
CORRECTIONS = {"derived-split", "written-state", "axis-corrected", "output-ignored", "edge-ignored"}
SLOW = {"xnnpack": 40, "coreml": 1}  # Their annotation takes seconds or more.


class Attempt(NamedTuple):
    outcome: str
    detail: str = ""
    graph: dict[str, Any] | None = None


def _attempt(side: str, name: str, program: Any, inputs: tuple[Any, ...]) -> Attempt:
    graph, in_prepare = None, False

    def prepare(*args: Any, **kwargs: Any) -> Any:
        nonlocal graph, in_prepare
        in_prepare = True
        prepared = PREPARE[side](*args, **kwargs)
        in_prepare, graph = False, describe(prepared)
        return prepared

    try:
        model = pipeline(prepare)(program.module(check_guards=False), BACKENDS[name].quantizer())
        model(*inputs)
        convert_pt2e(model)(*inputs)
    except Exception as error:
        outcome = "clear error" if isinstance(error, AnnotationError) else "crash"
        detail = f"{type(error).__name__}: {error}"[:300]
        return Attempt(outcome if in_prepare else "failed elsewhere", detail, graph)
    return Attempt("ran", graph=graph)


def trial(name: str, steps: list[Step]) -> dict[str, Any]:
    """Both sides' outcomes on one model, and whether they show a fault of ours."""
    inputs = image(0), image(1)
    program = torch.export.export(build(steps), inputs, strict=BACKENDS[name].strict)
    with warning_kinds() as kinds:
        stock, ours = (_attempt(side, name, program, inputs) for side in PREPARE)
    unlike = stock.graph is not None and stock.graph != ours.graph
    worse = stock.outcome == "ran" and ours.outcome != "ran"
    return {
        "stock": stock.outcome,
        "ours": ours.outcome,
        "details": [stock.detail, ours.detail],
        "warnings": kinds,
        "unlike": unlike,
        "fault": ours.outcome == "crash" or worse or (unlike and not CORRECTIONS & set(kinds)),
    }


def _row(name: str, trials: list[dict[str, Any]]) -> list[Any]:
    stock, ours = (Counter(result[side] for result in trials) for side in PREPARE)
    counts = [f"{stock[outcome]} / {ours[outcome]}" for outcome in OUTCOMES]
    return [name, len(trials), *counts, sum(result["unlike"] for result in trials)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robustness", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="2 models each, and no slow quantizer")
    parser.add_argument("--models", type=int, help=f"for each quantizer (default 300, but {SLOW})")
    parser.add_argument("--quantizers", nargs="+", choices=list(BACKENDS))
    parser.add_argument("--json", type=Path, default=Path("build/robustness.json"))
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    args.json.parent.mkdir(parents=True, exist_ok=True)
    names = args.quantizers or [name for name in BACKENDS if not (args.quick and name in SLOW)]
    counts = {name: args.models or (2 if args.quick else SLOW.get(name, 300)) for name in names}
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    faults = []
    for name, seed in tqdm([(n, seed) for n in names for seed in range(counts[n])], unit="model"):
        results[name].append({"seed": seed, **trial(name, random_steps(seed))})
        if results[name][-1]["fault"]:
            steps = shrink(random_steps(seed), lambda s, n=name: trial(n, s)["fault"])  # type: ignore[misc]
            faults.append(f"Fault with {name}, seed {seed}, shrunk to {steps}")
        args.json.write_text(json.dumps({"machine": machine(), "results": results}))
    header = ["Quantizer", "Models", *map(str.capitalize, OUTCOMES), "Unlike stock"]
    print(f"{machine()}\n\nEach pair is stock / ours.\n")
    print(table(header, [_row(*item) for item in results.items()]), *faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
