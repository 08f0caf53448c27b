"""Put seeded random models through stock and ours, and hold them to stock or to the float model.

python -m benchmarks.robustness [--quick] [--parts NAME ...] [--models N] [--quantizers NAME ...]
"""

from __future__ import annotations

import argparse
import gc
import json
import logging
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from harness.backends.lowering import lowering_for
from harness.backends.pattern_cache import patterns_cached
from harness.backends.quantizers import BACKENDS
from harness.judges.fingerprint import describe
from harness.judges.sides import FLOWS, MIXED, OURS, STOCK, Flow, snr, warning_kinds
from harness.models import random_norms, random_writes
from harness.models.random_models import Step, build, random_steps, shrink
from harness.models.small import image
from harness.table import table
from torchao_pt2e_fix import AnnotationError

from .machine import machine

OUTCOMES = ["ran", "clear error", "crash", "failed elsewhere"]
VERDICTS = ["right", "warned", "wrong", "crash"]
# The warnings that announce a difference from stock which docs/differences.md lists.
CORRECTIONS = {"derived-split", "written-state", "axis-corrected", "output-ignored", "edge-ignored"}
MODELS = 100
SLOW = {"coreml"}  # Its annotation takes many seconds.
JUDGED = {"stock": STOCK, "ours": OURS, "ours, then torchao's convert": MIXED}
# Against the float model: what judges one seed, and how many seeds each flow in JUDGED gets.
# torchao's convert takes over 20 seconds for any model that has a norm left.
AGAINST_FLOAT: dict[str, tuple[Callable[[int, dict[str, Flow]], dict[str, str]], list[int]]] = {
    "writes": (random_writes.outcomes, [5000, 5000, 1000]),
    "norms": (partial(random_norms.outcomes, is_qat=False), [12, 100, 1]),
    "norms-qat": (partial(random_norms.outcomes, is_qat=True), [4, 100, 1]),
}


class Attempt(NamedTuple):
    outcome: str
    detail: str = ""
    graph: dict[str, Any] | None = None
    outputs: list[bytes] | None = None
    converted: Any = None


def _attempt(flow: Flow, name: str, program: Any, inputs: tuple[Any, ...]) -> Attempt:
    backend, graph = BACKENDS[name], None
    try:
        model = flow.prepare(
            program.module(check_guards=False), backend.quantizer(), backend.is_qat
        )
        graph = describe(model)
        model(*inputs)
        outputs = (model := flow.convert(model))(*inputs)
    except Exception as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        in_prepare = any(Path(file).name == "prepare.py" for file in files)
        outcome = "clear error" if isinstance(error, AnnotationError) else "crash"
        detail = f"{type(error).__name__}: {error}"[:300]
        return Attempt(outcome if in_prepare else "failed elsewhere", detail, graph)
    return Attempt(
        "ran", "", graph, [output.detach().numpy().tobytes() for output in outputs], model
    )


def _works_on_its_backend(name: str, converted: Any, inputs: tuple[Any, ...]) -> bool:
    """Whether the backend's own passes leave its results about as they are in Python."""
    if not (lower := lowering_for(name)):
        return True
    sides = converted, lower(converted, inputs)
    expected, given = (torch.cat([x.flatten() for x in side(*inputs)]) for side in sides)
    return not snr(expected, given) < 20


def trial(name: str, steps: list[Step]) -> dict[str, Any]:
    """Both sides' outcomes on one model, and whether they show a fault of ours."""
    backend, inputs = BACKENDS[name], (image(0), image(1))
    program = torch.export.export(build(steps, backend.embeds), inputs, strict=backend.strict)
    with warning_kinds() as kinds:
        stock, ours = (_attempt(flow, name, program, inputs) for flow in FLOWS.values())
    unlike = stock.graph is not None and stock.graph != ours.graph
    other_bits = stock.outputs is not None and stock.outputs != ours.outputs
    worse = stock.outcome == "ran" and ours.outcome != "ran"
    unlisted = (unlike or other_bits) and not CORRECTIONS & set(kinds)
    is_fixed = stock.outcome == "crash" and ours.outcome == "ran"
    worse |= stock.outcome == "crash" and not (
        is_fixed and _works_on_its_backend(name, ours.converted, inputs)
    )
    return {
        "stock": stock.outcome,
        "ours": ours.outcome,
        "details": [stock.detail, ours.detail],
        "warnings": kinds,
        "unlike": unlike,
        "other_bits": other_bits,
        "fault": ours.outcome == "crash" or worse or unlisted,
    }


def _row(name: str, trials: list[dict[str, Any]]) -> list[Any]:
    stock, ours = (Counter(result[side] for result in trials) for side in FLOWS)
    counts = [f"{stock[outcome]} / {ours[outcome]}" for outcome in OUTCOMES]
    unlike = [sum(result[key] for result in trials) for key in ("unlike", "other_bits")]
    return [name, len(trials), *counts, *unlike]


def _quantizers(args: argparse.Namespace, results: dict[str, Any]) -> list[str]:
    names = args.quantizers or [name for name in BACKENDS if not (args.quick and name in SLOW)]
    if missing := [name for name in names if not BACKENDS[name].is_available]:
        print(f"Not installed, so not run: {', '.join(missing)}")
    rows, faults = [], []
    for name in (name for name in names if name not in missing):
        trials = results[name] = []
        for seed in tqdm(range(args.models or MODELS), name, unit="model", disable=None):
            trials.append({"seed": seed, **trial(name, random_steps(seed))})
            if trials[-1]["fault"]:
                steps = shrink(random_steps(seed), lambda s, n=name: trial(n, s)["fault"])  # type: ignore[misc]
                faults.append(f"Fault with {name}, seed {seed}, shrunk to {steps}")
        rows.append(_row(name, trials))
    header = ["Quantizer", "Models", *map(str.capitalize, OUTCOMES), "Other graph", "Other bits"]
    print("Each pair is stock / ours.\n", table(header, rows), "", sep="\n")
    return faults


def _against_float(part: str, args: argparse.Namespace, results: dict[str, Any]) -> list[str]:
    judge, limits = AGAINST_FLOAT[part]
    trials = results[part] = []
    for seed in tqdm(range(args.models or max(limits)), part, unit="model", disable=None):
        flows = {"ours": OURS}
        if not args.ours_only and (part == "writes" or not args.quick):
            flows |= {
                side: JUDGED[side] for side, n in zip(JUDGED, limits, strict=True) if seed < n
            }
        trials.append(judge(seed, flows))
    counts = {side: Counter(x[side] for x in trials if side in x) for side in JUDGED}
    rows = [
        [part, side, n.total(), *(n[verdict] for verdict in VERDICTS)] for side, n in counts.items()
    ]
    print(table(["Models", "Flow", "Run", *map(str.capitalize, VERDICTS)], rows), end="\n\n")
    return [
        f"Fault in {part}, seed {seed}: {verdict} with {side}"
        for seed, verdicts in enumerate(trials)
        for side, verdict in verdicts.items()
        if side != "stock" and verdict in ("wrong", "crash")
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robustness", description=__doc__)
    parts = ["quantizers", *AGAINST_FLOAT]
    parser.add_argument("--quick", action="store_true", help="2 models each, and nothing slow")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", type=int, help="for each quantizer and part")
    parser.add_argument("--quantizers", nargs="+", choices=list(BACKENDS))
    parser.add_argument("--ours-only", action="store_true", help="against the float model")
    parser.add_argument("--json", type=Path, default=Path("build/robustness.json"))
    args = parser.parse_args()
    args.models = args.models or 2 * args.quick
    gc.freeze()  # Otherwise each full collection goes through all of torch.
    logging.disable(logging.WARNING)
    args.json.parent.mkdir(parents=True, exist_ok=True)
    print(machine(), end="\n\n")
    results: dict[str, Any] = {}
    faults = []
    for part in args.parts:
        run = _quantizers if part == "quantizers" else partial(_against_float, part)
        with patterns_cached():
            faults += run(args, results)
        args.json.write_text(json.dumps({"machine": machine(), "results": results}))
    print(*faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
